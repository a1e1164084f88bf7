// The private functions through which Python gets memory, streams and graphs of its own.
#include <algorithm>
#include <cstdio>

#include "api/boundary.h"
#include "targets/cpu/target.h"
#include "targets/cuda/target.h"

using namespace precast;

struct precast_private_graph {
  const Gpu& device;
  std::unique_ptr<Graph> graph;
};

struct precast_private_event {
  const Gpu& device;
  std::unique_ptr<Event> event;
};

namespace {

template <typename Body>
precast_status on_device(const precast_private_device* handle, Body body) {
  return guarded([&] {
    const Gpu& device = *reinterpret_cast<const Gpu*>(handle);
    const Device::Guard guard(device);
    body(device);
  });
}

}  // namespace

precast_status precast_private_driver(int* version, int* device_count) {
  return guarded([&] {
    *version = cuda::driver_version();
    *device_count = cuda::device_count();
  });
}

precast_status precast_private_current_ordinal(int* ordinal) {
  return guarded([&] { *ordinal = cuda::current_ordinal(); });
}

precast_status precast_private_describe(int ordinal, precast_private_facts* facts) {
  return guarded([&] {
    const DeviceFacts found = cuda::device_facts(ordinal);
    *facts = {{}, found.capability, found.processors, found.l2_bytes};
    std::snprintf(facts->name, sizeof facts->name, "%s", found.name.c_str());
  });
}

precast_private_processor precast_private_describe_cpu() {
  const Device& device = cpu::device();
  return {device.capability, device.oldest_capability, cpu::thread_count(), device.name.c_str()};
}

precast_status precast_private_uuid(int ordinal, char uuid[16]) {
  return guarded([&] {
    const std::array<char, 16> bytes = cuda::device_uuid(ordinal);
    std::copy(bytes.begin(), bytes.end(), uuid);
  });
}

precast_status precast_private_open_device(int ordinal, const precast_private_device** device) {
  return guarded(
      [&] { *device = reinterpret_cast<const precast_private_device*>(&cuda::device(ordinal)); });
}

precast_status precast_private_allocate(const precast_private_device* handle, size_t bytes,
                                        int64_t* address) {
  return on_device(handle, [&](const Gpu& device) { *address = device.allocate(bytes); });
}

precast_status precast_private_free(const precast_private_device* handle, int64_t address) {
  return on_device(handle, [&](const Gpu& device) { device.free(address); });
}

precast_status precast_private_free_bytes(const precast_private_device* handle, size_t* bytes) {
  return on_device(handle, [&](const Gpu& device) { *bytes = device.free_bytes(); });
}

precast_status precast_private_allocate_pinned(const precast_private_device* handle, size_t bytes,
                                               int64_t* address) {
  return on_device(handle, [&](const Gpu& device) { *address = device.allocate_pinned(bytes); });
}

precast_status precast_private_free_pinned(const precast_private_device* handle, int64_t address) {
  return on_device(handle, [&](const Gpu& device) { device.free_pinned(address); });
}

precast_status precast_private_copy(const precast_private_device* handle, int64_t to, int64_t from,
                                    size_t bytes, precast_private_direction direction,
                                    void* stream) {
  constexpr Device::Direction kDirections[] = {
      Device::Direction::kUpload, Device::Direction::kDownload, Device::Direction::kWithin};
  return on_device(handle, [&](const Gpu& device) {
    device.copy(to, from, bytes, kDirections[direction], stream);
  });
}

precast_status precast_private_fill(const precast_private_device* handle, int64_t to, uint8_t byte,
                                    size_t bytes, void* stream) {
  return on_device(handle, [&](const Gpu& device) { device.fill(to, byte, bytes, stream); });
}

precast_status precast_private_create_stream(const precast_private_device* handle, void** stream) {
  return on_device(handle, [&](const Gpu& device) { *stream = device.create_stream(); });
}

precast_status precast_private_synchronize(const precast_private_device* handle, void* stream) {
  return on_device(handle, [&](const Gpu& device) { device.synchronize(stream); });
}

precast_status precast_private_create_event(const precast_private_device* handle,
                                            precast_private_event** event) {
  return on_device(handle, [&](const Gpu& device) {
    *event = new precast_private_event{device, device.create_event()};
  });
}

precast_status precast_private_record(const precast_private_event* event, void* stream) {
  return guarded([&] {
    const Device::Guard guard(event->device);
    event->event->record(stream);
  });
}

precast_status precast_private_wait(const precast_private_event* event) {
  return guarded([&] {
    const Device::Guard guard(event->device);
    event->event->wait();
  });
}

void precast_private_destroy_event(precast_private_event* event) { delete event; }

precast_status precast_private_capture(const precast_private_device* handle, void* stream,
                                       bool (*launch)(void*), void* context,
                                       precast_private_graph** graph) {
  const auto launch_or_throw = [&] {
    if (!launch(context)) fail(PRECAST_INTERNAL_ERROR, "the launches of a graph failed");
  };
  return on_device(handle, [&](const Gpu& device) {
    *graph = new precast_private_graph{device, device.capture(stream, launch_or_throw)};
  });
}

precast_status precast_private_replay(const precast_private_graph* graph) {
  return guarded([&] {
    const Device::Guard guard(graph->device);
    graph->graph->replay();
  });
}

precast_status precast_private_time(const precast_private_graph* graph, double* microseconds) {
  return guarded([&] {
    const Device::Guard guard(graph->device);
    *microseconds = graph->graph->microseconds();
  });
}

void precast_private_destroy_graph(precast_private_graph* graph) { delete graph; }
