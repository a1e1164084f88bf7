#include "matmul/layer.h"

#include <algorithm>

#include "core/address.h"

namespace precast {
namespace {

void check_column_order(const precast_weight_desc& desc) {
  if (desc.ordered_columns < desc.k || desc.ordered_columns > kMaxSize) {
    fail(PRECAST_INPUT_ERROR, "ordered_columns is ", desc.ordered_columns,
         ": it must be 0, or from K = ", desc.k, " to ", kMaxSize);
  }
  if (desc.group_offset) {
    fail(PRECAST_INPUT_ERROR, "group_offset is ", desc.group_offset,
         " beside a column order: set it to 0, and start the order with -1 for padding");
  }
  if (desc.activation_group_size) {
    fail(PRECAST_UNSUPPORTED_ERROR,
         "the weight's columns are reordered (for act-order, or a group size that 16 does not "
         "divide), which would break up x's groups: leave activation_group_size unset");
  }
}

}  // namespace

const precast_weight_desc& checked(const precast_weight_desc& desc) {
  if (!desc.dtype) {
    fail(PRECAST_INPUT_ERROR, "the weight's dtype is null: pass a name, such as \"int4\"");
  }
  if (std::min(desc.n, desc.k) < 1 || std::max(desc.n, desc.k) > kMaxSize) {
    fail(PRECAST_INPUT_ERROR, "the weight is [", desc.n, ", ", desc.k,
         "]: N and K must be from 1 to ", kMaxSize);
  }
  if (desc.group_size < 0 || desc.block_rows < 0) {
    fail(PRECAST_INPUT_ERROR, "group_size is ", desc.group_size, " and block_rows is ",
         desc.block_rows, ": pass 0 for none, and never a negative size");
  }
  if (desc.group_offset < 0 || desc.group_offset >= std::max(desc.group_size, 1)) {
    fail(PRECAST_INPUT_ERROR, "group_offset is ", desc.group_offset,
         ": it must be 0, or less than the group size");
  }
  if (desc.options & ~uint64_t{PRECAST_BATCH_INVARIANT | PRECAST_DEPENDENT_LAUNCH}) {
    fail(PRECAST_INPUT_ERROR, "options is ", desc.options, ": pass only precast_option flags");
  }
  if (desc.ordered_columns) check_column_order(desc);
  return desc;
}

Layer::Layer(const precast_weight_desc& desc, const Resolution& resolution)
    : family(*resolution.family),
      served(*resolution.served),
      activation(desc.activation),
      n(desc.n),
      k(desc.k),
      group_size(desc.group_size),
      group_offset(desc.group_offset),
      block_rows(std::max(desc.block_rows, 1)),
      ordered(desc.ordered_columns != 0),
      positions(ordered ? desc.ordered_columns : k + group_offset),
      width(round_up(positions, family.column_multiple)),
      x_groups(desc.activation_group_size ? ceil_div(positions, desc.activation_group_size) : 1) {
  if (positions > family.largest_k) {
    fail(PRECAST_UNSUPPORTED_ERROR, "the weight has ", positions,
         " columns, and a sum of more than ", family.largest_k, " products of ", served.weight,
         " and ", family.activation, " could overflow: shard it along K, and add the results");
  }
  prepared_bytes = family.prepared_bytes(Slots(family.scope).values(variables()));
  if (ordered) {
    order_offset = round_up(prepared_bytes, kAlignment);
    prepared_bytes = order_offset + width * sizeof(int32_t);
  }
}

Variables Layer::variables() const {
  Variables sizes;
  sizes.N = n;
  sizes.K = k;
  sizes.positions = positions;
  sizes.width = width;
  sizes.groups = group_size ? ceil_div(positions, group_size) : 1;
  sizes.group_size = group_size;
  sizes.group_offset = group_offset;
  sizes.block_rows = block_rows;
  return sizes;
}

}  // namespace precast
