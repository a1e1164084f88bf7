#include "targets/cpu/image.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "core/error.h"

namespace precast::cpu {
namespace {

constexpr size_t kNameBytes = 24;

void* find_import(const std::string& name) {
  static void* const library = dlopen("libm.so.6", RTLD_NOW);  // which brings libc's functions too
  void* const address = library ? dlsym(library, name.c_str()) : nullptr;
  if (!address) {
    fail(PRECAST_UNSUPPORTED_ERROR, "a kernel calls ", name,
         ", which this system's C library lacks: use a later glibc");
  }
  return address;
}

[[noreturn]] void refuse_memory(const Kernel& kernel) {
  fail(PRECAST_UNSUPPORTED_ERROR, "the system gives no executable memory for ", kernel.name, " (",
       std::strerror(errno), "): allow it, or set PRECAST_CPU_KERNELS=reference");
}

}  // namespace

Entry load_image(const Kernel& kernel) {
  std::string image(kernel.image);
  Reader header(kernel.image);
  const auto entry = header.raw<uint32_t>();
  if (entry >= image.size()) throw std::invalid_argument(kernel.name + " starts beyond its end");
  for (auto imports = header.raw<uint32_t>(); imports > 0; --imports) {
    const size_t slot = header.take(sizeof(void*)).data() - kernel.image.data();
    void* const address = find_import(std::string(header.take(kNameBytes)).c_str());
    std::memcpy(&image[slot], &address, sizeof address);
  }

  // The memory is never writable and executable at once.
  void* const memory =
      mmap(nullptr, image.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) refuse_memory(kernel);
  char* const start = static_cast<char*>(std::memcpy(memory, image.data(), image.size()));
  __builtin___clear_cache(start, start + image.size());
  if (mprotect(memory, image.size(), PROT_READ | PROT_EXEC) != 0) {
    munmap(memory, image.size());
    refuse_memory(kernel);
  }
  return reinterpret_cast<Entry>(start + entry);
}

}  // namespace precast::cpu
