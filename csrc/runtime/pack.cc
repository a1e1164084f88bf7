#include "pack.h"

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "error.h"

extern "C" const char precast_built_in_pack[], precast_built_in_pack_end[];

namespace precast {
namespace {

constexpr std::string_view kMagic{"PRECAST\0", 8};
constexpr uint32_t kFormatVersion = 1;
constexpr int64_t kMaxInt32 = INT32_MAX;

// The CRC-32 of zlib, which a manylinux wheel cannot count on finding.
uint32_t crc32(std::string_view bytes) {
  static const auto table = [] {
    std::array<uint32_t, 256> entries{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320u : 0);
      entries[byte] = crc;
    }
    return entries;
  }();
  uint32_t crc = ~0u;
  for (const unsigned char byte : bytes) crc = crc >> 8 ^ table[(crc ^ byte) & 0xFF];
  return ~crc;
}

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

  std::string text() { return std::string(take(integer())); }
  Expression expression() { return Expression(take(integer())); }

  template <typename Item>
  const Item* reference(const std::vector<Item>& items) {
    return &items[integer(0, static_cast<int64_t>(items.size()) - 1)];
  }

  template <typename ReadRow>
  auto table(ReadRow read_row, int64_t most = INT64_MAX) {
    std::vector<decltype(read_row())> rows;
    for (int64_t left = integer(0, most); left > 0; --left) rows.push_back(read_row());
    return rows;
  }

 private:
  std::string_view rest_;
};

Argument read_argument(Reader& in) {
  Argument argument;
  argument.kind = static_cast<Argument::Kind>(in.integer(0, 2));
  argument.value = in.expression();
  if (argument.kind != Argument::Kind::kTensorMap) return argument;
  argument.dtype = in.integer(0, 15);
  argument.swizzle = in.integer(0, 3);
  argument.l2_promotion = in.integer(0, 3);
  argument.dims = in.table([&] { return in.expression(); }, kMaxTensorRank);
  argument.byte_strides = in.table([&] { return in.expression(); });
  argument.box = in.table([&] { return in.expression(); });
  const size_t rank = argument.dims.size();
  if (argument.byte_strides.size() + 1 != rank || argument.box.size() != rank) {
    throw std::invalid_argument("a tensor map's ranks differ");
  }
  return argument;
}

Kernel read_kernel(Reader& in, std::string_view images) {
  Kernel kernel;
  kernel.name = in.text();
  kernel.symbol = in.text();
  Reader image(images);
  image.take(in.integer());
  kernel.cubin = image.take(in.integer(1));
  kernel.checksum = static_cast<uint32_t>(in.integer(0, UINT32_MAX));
  kernel.threads = in.integer(1, 1024);
  kernel.shared_bytes = in.integer(0, kMaxInt32);
  for (Expression& size : kernel.grid) size = in.expression();
  for (Expression& size : kernel.cluster) size = in.expression();
  kernel.arguments = in.table([&] { return read_argument(in); }, kMaxArguments);
  size_t maps = 0;
  for (const Argument& argument : kernel.arguments) {
    maps += argument.kind == Argument::Kind::kTensorMap;
  }
  if (maps > kMaxTensorMaps) throw std::invalid_argument("a kernel has too many tensor maps");
  return kernel;
}

Family read_family(Reader& in, const std::vector<Kernel>& kernels) {
  Family family;
  family.architecture = in.text();
  family.capability = in.integer();
  family.exact = in.integer(0, 1);
  family.activation = in.text();
  family.activation_group_size = in.integer(0, kMaxInt32);
  family.x_bits = in.integer(4, 16);
  family.integer_sums = in.integer(0, 1);
  family.largest_k = in.integer(1);
  // A braced list is evaluated from left to right.
  family.served = in.table([&] {
    return Served{in.text(), in.integer(0, kMaxInt32), in.integer(1, kMaxInt32),
                  in.table([&] { return in.integer(INT64_MIN); }, kMaxSettings)};
  });
  family.prepared_bytes = in.expression();
  family.column_multiple = in.integer(1, 256);
  const auto kernel = [&] { return in.reference(kernels); };
  family.preparation = in.table(kernel);
  family.gather = kernel();
  const std::vector<const Kernel*> quantize = in.table(kernel, 1);
  family.quantize = quantize.empty() ? nullptr : quantize.front();
  family.compare = kernel();
  family.variants = in.table([&] {
    return Variant{in.reference(kernels),    in.text(),      in.text(), in.integer(1, kMaxInt32),
                   in.integer(1, kMaxSplit), in.expression()};
  });
  family.records = in.table([&] {
    return Record{in.text(),
                  in.integer(1),
                  in.integer(1),
                  in.integer(1),
                  in.integer(1, kMaxInt32),
                  in.reference(family.variants),
                  in.integer(1, kMaxSplit),
                  in.integer(0, 1) == 1};
  });
  return family;
}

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
    pack->label_ = "the built-in kernel pack";
    pack->remedy_ = "reinstall the precast wheel";
    pack->parse({precast_built_in_pack,
                 static_cast<size_t>(precast_built_in_pack_end - precast_built_in_pack)});
    return pack;
  }();
  return instance;
}

std::shared_ptr<const Pack> Pack::from_file(const std::string& path) {
  std::shared_ptr<Pack> pack(new Pack);
  pack->label_ = "the kernel pack " + path;
  pack->remedy_ = "copy or build it again";
  pack->storage_ = read_file(path);
  pack->parse(pack->storage_);
  return pack;
}

void Pack::parse(std::string_view bytes) try {
  Reader header(bytes);
  if (header.take(kMagic.size()) != kMagic) damaged("it does not start like a pack");
  const auto version = header.raw<uint32_t>();
  if (version != kFormatVersion) {
    fail(PRECAST_PACK_ERROR, label_, " has format version ", version,
         ", and this release reads version ", kFormatVersion, ": upgrade precast, or ", remedy_);
  }
  checksum = header.raw<uint32_t>();
  Reader index(header.take(header.raw<uint64_t>()));
  if (crc32(index.rest()) != checksum) damaged("its index fails its checksum");
  description = index.text();
  kernels = index.table([&] { return read_kernel(index, header.rest()); });
  families = index.table([&] { return read_family(index, kernels); });
} catch (const std::invalid_argument& error) {
  damaged(error.what());
}

void Pack::verify(const Kernel& kernel) const {
  if (crc32(kernel.cubin) != kernel.checksum) damaged(kernel.name + " fails its checksum");
}

void Pack::damaged(std::string_view what) const {
  fail(PRECAST_PACK_ERROR, label_, " is damaged (", what, "): ", remedy_);
}

}  // namespace precast
