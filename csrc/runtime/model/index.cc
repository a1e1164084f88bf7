#include "model/index.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/error.h"
#include "core/interface.h"

namespace precast::model {
namespace {

constexpr int64_t kMostDimensions = 32, kMostPortAxes = 32;

int64_t bytes_of(int64_t count, int32_t dtype) {
  require(count >= 0, "an array has a negative size");
  if (count > kLargestSize) {
    fail(PRECAST_INPUT_ERROR, "at these sizes, one of the model's arrays would have over ",
         kLargestSize, " elements: pass smaller inputs");
  }
  return count * (dtype_bits(dtype) / 8);
}

bool is_fixed(const Expression& expression) {
  return expression.reads_only([](size_t) { return false; });
}

// Each row may name only those that were read before it.
class IndexReader {
 public:
  explicit IndexReader(Reader& in) : in_(in) {}

  Index read() && {
    index_.returns = in_.text();
    index_.dimensions = in_.table([&] { return dimension(); }, kMostDimensions);
    index_.ports = in_.table([&] { return port(); });
    index_.input_count = in_.integer(0, index_.ports.size());
    index_.output_count = in_.integer(1, index_.ports.size() - index_.input_count);
    for (const Dimension& item : index_.dimensions) {
      require(item.input < index_.input_count && item.axis < index_.ports[item.input].shape.size(),
              "no input shows one of its dimensions");
    }
    index_.pack = section();
    index_.constants = in_.table([&] { return section(); });
    is_filled_.resize(index_.ports.size());
    std::fill_n(is_filled_.begin(), index_.input_count, true);
    index_.stages = in_.table([&] { return stage(); });
    require(!std::count(is_filled_.begin(), is_filled_.end(), false), "no stage writes a result");
    require(in_.rest().empty(), "its index is too long");
    return std::move(index_);
  }

 private:
  Expression expression() { return Expression::within(scope_, in_.view()); }

  int32_t dtype() {
    const std::string name = in_.text();
    const int32_t code = dtype_of_arrays(name);
    if (!code || dtype_bits(code) % 8) throw UnknownName("type", name);
    return code;
  }

  Section section() {
    return {in_.integer(0, kLargestSize), static_cast<uint32_t>(in_.integer(0, UINT32_MAX))};
  }

  Dimension dimension() {
    Dimension item;
    item.name = in_.text();
    scope_.add(item.name);
    item.least = in_.integer(1, INT32_MAX);
    item.most = in_.integer(item.least, INT32_MAX);
    item.usual = in_.integer(item.least, item.most);
    item.input = in_.integer();
    item.axis = in_.integer();
    item.factor = in_.integer(1, INT32_MAX);
    item.addend = in_.integer(INT32_MIN, INT32_MAX);
    return item;
  }

  Port port() {
    Port item{in_.text(), dtype(), in_.table([&] { return in_.text(); }, kMostPortAxes), {}};
    for (const std::string& axis : item.axes)
      item.shape.push_back(Expression::within(scope_, axis));
    return item;
  }

  Stage stage() {
    Stage item;
    item.reads = in_.table([&] { return in_.index_into(index_.ports); });
    item.writes = in_.table([&] { return in_.index_into(index_.ports); });
    std::vector<bool> is_held(index_.ports.size());
    for (const size_t port : item.reads) {
      require(is_filled_[port], "a stage reads what nothing has written");
      is_held[port] = true;
    }
    for (const size_t port : item.writes) {
      require(!is_filled_[port], "a stage writes what it may only read");
      is_held[port] = is_filled_[port] = true;
    }
    item.programs = in_.table([&] { return program(is_held); }, 2);
    require(!item.programs.empty(), "a stage has no calls");
    return item;
  }

  Program program(const std::vector<bool>& is_held) {
    Program item;
    const std::string target = in_.text();
    if (target != "cpu" && target != "cuda") throw UnknownName("target", target);
    item.is_for_cpu = target == "cpu";
    for (int64_t left = in_.integer(); left > 0; --left) {
      item.buffers.push_back(buffer(item.buffers, is_held));
    }
    item.setup = in_.table([&] { return call(item.buffers); });
    item.calls = in_.table([&] { return call(item.buffers); });
    for (const Call& call : item.setup) require_weights(call.arguments, item.buffers);
    return item;
  }

  Buffer buffer(const std::vector<Buffer>& earlier, const std::vector<bool>& is_held) {
    Buffer item{in_.text(), dtype(), expression(), {}, 0, {}};
    item.place = static_cast<Buffer::Place>(in_.integer(0, 3));
    item.source = in_.integer();
    item.above = in_.table([&] { return in_.index_into(earlier); });
    for (const size_t below : item.above) {
      require(earlier[below].place == Buffer::Place::kArena, "a buffer lies above a weight");
    }
    require(!item.is_weight() || (is_fixed(item.count) && item.count({}) <= kLargestSize),
            "a weight has no fixed size within the limits");
    if (item.place == Buffer::Place::kPort) {
      require(item.source < is_held.size() && is_held[item.source], "a buffer has no port");
    } else if (item.place == Buffer::Place::kConstant) {
      require(item.source < index_.constants.size() &&
                  index_.constants[item.source].size == item.bytes({}),
              "a buffer has no constant of its size");
    }
    return item;
  }

  Call call(const std::vector<Buffer>& buffers) {
    const auto setting = [&] { return Setting{in_.text(), expression()}; };
    const auto argument = [&] {
      return Argument{in_.text(), in_.index_into(buffers), expression(),
                      in_.table([&] { return expression(); }, kMaxOperandAxes)};
    };
    Call item;
    item.node = in_.text();
    item.operator_name = in_.text();
    item.attributes =
        in_.table([&] { return GivenAttributes::value_type{in_.text(), in_.text()}; });
    item.sizes = in_.table(setting, kMaxSizes);
    item.scalars = in_.table(setting, kMaxScalars);
    item.arguments = in_.table(argument, kMaxOperands);
    item.prepared = in_.table(argument, kMaxOperands);
    item.failure = in_.text();
    require_weights(item.prepared, buffers);
    return item;
  }

  static void require_weights(const std::vector<Argument>& arguments,
                              const std::vector<Buffer>& buffers) {
    for (const Argument& argument : arguments) {
      require(buffers[argument.buffer].is_weight() && is_fixed(argument.offset),
              "its loading needs what only a call has");
    }
  }

  Reader& in_;
  Index index_;
  Scope scope_;
  std::vector<bool> is_filled_;  // by port: whether it is an input, or a stage so far writes it
};

}  // namespace

void require(bool condition, const char* fault) {
  if (!condition) throw std::invalid_argument(fault);
}

std::vector<int64_t> Port::shape_at(const Sizes& sizes) const {
  std::vector<int64_t> found;
  for (const Expression& axis : shape) found.push_back(axis(sizes));
  return found;
}

int64_t Port::bytes(const Sizes& sizes) const {
  int64_t count = 1;
  for (const Expression& axis : shape) {
    const int64_t size = axis(sizes);
    require(size >= 0, "an array has a negative size");
    if (__builtin_mul_overflow(count, size, &count)) count = INT64_MAX;
  }
  return bytes_of(count, dtype);
}

int64_t Buffer::bytes(const Sizes& sizes) const { return bytes_of(count(sizes), dtype); }

const Program* Stage::program_for(bool is_cpu) const {
  for (const Program& program : programs) {
    if (program.is_for_cpu == is_cpu) return &program;
  }
  return nullptr;
}

Sizes Index::usual_sizes() const {
  Sizes sizes{};
  for (size_t slot = 0; slot < dimensions.size(); ++slot) sizes[slot] = dimensions[slot].usual;
  return sizes;
}

Index read_index(Reader& in) { return IndexReader(in).read(); }

}  // namespace precast::model
