#include "core/interface.h"

#include <algorithm>

#include "core/error.h"

namespace precast {
namespace {

void check_size(const Signature& signature, const Size& size, int64_t value) {
  const int64_t most = size.words.empty() ? kLargestSize : size.words.size() - 1;
  if (value < size.least || value > most) {
    fail(PRECAST_INPUT_ERROR, signature.name, "'s size ", size.name, " is ", value,
         ": it must be from ", size.least, " to ", most);
  }
}

std::optional<Interface::OpenSize> first_axis(const Signature& signature, size_t slot,
                                              bool is_optional) {
  for (size_t index = 0; index < signature.operands.size(); ++index) {
    const Operand& operand = signature.operands[index];
    if (operand.role == Operand::Role::kOutput || operand.chosen_by) continue;
    if (operand.is_optional != is_optional) continue;
    for (size_t axis = 0; axis < operand.shape.size(); ++axis) {
      if (operand.shape[axis].only_slot() == slot) return Interface::OpenSize{slot, index, axis};
    }
  }
  return std::nullopt;
}

// An optional operand can show a size only if that has a default, for the calls that lack it.
std::optional<Interface::OpenSize> find_axis(const Signature& signature, size_t slot) {
  const auto required = first_axis(signature, slot, false);
  if (required || !signature.sizes[slot].usual) return required;
  return first_axis(signature, slot, true);
}

std::vector<std::optional<int64_t>> in_order(const Signature& signature, const GivenSizes& sizes) {
  std::vector<std::optional<int64_t>> values(signature.sizes.size());
  for (const auto& [name, value] : sizes) {
    const size_t slot = signature.scope.find(name).value_or(values.size());
    if (slot >= values.size()) {
      fail(PRECAST_INPUT_ERROR, signature.name, " has no size ", name, ": its sizes are ",
           listed(signature.sizes, [](const Size& size) { return size.name; }));
    }
    if (values[slot]) fail(PRECAST_INPUT_ERROR, "the size ", name, " is given twice: give it once");
    values[slot] = value;
  }
  return values;
}

}  // namespace

Interface::Interface(const Signature& signature, const GivenSizes& sizes, int64_t processors,
                     bool is_flat)
    : signature(signature), operands(signature.operands), settled{}, is_flat(is_flat) {
  const std::vector<std::optional<int64_t>> given = in_order(signature, sizes);
  for (size_t slot = 0; slot < given.size(); ++slot) {
    const Size& size = signature.sizes[slot];
    const bool may_be_open = size.varies && !given[slot] && !is_flat;
    if (const auto axis = may_be_open ? find_axis(signature, slot) : std::nullopt) {
      open_sizes.push_back(*axis);
    } else if (const std::optional<int64_t> value = given[slot] ? given[slot] : size.usual) {
      check_size(signature, size, *value);
      settled[slot] = *value;
    } else {
      fail(PRECAST_INPUT_ERROR, signature.name, " needs the size ", size.name,
           ": give it when binding");
    }
  }
  settled[signature.processors_slot()] = processors;
  for (size_t index = 0; index < signature.scalars.size(); ++index) {
    settled[signature.scalar_slot(index)] = 1;
  }
  for (const Operand& operand : operands) settled[operand.slot] = kAlignedAddress;
}

bool Interface::is_settled(size_t slot) const {
  const auto is_this = [slot](const OpenSize& size) { return size.slot == slot; };
  return slot <= signature.processors_slot() &&
         std::none_of(open_sizes.begin(), open_sizes.end(), is_this);
}

std::string Interface::describe(const Values& values, bool is_call) const {
  std::vector<std::string> parts;
  for (size_t slot = 0; slot < signature.sizes.size(); ++slot) {
    if (!is_call && !is_settled(slot)) continue;
    const Size& size = signature.sizes[slot];
    const bool has_word = static_cast<uint64_t>(values[slot]) < size.words.size();
    parts.push_back(size.name + " = " +
                    (has_word ? size.words[values[slot]] : std::to_string(values[slot])));
  }
  return parts.empty() ? signature.name : signature.name + " at " + listed(parts);
}

}  // namespace precast
