#include "core/pack.h"

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "core/checksum.h"
#include "core/error.h"

extern "C" const char precast_built_in_pack[], precast_built_in_pack_end[];

namespace precast {
namespace {

constexpr std::string_view kMagic{"PRECAST\0", 8};
constexpr uint32_t kFormatVersion = 2;

std::string read_file(const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
  std::string bytes;
  std::array<char, 1 << 16> chunk;
  while (const size_t size = file ? std::fread(chunk.data(), 1, chunk.size(), file.get()) : 0) {
    bytes.append(chunk.data(), size);
    if (bytes.compare(0, kMagic.size(), kMagic)) break;  // some other file, perhaps an endless one
  }
  if (!file || std::ferror(file.get())) {
    fail(PRECAST_PACK_ERROR, "cannot read the kernel pack ", path, " (", std::strerror(errno),
         "): check the path");
  }
  bytes.shrink_to_fit();  // a pack whose kernels were loaded stays until the process ends
  return bytes;
}

}  // namespace

std::shared_ptr<const Pack> Pack::built_in() {
  static const std::shared_ptr<const Pack> instance = [] {
    std::shared_ptr<Pack> pack(new Pack);
    pack->label = "the built-in kernel pack";
    pack->remedy_ = "reinstall the precast wheel";
    const auto size = static_cast<size_t>(precast_built_in_pack_end - precast_built_in_pack);
    pack->examine([&] { pack->parse({precast_built_in_pack, size}); });
    return pack;
  }();
  return instance;
}

std::shared_ptr<const Pack> Pack::from_file(const std::string& path) {
  return from_bytes(read_file(path), "the kernel pack " + path, "copy or build it again");
}

std::shared_ptr<const Pack> Pack::from_bytes(std::string bytes, const std::string& label,
                                             const std::string& remedy) {
  std::shared_ptr<Pack> pack(new Pack);
  pack->label = label;
  pack->remedy_ = remedy;
  pack->storage_ = std::move(bytes);
  pack->examine([&] {
    pack->parse(pack->storage_);
    for (const Operator& row : pack->operators) row.variants();  // A fault must show now.
  });
  return pack;
}

void Pack::parse(std::string_view bytes) {
  Reader header(bytes);
  if (header.take(kMagic.size()) != kMagic) damaged("it does not start like a pack");
  format_version = header.raw<uint32_t>();
  if (format_version < 1 || format_version > kFormatVersion) {
    fail(PRECAST_PACK_ERROR, label, " has format version ", format_version,
         ", and this release reads versions 1 to ", kFormatVersion, ": upgrade precast, or ",
         remedy_);
  }
  checksum = header.raw<uint32_t>();
  Reader index(header.take(header.raw<uint64_t>()));
  if (crc32(index.rest()) != checksum) damaged("its index fails its checksum");
  description = index.text();
  kernels = index.table([&] { return read_kernel(index, header.rest(), format_version); });
  families = index.table([&] { return read_family(index, kernels, format_version); });
  if (format_version == 1) return;
  operator_table = index.rest();
  operators = read_operators(index, kernels);
}

void Pack::examine(const std::function<void()>& read) const try {
  read();
} catch (const std::invalid_argument& error) {
  damaged(error.what());
} catch (const UnknownName& error) {
  fail(PRECAST_PACK_ERROR, label, " is from a newer precast-build, since it has ", error.what(),
       ", which this release does not know: upgrade precast, or build the pack without it");
}

void Pack::verify(const Kernel& kernel) const {
  if (crc32(kernel.image) != kernel.checksum) damaged(kernel.name + " fails its checksum");
}

void Pack::damaged(std::string_view what) const {
  fail(PRECAST_PACK_ERROR, label, " is damaged (", what, "): ", remedy_);
}

}  // namespace precast
