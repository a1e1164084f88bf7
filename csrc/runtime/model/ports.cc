#include "model/ports.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/tensor.h"

namespace precast::model {
namespace {

void check_count(const Port* ports, size_t wanted, const precast_tensor* tensors, size_t given,
                 const char* what) {
  if (given == wanted && (tensors || given == 0)) return;
  const std::vector<Port> named(ports, ports + wanted);
  fail(PRECAST_INPUT_ERROR, "the model was given ", tensors ? given : 0, " ", what, ": pass ",
       wanted, " (", listed(named, [](const Port& port) { return port.name; }), ")");
}

void check_type_and_rank(const Port& port, const precast_tensor& tensor) {
  if (tensor.dtype != port.dtype) {
    fail(PRECAST_INPUT_ERROR, port.name, " is ", dtype_facts(tensor.dtype).array_name,
         ", but the model has ", dtype_facts(port.dtype).array_name, " there: convert it");
  }
  if (static_cast<size_t>(tensor.ndim) != port.shape.size() || (tensor.ndim && !tensor.shape)) {
    fail(PRECAST_INPUT_ERROR, port.name, " has ", tensor.ndim, " axes: pass an array with ",
         port.shape.size(), ", of shape [", listed(port.axes), "]");
  }
}

int64_t value_of(const Dimension& dimension, const Port& port, const precast_tensor& tensor) {
  const auto size_at = [&](int64_t value) { return dimension.factor * value + dimension.addend; };
  const int64_t size = tensor.shape[dimension.axis];
  const int64_t least = size_at(dimension.least), most = size_at(dimension.most);
  if (size < least || size > most || (size - least) % dimension.factor) {
    fail(PRECAST_INPUT_ERROR, port.name, " has shape ", shape_text(tensor), ", but its axis ",
         dimension.axis, " (", dimension.name, ") was exported for ", least, " to ", most,
         dimension.factor > 1 ? joined(" in steps of ", dimension.factor) : "",
         ": pass such a size, or export the model with a wider range");
  }
  return (size - dimension.addend) / dimension.factor;
}

void check_port_shape(const Index& index, const Port& port, const precast_tensor& tensor,
                      const Sizes& sizes) {
  const std::vector<int64_t> wanted = port.shape_at(sizes);
  const size_t axis =
      std::mismatch(wanted.begin(), wanted.end(), tensor.shape).first - wanted.begin();
  if (axis == wanted.size()) return;
  std::string cause = "was exported with a fixed size";
  for (size_t slot = 0; slot < index.dimensions.size(); ++slot) {
    if (port.shape[axis].reads_only([&](size_t other) { return other != slot; })) continue;
    const Dimension& dimension = index.dimensions[slot];
    cause = joined("follows axis ", dimension.axis, " of ", index.ports[dimension.input].name);
  }
  fail(PRECAST_INPUT_ERROR, port.name, " has shape ", shape_text(tensor), ", but its axis ", axis,
       " ", cause, ": pass an array of shape ",
       shape_text({nullptr, wanted.data(), nullptr, tensor.ndim, 0}));
}

Span span_of(const Port& port, const precast_tensor& tensor, const Sizes& sizes) {
  const int64_t bytes = port.bytes(sizes), address = address_of(tensor.data);
  if (bytes == 0) return {};
  int64_t stride = 1;
  for (int axis = tensor.ndim - 1; tensor.strides && axis >= 0; --axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride) {
      fail(PRECAST_INPUT_ERROR, port.name, " is not contiguous: pass a row-major array");
    }
    stride *= tensor.shape[axis];
  }
  if (address == 0 || address % kAlignment) {
    fail(PRECAST_INPUT_ERROR, port.name, " is null or unaligned: pass memory aligned to ",
         kAlignment, " bytes");
  }
  return {address, address + bytes};
}

}  // namespace

Sizes sizes_of(const Index& index, const precast_tensor* inputs, size_t count) {
  check_count(index.ports.data(), index.input_count, inputs, count, "inputs");
  for (size_t at = 0; at < count; ++at) check_type_and_rank(index.ports[at], inputs[at]);
  Sizes sizes{};
  for (size_t slot = 0; slot < index.dimensions.size(); ++slot) {
    const Dimension& dimension = index.dimensions[slot];
    sizes[slot] = value_of(dimension, index.ports[dimension.input], inputs[dimension.input]);
  }
  for (size_t at = 0; at < count; ++at) check_port_shape(index, index.ports[at], inputs[at], sizes);
  return sizes;
}

std::vector<int64_t> addresses_of(const Index& index, const precast_model_args& args,
                                  const Sizes& sizes, const Span& workspace) {
  const size_t inputs = index.input_count;
  check_count(&index.ports[inputs], index.output_count, args.outputs, args.output_count, "outputs");
  std::vector<Span> spans;
  std::vector<int64_t> addresses;
  for (size_t at = 0; at < inputs + index.output_count; ++at) {
    const Port& port = index.ports[at];
    const precast_tensor& tensor = at < inputs ? args.inputs[at] : args.outputs[at - inputs];
    check_type_and_rank(port, tensor);
    check_port_shape(index, port, tensor, sizes);
    const Span span = span_of(port, tensor, sizes);
    const auto check_apart = [&](const Span& other, const std::string& name) {
      if (!span.intersects(other)) return;
      fail(PRECAST_INPUT_ERROR, port.name, " overlaps ", name, ": give each memory of its own");
    };
    check_apart(workspace, "the workspace");
    for (size_t other = 0; at >= inputs && other < at; ++other) {
      check_apart(spans[other], index.ports[other].name);
    }
    spans.push_back(span);
    addresses.push_back(span.begin);
  }
  return addresses;
}

}  // namespace precast::model
