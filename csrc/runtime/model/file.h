// An open model file. docs/internals.md describes the format.
#pragma once

#include "core/pack.h"
#include "model/index.h"

namespace precast::model {

// What a loaded model keeps of its file.
struct Contents {
  std::string label;  // for messages
  Index index;
  std::shared_ptr<const Pack> pack;

  // Runs something that uses the index, and makes what it finds wrong an error of this file.
  void examine(const std::function<void()>& use) const;
  [[noreturn]] void damaged(std::string_view what) const;
};

class File {
 public:
  // It reads and checks all but the constants, and needs no driver.
  explicit File(const std::string& path);

  const std::shared_ptr<const Contents>& contents() const { return contents_; }

  // Reads a constant into the device's memory, and checks it. The device must be current.
  void load(size_t constant, const std::string& name, const Device& device, int64_t address) const;

 private:
  struct Descriptor {
    int number;
    ~Descriptor();
  };

  void read_index(Contents& contents, int64_t file_bytes);
  std::string read(int64_t start, int64_t size) const;
  void read_into(char* memory, int64_t start, int64_t size) const;
  [[noreturn]] void refuse_start(std::string_view start) const;
  [[noreturn]] void unreadable(const char* cause) const;

  const Descriptor descriptor_;
  std::shared_ptr<const Contents> contents_;
  int64_t pack_start_ = 0;
  std::vector<int64_t> constant_starts_;
};

}  // namespace precast::model
