#include "matmul/operands.h"

#include <algorithm>

#include "core/dtype.h"

namespace precast {
namespace {

const precast_tensor& required(const precast_tensor* tensor) {
  if (!tensor) fail(PRECAST_INPUT_ERROR, "x or y is null: pass both");
  return *tensor;
}

[[noreturn]] void refuse_overlap(const char* written, const char* read) {
  fail(PRECAST_INPUT_ERROR, written, " overlaps ", read,
       ", which would be overwritten while it is read: give ", written, " memory of its own");
}

// Whether the tensor's shape is x's without its last axis, and then `more` axes.
bool has_tokens_of(const precast_tensor& x, const precast_tensor& tensor, int more) {
  const int leading = x.ndim - 1;
  return tensor.ndim == leading + more && std::equal(x.shape, x.shape + leading, tensor.shape);
}

}  // namespace

Rows read_x(const Layer& layer, const precast_tensor& x) {
  const bool is_narrow = !is_16_bit_float(layer.activation);
  if (x.dtype != layer.activation && !(is_narrow && is_16_bit_float(x.dtype))) {
    fail(PRECAST_INPUT_ERROR, "x is ", dtype_name(x.dtype), ", but the weight was prepared for ",
         dtype_name(layer.activation), ": convert x",
         is_narrow ? " to that, float16 or bfloat16" : "",
         ", or prepare the weight with another activation type");
  }
  if (x.dtype != layer.activation && !layer.family.quantize) {
    fail(PRECAST_UNSUPPORTED_ERROR, "the pack has no kernel that quantises x to ",
         dtype_name(layer.activation), ": pass an x of that type, with its x_scale");
  }
  Rows rows(x, "x", x.dtype == PRECAST_INT4 ? ceil_div(layer.k, 2) : layer.k);
  if (rows.count > kMaxSize) {
    fail(PRECAST_INPUT_ERROR, "x has ", rows.count, " rows: pass at most ", kMaxSize, " at a time");
  }
  return rows;
}

Operands::Operands(const Layer& layer, const precast_matmul_args& args)
    : x(read_x(layer, required(args.x))),
      y(required(args.y), "out", layer.n),
      layer_(layer),
      args_(args),
      weight_span_{address_of(args.prepared), address_of(args.prepared) + layer.prepared_bytes} {
  check_buffer(args.prepared, "prepared");
  x.check_address("x");
  check_result_type();
  y.check_address("out");
  check_output();
  if (args.bias) read_bias(*args.bias);
  if (args.x_scale) {
    read_x_scale(*args.x_scale);
  } else if (layer.family.activation_group_size && x.dtype == layer.activation) {
    fail(PRECAST_INPUT_ERROR,
         "x is quantised and has no x_scale, but the weight was prepared with "
         "activation_group_size: pass x_scale of shape [..., ",
         layer.x_groups, "]");
  }
  check_epilogue();
  if (args.residual) read_operand(*args.residual, EpilogueOperand::kResidual, "residual");
  if (args.gate) read_operand(*args.gate, EpilogueOperand::kGate, "gate");
}

void Operands::check_result_type() const {
  if (is_wide_float(y.dtype)) return;
  if (!is_integer_result(y.dtype)) {
    fail(PRECAST_INPUT_ERROR, "out is ", dtype_name(y.dtype),
         ": use float16, bfloat16 or float32, or int32 or int8 for an integer product");
  }
  if (!layer_.family.integer_sums || layer_.group_size) {
    fail(PRECAST_INPUT_ERROR, "the result cannot be ", dtype_name(y.dtype),
         ", which needs a per-channel integer weight and an integer activation type: "
         "ask for a float result");
  }
  if (x.dtype != layer_.activation || args_.x_scale) {
    fail(PRECAST_INPUT_ERROR, "the result cannot be ", dtype_name(y.dtype),
         ", since x has a scale: pass an integer x without x_scale, or ask for a float result");
  }
}

void Operands::check_output() const {
  if (!has_tokens_of(*args_.x, *args_.y, 1)) {
    fail(PRECAST_INPUT_ERROR, "out has shape ", shape_text(*args_.y), " and x has shape ",
         shape_text(*args_.x), ": all axes but the last must be equal");
  }
  if (!y.count) return;
  if (!y.is_matrix()) {
    fail(PRECAST_INPUT_ERROR,
         "out must have contiguous rows at one stride, which do not overlap: "
         "pass a contiguous out, or none");
  }
  if (y.overlaps(x)) refuse_overlap("out", "x");
  if (y.span.intersects(weight_span_)) refuse_overlap("out", "the weight");
}

void Operands::read_bias(const precast_tensor& tensor) {
  const int32_t usual = is_integer_result(y.dtype) ? PRECAST_INT32 : y.dtype;
  const int32_t other = is_16_bit_float(x.dtype) ? x.dtype : usual;
  if (tensor.dtype != usual && tensor.dtype != other) {
    fail(PRECAST_INPUT_ERROR, "bias is ", dtype_name(tensor.dtype), ", but the result is ",
         dtype_name(y.dtype), ": convert bias to ", dtype_name(usual),
         other != usual ? std::string(" or ") + dtype_name(other) : "");
  }
  const Rows rows(tensor, "bias", layer_.n);
  rows.check_address("bias");
  if (tensor.ndim != 1) {
    fail(PRECAST_INPUT_ERROR, "bias has shape ", shape_text(tensor), ": pass a bias of shape [",
         layer_.n, "]");
  }
  if (y.count && y.overlaps(rows)) refuse_overlap("out", "bias");
  bias = {rows.address, rows.column.stride, tensor.dtype};
  bias_span_ = rows.span;
}

void Operands::read_x_scale(const precast_tensor& tensor) {
  if (is_16_bit_float(layer_.activation)) {
    fail(PRECAST_INPUT_ERROR, "x_scale is given, but the weight was prepared for ",
         dtype_name(layer_.activation), ", which has no scale: leave x_scale out");
  }
  if (tensor.dtype != PRECAST_FLOAT32) {
    fail(PRECAST_INPUT_ERROR, "x_scale is ", dtype_name(tensor.dtype), ": convert it to float32");
  }
  Rows rows(tensor, "x_scale");
  if (rows.count != 1 && !has_tokens_of(*args_.x, tensor, 0)) {
    const int64_t groups = has_tokens_of(*args_.x, tensor, 1) ? tensor.shape[tensor.ndim - 1] : 0;
    if (groups != 1 && groups != layer_.x_groups) {
      fail(PRECAST_INPUT_ERROR, "x_scale has shape ", shape_text(tensor), " and x has shape ",
           shape_text(*args_.x), ": pass one scale in all, or one for each token",
           layer_.x_groups > 1 ? ", or " + std::to_string(layer_.x_groups) + " for each" : "");
    }
    rows = Rows(tensor, "x_scale", groups);
  }
  if (!x.count) return;
  rows.check_address("x_scale");
  if (rows.rank > 1) {
    fail(PRECAST_INPUT_ERROR, "x_scale's tokens do not lie at one stride: pass a contiguous copy");
  }
  if (y.overlaps(rows)) refuse_overlap("out", "x_scale");
  x_scale = {rows.address, rows.rank ? rows.stride() : 0,
             rows.column.size > 1 ? rows.column.stride : 0};
  x_scale_span_ = rows.span;
}

void Operands::check_epilogue() const {
  if (args_.epilogue < PRECAST_NO_FUNCTION || args_.epilogue > PRECAST_HARDSWISH) {
    fail(PRECAST_INPUT_ERROR, "epilogue is ", args_.epilogue, ": pass a precast_epilogue");
  }
  if (args_.residual && args_.gate) {
    fail(PRECAST_INPUT_ERROR,
         "residual and gate are both given: pass one, and apply the other yourself");
  }
  if (is_integer_result(y.dtype) && (args_.epilogue || args_.residual || args_.gate)) {
    fail(PRECAST_INPUT_ERROR, "an ", dtype_name(y.dtype),
         " result takes no epilogue, residual or gate: leave them out, or ask for a float result");
  }
}

void Operands::read_operand(const precast_tensor& tensor, EpilogueOperand::Kind kind,
                            const char* name) {
  if (tensor.dtype != y.dtype) {
    fail(PRECAST_INPUT_ERROR, name, " is ", dtype_name(tensor.dtype), ", but the result is ",
         dtype_name(y.dtype), ": convert ", name, " to ", dtype_name(y.dtype),
         ", or ask for another result type");
  }
  const Rows rows(tensor, name, layer_.n);
  if (!has_tokens_of(*args_.x, tensor, 1)) {
    fail(PRECAST_INPUT_ERROR, name, " has shape ", shape_text(tensor), ": pass one of shape ",
         shape_text(*args_.y), ", like the result");
  }
  if (!y.count) return;
  rows.check_address(name);
  if (!rows.is_matrix()) {
    fail(PRECAST_INPUT_ERROR, name,
         " must have contiguous rows at one stride, which do not overlap: pass a contiguous copy");
  }
  // The thread that writes an element is the one that reads it, so y itself is safe.
  const bool is_y = rows.address == y.address && rows.stride() == y.stride();
  if (!is_y && y.overlaps(rows)) {
    fail(PRECAST_INPUT_ERROR, "out overlaps ", name, " without being the same array: pass ", name,
         " itself as out, or give out memory of its own");
  }
  operand = {kind, rows.address, rows.stride()};
  operand_span_ = rows.span;
}

int64_t Operands::workspace(int64_t needed) const {
  if (args_.workspace_bytes < static_cast<size_t>(needed)) {
    fail(PRECAST_INPUT_ERROR, "the workspace has ", args_.workspace_bytes, " bytes: pass the ",
         needed, " that precast_workspace_bytes reports for this x");
  }
  check_buffer(args_.workspace, "workspace");
  const int64_t address = address_of(args_.workspace);
  for (const Span& other :
       {x.span, y.span, weight_span_, bias_span_, x_scale_span_, operand_span_}) {
    if (other.intersects({address, address + needed})) refuse_overlap("workspace", "an argument");
  }
  return address;
}

}  // namespace precast
