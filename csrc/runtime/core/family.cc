#include "core/family.h"

#include "core/dtype.h"

namespace precast {
namespace {

// Format 1 gives only a weight type's name. Its types are fixed, so this list never grows.
void add_parts_of_format_1(Served& served) {
  const std::string& name = served.weight;
  if (name.rfind("uint", 0) == 0) {
    served.zeros = name.back() == 'f' ? Served::Zeros::kFloat : Served::Zeros::kInteger;
  }
  served.has_table = name == "nf4" || name == "table4";
  if (name == "mxfp4") served.scale_dtype = PRECAST_FLOAT8_E8M0;
  if (name == "nvfp4") served.scale_dtype = PRECAST_FLOAT8_E4M3;
}

Served read_served(Reader& in, uint32_t format_version) {
  Served served;
  served.weight = in.text();
  served.group_size = in.integer(0, INT32_MAX);
  served.block_rows = in.integer(1, INT32_MAX);
  served.settings = in.table([&] { return in.integer(INT64_MIN); }, kMaxSettings);
  if (format_version == 1) {
    add_parts_of_format_1(served);
    return served;
  }
  const auto last_kind = static_cast<int64_t>(Served::Zeros::kFloat);
  served.zeros = static_cast<Served::Zeros>(in.integer(0, last_kind));
  served.has_table = in.flag();
  served.scale_dtype = in.integer();
  return served;
}

Schedule read_schedule(Reader& in, const std::vector<Kernel>& kernels, Scope& scope) {
  Schedule schedule;
  schedule.kernel = &kernels[in.index_into(kernels)];
  schedule.name = in.text();
  schedule.arithmetic = in.text();
  schedule.tokens = in.integer(1, INT32_MAX);
  schedule.max_split = in.integer(1, kMaxSplit);
  schedule.nanoseconds = Expression::extending(scope, in.view());
  return schedule;
}

FamilyRecord read_record(Reader& in, const std::vector<Schedule>& schedules) {
  FamilyRecord record;
  record.device = in.text();
  record.processors = in.integer(1);
  record.n = in.integer(1);
  record.k = in.integer(1);
  record.m = in.integer(1, INT32_MAX);
  record.schedule = &schedules[in.index_into(schedules)];
  record.split = in.integer(1, kMaxSplit);
  record.is_current = in.flag();
  return record;
}

}  // namespace

Family read_family(Reader& in, const std::vector<Kernel>& kernels, uint32_t format_version) {
  Family family;
  family.architecture = read_architecture(in);
  family.activation = in.text();
  family.activation_group_size = in.integer(0, INT32_MAX);
  family.x_bits = in.integer(4, 16);
  family.integer_sums = in.flag();
  family.largest_k = in.integer(1);
  family.served = in.table([&] { return read_served(in, format_version); });
  family.prepared_bytes = Expression::extending(family.scope, in.view());
  family.column_multiple = in.integer(1, 256);
  const auto kernel = [&] { return &kernels[in.index_into(kernels)]; };
  family.preparation = in.table(kernel);
  family.gather = kernel();
  family.quantize = in.optional(kernel).value_or(nullptr);
  family.compare = kernel();
  family.schedules = in.table([&] { return read_schedule(in, kernels, family.scope); });
  family.records = in.table([&] { return read_record(in, family.schedules); });
  return family;
}

}  // namespace precast
