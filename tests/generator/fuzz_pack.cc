// Mutates a pack or launch expressions, and reads each result. It is built with sanitizers.
// Usage: fuzz_pack pack|expressions SEED_FILE RANDOM_SEED ROUNDS
// It prints how many inputs were accepted, and how many refused.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <random>

// One translation unit compiles in half the time.
#include "core/expression.cc"
#include "core/family.cc"
#include "core/kernel.cc"
#include "core/operator.cc"
#include "core/pack.cc"
#include "core/signature.cc"

extern "C" const char precast_built_in_pack[1] = {}, precast_built_in_pack_end[1] = {};

namespace {

using namespace precast;

constexpr size_t kChecksumAt = 12, kSizeAt = 16, kHeaderBytes = 24;
constexpr int64_t kEdges[] = {0,  1,  2,   3,    5,         6,         9,         17,
                              49, -1, 257, 1025, INT32_MAX, INT64_MAX, INT64_MIN, 1LL << 32};

std::mt19937_64 generator;

size_t below(size_t limit) { return limit ? generator() % limit : 0; }
int64_t edge() { return kEdges[below(std::size(kEdges))]; }

void require(bool condition, const char* promise) {
  if (condition) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

int64_t integer_at(const std::string& bytes, size_t at) {
  int64_t value = -1;
  if (at + sizeof value <= bytes.size()) std::memcpy(&value, &bytes[at], sizeof value);
  return value;
}

template <typename Integer>
void overwrite(std::string& bytes, size_t at, Integer value) {
  if (at + sizeof value <= bytes.size()) std::memcpy(&bytes[at], &value, sizeof value);
}

void mutate_bytes(std::string& bytes) {
  if (bytes.empty()) return;
  const size_t at = below(bytes.size()), size = 1 + below(24);
  switch (below(8)) {
    case 0: bytes.resize(at); break;
    case 1: bytes.erase(at, size); break;
    case 2: bytes.insert(at, bytes.substr(below(bytes.size()), size)); break;
    case 3: bytes[at] = static_cast<char>(generator()); break;
    default: bytes[at] ^= static_cast<char>(1 << below(8));
  }
}

// Most of an index is text, so this looks for something like a count, a length or a row's number.
void mutate_number(std::string& bytes) {
  for (int tries = 0; tries < 1000; ++tries) {
    const size_t at = below(bytes.size());
    if (const int64_t old = integer_at(bytes, at); old >= 0 && old < 256) {
      return overwrite(bytes, at, below(2) ? edge() : old + static_cast<int64_t>(below(5)) - 2);
    }
  }
}

// Otherwise the checksum would turn nearly every input away.
void seal(std::string& bytes) {
  if (bytes.size() < kHeaderBytes) return;
  const auto index = std::string_view(bytes).substr(kHeaderBytes, integer_at(bytes, kSizeAt));
  overwrite(bytes, kChecksumAt, crc32(index));
}

Values random_values() {
  Values values;
  for (int64_t& value : values) value = below(8) ? 1 + below(5000) : edge();
  return values;
}

void evaluate(const Expression& expression, const Values& variables) try {
  expression(variables);
} catch (const Error& error) {
  require(error.status == PRECAST_INPUT_ERROR, "an overflow is an input error");
}

// What the launcher takes on trust: it has arrays of these sizes on its stack.
void use(const Kernel& kernel, const Values& variables) {
  require(kernel.arguments.size() <= kMaxArguments, "few arguments");
  size_t maps = 0;
  for (const Argument& argument : kernel.arguments) {
    evaluate(argument.value, variables);
    if (argument.kind != Argument::Kind::kTensorMap) continue;
    const size_t rank = argument.dims.size();
    require(++maps <= kMaxTensorMaps && rank <= kMaxTensorRank, "few and small tensor maps");
    require(argument.box.size() == rank && argument.byte_strides.size() + 1 == rank, "one rank");
    for (const auto* list : {&argument.dims, &argument.byte_strides, &argument.box}) {
      for (const Expression& size : *list) evaluate(size, variables);
    }
  }
  evaluate(kernel.shared_bytes, variables);
  for (const Expression& size : kernel.block) evaluate(size, variables);
  for (const Expression& size : kernel.grid) evaluate(size, variables);
  for (const Expression& size : kernel.cluster) evaluate(size, variables);
}

template <typename Item>
bool is_among(const Item* item, const std::vector<Item>& items) {
  return item >= items.data() && item < items.data() + items.size();
}

void use(const Family& family, const Pack& pack, const Values& variables) {
  std::vector<const Kernel*> kernels = family.preparation;
  kernels.insert(kernels.end(), {family.gather, family.compare});
  if (family.quantize) kernels.push_back(family.quantize);
  for (const Schedule& schedule : family.schedules) {
    require(schedule.tokens > 0 && schedule.max_split <= kMaxSplit, "a schedule's sizes");
    evaluate(schedule.nanoseconds, variables);
    kernels.push_back(schedule.kernel);
  }
  for (const Kernel* kernel : kernels) require(is_among(kernel, pack.kernels), "a known kernel");
  for (const FamilyRecord& record : family.records) {
    require(is_among(record.schedule, family.schedules), "a known schedule");
  }
  for (const Served& served : family.served) {
    require(served.block_rows > 0 && served.settings.size() <= kMaxSettings, "a format's sizes");
  }
  require(family.column_multiple > 0, "a divisor");
  evaluate(family.prepared_bytes, variables);
}

void use(const Operand& operand, const Signature& signature, const Values& variables) {
  const size_t last_slot = operand.slot + (operand.is_strided ? operand.shape.size() : 0);
  require(operand.shape.size() <= kMaxOperandAxes && last_slot < kMaxSlots, "an operand's slots");
  require(operand.alignment > 0, "a divisor");
  require(!operand.chosen_by || *operand.chosen_by < signature.sizes.size(), "a known size");
  for (const Expression& axis : operand.shape) evaluate(axis, variables);
}

void use(const Operator& row, const Pack& pack, const Values& variables) {
  const Signature& signature = row.signature;
  require(signature.operands.size() <= kMaxOperands && signature.sizes.size() <= kMaxSizes,
          "few operands and sizes");
  for (const Operand& operand : signature.operands) use(operand, signature, variables);
  for (const Variant& variant : row.variants()) {
    for (const Expression* part : {&variant.unfit, &variant.cost, &variant.scratch}) {
      evaluate(*part, variables);
    }
    for (const Operand& operand : variant.prepared) use(operand, signature, variables);
    for (const Step& step : variant.steps) {
      for (const Expression& value : step.values) evaluate(value, variables);
      if (!step.kernel) continue;
      require(is_among(step.kernel, pack.kernels), "a known kernel");
      require(step.values.size() == step.kernel->scope.names().size(), "a value for each name");
    }
  }
  for (const Record& record : row.records) {
    require(record.variant < row.variants().size(), "a known variant");
    require(record.sizes.size() == signature.sizes.size(), "a value for each size");
  }
}

bool accepts_pack(const std::string& bytes) try {
  static const int file = memfd_create("pack", 0);
  const auto size = static_cast<ssize_t>(bytes.size());
  require(!ftruncate(file, 0) && pwrite(file, bytes.data(), size, 0) == size, "a scratch file");
  const auto pack = Pack::from_file("/proc/self/fd/" + std::to_string(file));
  const Values variables = random_values();
  for (const Kernel& kernel : pack->kernels) use(kernel, variables);
  for (const Family& family : pack->families) use(family, *pack, variables);
  for (const Operator& row : pack->operators) use(row, *pack, variables);
  for (const Kernel& kernel : pack->kernels) pack->verify(kernel);
  return true;
} catch (const Error& error) {
  require(error.status == PRECAST_PACK_ERROR, "damage is a pack error");
  require(std::strstr(error.what(), "/proc/self/fd/"), "an error names the pack");
  return false;
}

bool fuzz_pack(std::string bytes) {
  for (size_t left = 1 + below(2); left > 0; --left) {
    below(3) ? mutate_number(bytes) : mutate_bytes(bytes);
  }
  if (below(16)) seal(bytes);
  return accepts_pack(bytes);
}

bool accepts_expression(const std::string& text) try {
  Scope scope;
  const std::vector<char> exact(text.begin(), text.end());  // no terminator hides an overrun
  evaluate(Expression::extending(scope, {exact.data(), exact.size()}), random_values());
  return true;
} catch (const std::invalid_argument&) {
  return false;
}

// Wraps the text in further operations, sometimes deeper than the evaluator's stack.
bool fuzz_expression(std::string text) {
  constexpr const char* kOperators[] = {"+", "-", "*", "/", "%", "min", "max"};
  for (size_t left = below(below(4) ? 3 : 40); left > 0; --left) {
    const std::string number = std::to_string(edge());
    text = below(8) ? number + " " + text : text + " " + number;
    text = text + " " + kOperators[below(std::size(kOperators))];
  }
  for (size_t left = below(3); left > 0; --left) mutate_bytes(text);
  return accepts_expression(text);
}

}  // namespace

int main(int count, char** arguments) {
  require(count == 5, "four arguments");
  const bool is_pack = !std::strcmp(arguments[1], "pack");
  std::vector<std::string> seeds;
  if (is_pack) {
    seeds.push_back(read_file(arguments[2]));
  } else {
    std::ifstream file(arguments[2]);
    for (std::string line; std::getline(file, line);) seeds.push_back(line);
  }
  for (const std::string& seed : seeds) {
    require(is_pack ? accepts_pack(seed) : accepts_expression(seed), "a valid seed");
  }
  generator.seed(std::stoull(arguments[3]));
  const size_t rounds = std::stoull(arguments[4]);
  size_t accepted = 0;
  for (size_t round = 0; round < rounds; ++round) {
    const std::string& seed = seeds[below(seeds.size())];
    accepted += is_pack ? fuzz_pack(seed) : fuzz_expression(seed);
  }
  std::printf("%zu %zu\n", accepted, rounds - accepted);
}
