// Mutates a pack or launch expressions, and reads each result. It is built with sanitizers.
// Usage: fuzz_pack pack|expressions SEED_FILE RANDOM_SEED ROUNDS
// It prints how many inputs were accepted, and how many refused.
#include <fstream>

#include "mutation.h"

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

Values random_values() {
  Values values;
  for (int64_t& value : values) value = below(8) ? 1 + below(5000) : edge();
  return values;
}

void evaluate(const Expression& expression, const Values& variables) try {
  expression(variables);
} catch (const Error& error) {
  expect(error.status == PRECAST_INPUT_ERROR, "an overflow is an input error");
}

// What the launcher takes on trust: it has arrays of these sizes on its stack.
void use(const Kernel& kernel, const Values& variables) {
  expect(kernel.arguments.size() <= kMaxArguments, "few arguments");
  size_t maps = 0;
  for (const Argument& argument : kernel.arguments) {
    evaluate(argument.value, variables);
    if (argument.kind != Argument::Kind::kTensorMap) continue;
    const size_t rank = argument.dims.size();
    expect(++maps <= kMaxTensorMaps && rank <= kMaxTensorRank, "few and small tensor maps");
    expect(argument.box.size() == rank && argument.byte_strides.size() + 1 == rank, "one rank");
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
    expect(schedule.tokens > 0 && schedule.max_split <= kMaxSplit, "a schedule's sizes");
    evaluate(schedule.nanoseconds, variables);
    kernels.push_back(schedule.kernel);
  }
  for (const Kernel* kernel : kernels) expect(is_among(kernel, pack.kernels), "a known kernel");
  for (const FamilyRecord& record : family.records) {
    expect(is_among(record.schedule, family.schedules), "a known schedule");
  }
  for (const Served& served : family.served) {
    expect(served.block_rows > 0 && served.settings.size() <= kMaxSettings, "a format's sizes");
  }
  expect(family.column_multiple > 0, "a divisor");
  evaluate(family.prepared_bytes, variables);
}

void use(const Operand& operand, const Signature& signature, const Values& variables) {
  const size_t last_slot = operand.slot + (operand.is_strided ? operand.shape.size() : 0);
  expect(operand.shape.size() <= kMaxOperandAxes && last_slot < kMaxSlots, "an operand's slots");
  expect(operand.alignment > 0, "a divisor");
  expect(!operand.chosen_by || *operand.chosen_by < signature.sizes.size(), "a known size");
  for (const Expression& axis : operand.shape) evaluate(axis, variables);
}

void use(const Operator& row, const Pack& pack, const Values& variables) {
  const Signature& signature = row.signature;
  expect(signature.operands.size() <= kMaxOperands && signature.sizes.size() <= kMaxSizes,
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
      expect(is_among(step.kernel, pack.kernels), "a known kernel");
      expect(step.values.size() == step.kernel->scope.names().size(), "a value for each name");
    }
  }
  for (const Record& record : row.records) {
    expect(record.variant < row.variants().size(), "a known variant");
    expect(record.sizes.size() == signature.sizes.size(), "a value for each size");
  }
}

bool accepts_pack(const std::string& bytes) try {
  const auto pack = Pack::from_file(as_file(bytes));
  const Values variables = random_values();
  for (const Kernel& kernel : pack->kernels) use(kernel, variables);
  for (const Family& family : pack->families) use(family, *pack, variables);
  for (const Operator& row : pack->operators) use(row, *pack, variables);
  for (const Kernel& kernel : pack->kernels) pack->verify(kernel);
  return true;
} catch (const Error& error) {
  expect(error.status == PRECAST_PACK_ERROR, "damage is a pack error");
  expect(std::strstr(error.what(), "/proc/self/fd/"), "an error names the pack");
  return false;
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
  expect(count == 5, "four arguments");
  const bool is_pack = !std::strcmp(arguments[1], "pack");
  std::vector<std::string> seeds;
  if (is_pack) {
    seeds.push_back(read_file(arguments[2]));
  } else {
    std::ifstream file(arguments[2]);
    for (std::string line; std::getline(file, line);) seeds.push_back(line);
  }
  for (const std::string& seed : seeds) {
    expect(is_pack ? accepts_pack(seed) : accepts_expression(seed), "a valid seed");
  }
  generator.seed(std::stoull(arguments[3]));
  const size_t rounds = std::stoull(arguments[4]);
  size_t accepted = 0;
  for (size_t round = 0; round < rounds; ++round) {
    const std::string& seed = seeds[below(seeds.size())];
    accepted += is_pack ? accepts_pack(mutated(seed)) : fuzz_expression(seed);
  }
  std::printf("%zu %zu\n", accepted, rounds - accepted);
}
