#include "model/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <mutex>

#include "core/address.h"
#include "core/checksum.h"

namespace precast::model {
namespace {

constexpr std::string_view kModelMagic = "PRECASTM";
constexpr uint32_t kModelVersion = 1;
constexpr int64_t kModelHeaderBytes = 24;
constexpr int64_t kPieceBytes = 512 * 1024;  // A piece is still in the cache when it is summed.
constexpr const char* kRemedy = "copy or compile it again";

// A pack whose kernels were loaded stays until the process ends, so a second load must reuse it.
std::shared_ptr<const Pack> shared_pack(const std::string& label, std::string bytes) {
  static std::mutex mutex;
  static auto& packs = *new std::map<std::string, std::weak_ptr<const Pack>>;
  const std::lock_guard lock(mutex);
  if (const auto known = packs[label].lock(); known && known->bytes() == bytes) return known;
  const auto pack = Pack::from_bytes(std::move(bytes), "the pack in " + label, kRemedy);
  packs[label] = pack;
  return pack;
}

}  // namespace

void Contents::examine(const std::function<void()>& use) const try {
  use();
} catch (const std::invalid_argument& error) {
  damaged(error.what());
} catch (const UnknownName& error) {
  fail(PRECAST_PACK_ERROR, label, " is from a newer precast-build, since it has ", error.what(),
       ", which this release does not know: upgrade precast");
}

void Contents::damaged(std::string_view what) const {
  fail(PRECAST_PACK_ERROR, label, " is damaged (", what, "): ", kRemedy);
}

File::Descriptor::~Descriptor() {
  if (number >= 0) close(number);
}

// Without O_NONBLOCK, opening a pipe would wait for its writer.
File::File(const std::string& path)
    : descriptor_{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)} {
  struct stat facts;
  const int failure = descriptor_.number < 0 || fstat(descriptor_.number, &facts) ? errno : 0;
  const auto contents = std::make_shared<Contents>();
  contents->label = "the model file " + path;
  contents_ = contents;
  if (failure) unreadable(std::strerror(failure));
  if (!S_ISREG(facts.st_mode)) unreadable("it is a folder, a pipe or a device");
  contents->examine([&] { read_index(*contents, facts.st_size); });
  std::string pack = read(pack_start_, contents->index.pack.size);
  if (crc32(pack) != contents->index.pack.checksum) {
    contents->damaged("its kernels fail their checksum");
  }
  contents->pack = shared_pack(contents->label, std::move(pack));
}

void File::read_index(Contents& contents, int64_t file_bytes) {
  const std::string start = read(0, std::min(file_bytes, kModelHeaderBytes));
  if (start.compare(0, kModelMagic.size(), kModelMagic.substr(0, start.size())))
    refuse_start(start);
  Reader header(start);
  header.take(kModelMagic.size());
  if (const auto version = header.raw<uint32_t>(); version != kModelVersion) {
    fail(PRECAST_PACK_ERROR, contents.label, " has format version ", version,
         ", and this release reads version ", kModelVersion, ": upgrade precast, or ", kRemedy);
  }
  const auto checksum = header.raw<uint32_t>();
  const auto index_bytes = header.raw<uint64_t>();
  require(index_bytes <= static_cast<uint64_t>(file_bytes - kModelHeaderBytes), "it ends too soon");
  const std::string index = read(kModelHeaderBytes, index_bytes);
  require(crc32(index) == checksum, "its index fails its checksum");
  Reader in(index);
  contents.index = model::read_index(in);

  pack_start_ = kModelHeaderBytes + index_bytes;
  int64_t end = pack_start_ + contents.index.pack.size;
  for (const Section& constant : contents.index.constants) {
    constant_starts_.push_back(end);
    require(!__builtin_add_overflow(end, constant.size, &end), "a number is out of range");
  }
  if (end != file_bytes) {
    contents.damaged(joined("it has ", file_bytes, " bytes, and should have ", end));
  }
}

void File::load(size_t constant, const std::string& name, const Device& device,
                int64_t address) const {
  const Section& section = contents_->index.constants[constant];
  const bool is_direct = device.ordinal == PRECAST_CPU;
  std::vector<char> staged(is_direct ? 0 : std::min(section.size, kPieceBytes));
  uint32_t checksum = 0;
  for (int64_t done = 0; done < section.size; done += kPieceBytes) {
    const int64_t size = std::min(section.size - done, kPieceBytes);
    char* const piece = is_direct ? reinterpret_cast<char*>(address + done) : staged.data();
    read_into(piece, constant_starts_[constant] + done, size);
    checksum = crc32({piece, static_cast<size_t>(size)}, checksum);
    if (is_direct) continue;
    device.copy(address + done, address_of(piece), size, Device::Direction::kUpload, nullptr);
  }
  if (checksum != section.checksum)
    contents_->damaged("the weight " + name + " fails its checksum");
}

std::string File::read(int64_t start, int64_t size) const {
  std::string bytes(size, '\0');
  read_into(bytes.data(), start, size);
  return bytes;
}

void File::read_into(char* memory, int64_t start, int64_t size) const {
  for (int64_t done = 0; done < size;) {
    const ssize_t count = pread(descriptor_.number, memory + done, size - done, start + done);
    if (count == 0) contents_->damaged("it shrank while it was read");
    if (count < 0 && errno != EINTR) unreadable(std::strerror(errno));
    done += std::max<ssize_t>(count, 0);
  }
}

void File::refuse_start(std::string_view start) const {
  static constexpr std::pair<std::string_view, const char*> kOthers[] = {
      {"PK\3\4", "a zip archive: if it is an exported program, run `precast-build compile` on it"},
      {{"PRECAST\0", 8}, "a kernel pack: give the file that `precast-build compile` wrote"},
      {"version https://git-lfs", "a Git LFS pointer: run `git lfs pull`"}};
  for (const auto& [magic, advice] : kOthers) {
    if (start.substr(0, magic.size()) != magic) continue;
    fail(PRECAST_PACK_ERROR, contents_->label, " is really ", advice);
  }
  contents_->damaged("it does not start like a model");
}

void File::unreadable(const char* cause) const {
  fail(PRECAST_PACK_ERROR, "cannot read ", contents_->label, " (", cause, "): check the path");
}

}  // namespace precast::model
