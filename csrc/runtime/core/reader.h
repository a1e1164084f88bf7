// Reads the fields of a pack's index, as spec/rows.py encodes them.
#pragma once

#include <cstring>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace precast {

// What a pack names, though this release does not know it. A later release may have added it.
struct UnknownName : std::runtime_error {
  UnknownName(const char* noun, const std::string& name)
      : std::runtime_error("the " + std::string(noun) + " '" + name + "'") {}
};

// Throws std::invalid_argument at anything out of bounds.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  std::string_view rest() const { return rest_; }

  std::string_view take(uint64_t size) {
    if (size > rest_.size()) throw std::invalid_argument("it ends too soon");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  template <typename Integer>
  Integer raw() {
    Integer value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  int64_t integer(int64_t least = 0, int64_t most = INT64_MAX) {
    const auto value = raw<int64_t>();
    if (value < least || value > most) throw std::invalid_argument("a number is out of range");
    return value;
  }

  bool flag() { return integer(0, 1) == 1; }
  std::string_view view() { return take(integer()); }
  std::string text() { return std::string(view()); }

  template <typename Item>
  size_t index_into(const std::vector<Item>& items) {
    return integer(0, static_cast<int64_t>(items.size()) - 1);
  }

  template <typename ReadRow>
  auto table(ReadRow read_row, int64_t most = INT64_MAX) {
    std::vector<decltype(read_row())> rows;
    for (int64_t left = integer(0, most); left > 0; --left) rows.push_back(read_row());
    return rows;
  }

  // A table of at most one row.
  template <typename ReadRow>
  auto optional(ReadRow read_row) -> std::optional<decltype(read_row())> {
    if (!flag()) return std::nullopt;
    return read_row();
  }

 private:
  std::string_view rest_;
};

}  // namespace precast
