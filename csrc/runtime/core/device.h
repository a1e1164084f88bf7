// What a target must do for the dispatcher. It knows no operator.
#pragma once

#include "core/pack.h"

namespace precast {

// What is known of a device without taking any of its memory.
struct DeviceFacts {
  int ordinal;
  std::string place;         // such as cuda:0
  std::string name;          // of its model, as tuning records have it
  std::string architecture;  // such as sm_90
  int capability;
  int oldest_capability;  // of the images that it runs
  int processors, shared_bytes, l2_bytes;
  bool has_dependent_launch;
  const char* advice;  // for a user whose pack has no image that it runs

  bool runs(const Architecture& images) const {
    if (images.is_exact) return images.capability == capability;
    return oldest_capability <= images.capability && images.capability <= capability;
  }
};

// When a kernel may start.
enum class Start {
  kAfterPrevious,
  kEarly,        // before the previous kernel ends
  kEarlySpread,  // the same, and no processor gets more than its share of the blocks
};

// A kernel that is loaded on a device, which must be current for every use. `values` are those of
// the kernel's scope.
class Function {
 public:
  virtual ~Function() = default;

  // An empty grid launches nothing.
  virtual void launch(const Values& values, Start start, void* stream) const = 0;

  // Lets other kernels' blocks have all the fast memory that its own leave. For a kernel that
  // starts early, and needs little of the cache that has the same memory.
  virtual void leave_room() const = 0;

  // How many processors such a launch can fill, if its grid is large enough.
  virtual int64_t usable_processors(const Values& values) const = 0;
};

// Captured launches.
class Graph {
 public:
  virtual ~Graph() = default;

  virtual void replay() const = 0;

  // Times one replay.
  virtual double microseconds() const = 0;
};

// A point in a stream's work, for which the host can wait.
class Event {
 public:
  virtual ~Event() = default;

  virtual void record(void* stream) const = 0;
  virtual void wait() const = 0;
};

// A device is never freed, since what it has loaded may be in a captured graph.
class Device : public DeviceFacts {
 public:
  enum class Direction { kUpload, kDownload, kWithin };

  // Makes the device current for this thread, and then restores the caller's.
  class Guard {
   public:
    explicit Guard(const Device& device) : device_(device), has_entered_(device.enter()) {}
    ~Guard() {
      if (has_entered_) device_.leave();
    }
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;

   private:
    const Device& device_;
    bool has_entered_;
  };

  // Why a launch is beyond the device's limits. It is empty if the launch is within them.
  virtual std::string obstacle(const Kernel& kernel, const Values& values) const = 0;

  // The rest need a Guard. None but `read` and `synchronize` waits for a stream.

  // Loads each kernel once, even during a capture, and keeps its pack until the process ends.
  virtual const Function& load(const std::shared_ptr<const Pack>& pack,
                               const Kernel& kernel) const = 0;

  virtual int64_t allocate(size_t bytes) const = 0;
  virtual void free(int64_t address) const = 0;
  // The source of an upload may be reused at once, unless it is pinned.
  virtual void copy(int64_t to, int64_t from, size_t bytes, Direction direction,
                    void* stream) const = 0;
  virtual void fill(int64_t to, uint8_t byte, size_t bytes, void* stream) const = 0;

  // What the stream's work so far leaves at an address. The stream must not be capturing.
  virtual std::vector<uint8_t> read(int64_t from, size_t bytes, void* stream) const = 0;
  virtual bool is_capturing(void* stream) const = 0;

 protected:
  explicit Device(DeviceFacts facts) : DeviceFacts(std::move(facts)) {}
  ~Device() = default;

 private:
  // Returns false if the device is current already, and then needs no `leave`.
  virtual bool enter() const = 0;
  virtual void leave() const = 0;
};

// A device that has memory of its own, and works while the host goes on. These need a Guard too.
class Gpu : public Device {
 public:
  virtual size_t free_bytes() const = 0;
  // Host memory that the device copies from and to by itself, while the host goes on.
  virtual int64_t allocate_pinned(size_t bytes) const = 0;
  virtual void free_pinned(int64_t address) const = 0;

  // A stream that waits for no other's work, and lasts as long as the device.
  virtual void* create_stream() const = 0;
  virtual void synchronize(void* stream) const = 0;
  virtual std::unique_ptr<Event> create_event() const = 0;
  virtual std::unique_ptr<Graph> capture(void* stream,
                                         const std::function<void()>& launch) const = 0;

 protected:
  using Device::Device;
  ~Gpu() = default;
};

}  // namespace precast
