#include "core/lookup.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "core/error.h"

namespace precast {
namespace {

using Operators = std::vector<const Operator*>;

std::string attributes_text(const Operator* row) {
  const auto text = [](const Attribute& item) { return item.name + " = " + item.value; };
  return "{" + listed(row->signature.attributes, text) + "}";
}

template <typename TextOf>
std::set<std::string> distinct(const Operators& rows, TextOf text_of) {
  std::set<std::string> texts;
  for (const Operator* row : rows) texts.insert(text_of(row));
  return texts;
}

template <typename Predicate>
Operators those(const Operators& rows, Predicate is_wanted) {
  Operators kept;
  std::copy_if(rows.begin(), rows.end(), std::back_inserter(kept), is_wanted);
  return kept;
}

bool has_attributes(const Signature& signature, const GivenAttributes& given) {
  size_t named = 0;
  for (const Attribute& attribute : signature.attributes) {
    const auto times =
        std::count(given.begin(), given.end(), std::pair(attribute.name, attribute.value));
    if (times == 0 && attribute.is_opt_in) return false;
    named += times;
  }
  return named == given.size();
}

[[noreturn]] void refuse_name(const Pack& pack, const Operators& all, const std::string& name) {
  if (pack.format_version == 1) {
    fail(PRECAST_UNSUPPORTED_ERROR, pack.label,
         " has format version 1, whose routines only Python can call: build it again");
  }
  const auto is_public = [](const Operator* row) { return row->signature.name.front() != '_'; };
  const std::string names = listed(
      distinct(those(all, is_public), [](const Operator* row) { return row->signature.name; }));
  fail(PRECAST_UNSUPPORTED_ERROR, pack.label, " has no operator ", name, ", ",
       names.empty() ? "nor any other" : "only " + names,
       ": open the pack that has it, which `precast info` shows");
}

}  // namespace

const Operator& find_operator(const Pack& pack, const std::vector<Operator>& operators,
                              const std::string& name, const GivenAttributes& attributes,
                              const DeviceFacts& device) {
  Operators all;
  for (const Operator& row : operators) all.push_back(&row);
  const Operators named =
      those(all, [&](const Operator* row) { return row->signature.name == name; });
  if (named.empty()) refuse_name(pack, all, name);

  const Operators matching =
      those(named, [&](const Operator* row) { return has_attributes(row->signature, attributes); });
  if (matching.empty()) {
    fail(PRECAST_UNSUPPORTED_ERROR, pack.label, " has no ", name, " with these attributes, only ",
         listed(distinct(named, attributes_text)), ": give one of those, or build another pack");
  }
  if (const auto texts = distinct(matching, attributes_text); texts.size() > 1) {
    fail(PRECAST_INPUT_ERROR, pack.label, " has several of ", name, ", with ", listed(texts),
         ": give the attributes that tell them apart");
  }

  const Operators runnable =
      those(matching, [&](const Operator* row) { return device.runs(row->architecture); });
  if (runnable.empty()) {
    const auto architecture = [](const Operator* row) { return row->architecture.name; };
    fail(PRECAST_UNSUPPORTED_ERROR, name, " has no kernels for ", device.place, " (", device.name,
         ", ", device.architecture, "), only for ", listed(distinct(matching, architecture)), ": ",
         device.advice);
  }
  return **std::max_element(runnable.begin(), runnable.end(), [](const auto* a, const auto* b) {
    return std::tuple(a->architecture.is_exact, a->architecture.capability) <
           std::tuple(b->architecture.is_exact, b->architecture.capability);
  });
}

}  // namespace precast
