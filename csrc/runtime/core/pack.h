// A kernel pack in memory. docs/internals.md describes the file format.
#pragma once

#include <functional>
#include <memory>

#include "core/family.h"
#include "core/operator.h"

namespace precast {

class Pack {
 public:
  static std::shared_ptr<const Pack> built_in();
  static std::shared_ptr<const Pack> from_file(const std::string& path);
  static std::shared_ptr<const Pack> from_bytes(std::string bytes, const std::string& label,
                                                const std::string& remedy);

  Pack(const Pack&) = delete;
  Pack& operator=(const Pack&) = delete;

  std::string_view bytes() const { return storage_; }  // none for the built-in one
  void verify(const Kernel& kernel) const;

  // Runs something that reads the index, and makes what it finds wrong an error of this pack.
  void examine(const std::function<void()>& read) const;

  std::string label;  // for messages
  uint32_t format_version = 0;
  uint32_t checksum = 0;  // of the index, which holds those of the images
  std::string description;
  std::vector<Kernel> kernels;
  std::vector<Family> families;
  std::vector<Operator> operators;
  std::string_view operator_table;  // as it is encoded. Format 1 has none

 private:
  Pack() = default;
  void parse(std::string_view bytes);
  [[noreturn]] void damaged(std::string_view what) const;

  std::string remedy_, storage_;
};

}  // namespace precast
