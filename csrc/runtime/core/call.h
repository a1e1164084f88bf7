// Checks the arguments of one call of an operator, and gives their values to the signature's slots.
#pragma once

#include "core/address.h"
#include "core/interface.h"

namespace precast {

class Call {
 public:
  // A query may leave out outputs, and any array's address. With kRunUnchecked, the caller has made
  // sure that no array is overwritten while it is used.
  enum class Purpose { kQuery, kRun, kRunUnchecked };

  Call(const Interface& interface, const precast_operator_args& args, Purpose purpose);

  // Gives the slot of the scratch its address, once that is known to hold `needed` bytes.
  void use_workspace(int64_t needed);

  Values values;
  int64_t shapes[kMaxOperands][kMaxOperandAxes];  // of every operand, given or not
  bool is_empty = false;                          // whether there is nothing to write

 private:
  void check_counts() const;
  void read_scalars();
  void read_open_sizes();
  void work_out_shapes();
  bool check_presence(const Operand& operand, const precast_tensor* tensor) const;
  void read_operand(size_t index, const precast_tensor& tensor);
  void check_shape(size_t index, const precast_tensor& tensor) const;
  int64_t read_strides(size_t index, const precast_tensor& tensor);
  void check_overlaps() const;
  bool overlap(size_t written, size_t other) const;
  bool is_same_view(size_t one, size_t other) const;

  const Interface& interface_;
  const precast_operator_args& args_;
  Purpose purpose_;
  int64_t counts_[kMaxOperands];
  int64_t begins_[kMaxOperands], ends_[kMaxOperands];  // of the memory of each, in bytes
};

}  // namespace precast
