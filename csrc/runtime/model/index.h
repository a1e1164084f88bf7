// The index of a model file. spec/model_file.py explains the fields.
#pragma once

#include "core/expression.h"
#include "core/lookup.h"
#include "core/reader.h"

namespace precast::model {

inline constexpr int64_t kBufferAlignment = 256;

// The value of each dimension, at its position. Expressions read no other slot.
using Sizes = Values;

struct Section {
  int64_t size;
  uint32_t checksum;
};

struct Dimension {
  std::string name;
  int64_t least, most, usual;
  size_t input, axis;
  int64_t factor, addend;
};

struct Port {
  std::string name;
  int32_t dtype;
  std::vector<std::string> axes;  // the text of `shape`
  std::vector<Expression> shape;

  std::vector<int64_t> shape_at(const Sizes& sizes) const;
  int64_t bytes(const Sizes& sizes) const;
};

struct Buffer {
  enum class Place { kPort, kConstant, kDerived, kArena };

  std::string name;
  int32_t dtype;
  Expression count;
  Place place;
  size_t source;
  std::vector<size_t> above;

  bool is_weight() const { return place == Place::kConstant || place == Place::kDerived; }
  int64_t bytes(const Sizes& sizes) const;
};

struct Setting {
  std::string name;
  Expression value;
};

struct Argument {
  std::string name;
  size_t buffer;
  Expression offset;
  std::vector<Expression> strides;
};

struct Call {
  std::string node, operator_name;
  GivenAttributes attributes;
  std::vector<Setting> sizes, scalars;
  std::vector<Argument> arguments, prepared;
  std::string failure;
};

struct Program {
  bool is_for_cpu;
  std::vector<Buffer> buffers;
  std::vector<Call> setup, calls;
};

struct Stage {
  std::vector<size_t> reads, writes;
  std::vector<Program> programs;

  // Null if it has none.
  const Program* program_for(bool is_cpu) const;
};

struct Index {
  std::string returns;
  std::vector<Dimension> dimensions;
  std::vector<Port> ports;
  size_t input_count, output_count;
  Section pack;
  std::vector<Section> constants;
  std::vector<Stage> stages;

  Sizes usual_sizes() const;
};

// Every row that the result names exists. It throws as a Reader does, and so do the `bytes` above.
Index read_index(Reader& in);

// Throws std::invalid_argument with the fault unless the condition holds.
void require(bool condition, const char* fault);

}  // namespace precast::model
