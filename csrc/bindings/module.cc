// precast._native: a thin binding over the C ABI. This part has its packs and its devices.
#include "array.h"
#include "calls.h"

namespace py = pybind11;

namespace precast::python {
namespace {

Pack open_pack(const char* path) {
  precast_pack* opened;
  check(precast_pack_open(path, &opened));
  return {{opened, precast_pack_close}};
}

void define_pack(py::module_& module) {
  const auto read = [](const Pack& pack) { return precast_private_read(pack.handle.get()); };
  py::class_<Pack>(module, "Pack")
      .def(py::init(&open_pack))
      .def("format_version", [read](const Pack& pack) { return read(pack).format_version; })
      .def("checksum", [read](const Pack& pack) { return read(pack).checksum; })
      .def("description", [read](const Pack& pack) { return py::bytes(read(pack).description); })
      .def("operator_table",
           [read](const Pack& pack) {
             return py::bytes(read(pack).operator_table, read(pack).operator_table_bytes);
           })
      .def("add_operators",
           [](Pack& pack, std::string_view table) {
             check(precast_private_add_operators(pack.handle.get(), table.data(), table.size()));
           })
      .def("verify", [](const Pack& pack) { check(precast_private_verify(pack.handle.get())); });
}

py::tuple open_driver() {
  int version, device_count;
  check_unlocked([&] { return precast_private_driver(&version, &device_count); });
  return py::make_tuple(version, device_count);
}

int current_ordinal() {
  int ordinal;
  check(precast_private_current_ordinal(&ordinal));
  return ordinal;
}

py::tuple describe_device(int ordinal) {
  precast_private_facts facts;
  check(precast_private_describe(ordinal, &facts));
  return py::make_tuple(static_cast<const char*>(facts.name), facts.capability, facts.processors,
                        facts.l2_bytes);
}

py::bytes device_uuid(int ordinal) {
  char uuid[16];
  check(precast_private_uuid(ordinal, uuid));
  return {uuid, sizeof uuid};
}

class Device {
 public:
  explicit Device(int ordinal) {
    check_unlocked([&] { return precast_private_open_device(ordinal, &handle); });
  }

  int64_t allocate(size_t bytes) const {
    int64_t address;
    check_unlocked([&] { return precast_private_allocate(handle, bytes, &address); });
    return address;
  }

  void free(int64_t address) const {
    check_unlocked([&] { return precast_private_free(handle, address); });
  }

  size_t free_bytes() const {
    size_t bytes;
    check_unlocked([&] { return precast_private_free_bytes(handle, &bytes); });
    return bytes;
  }

  int64_t allocate_pinned(size_t bytes) const {
    int64_t address;
    check_unlocked([&] { return precast_private_allocate_pinned(handle, bytes, &address); });
    return address;
  }

  void free_pinned(int64_t address) const {
    check_unlocked([&] { return precast_private_free_pinned(handle, address); });
  }

  template <precast_private_direction direction>
  void copy(int64_t to, int64_t from, size_t bytes, uintptr_t stream) const {
    check_unlocked(
        [&] { return precast_private_copy(handle, to, from, bytes, direction, pointer(stream)); });
  }

  void fill(int64_t to, uint8_t byte, size_t bytes, uintptr_t stream) const {
    check_unlocked([&] { return precast_private_fill(handle, to, byte, bytes, pointer(stream)); });
  }

  uintptr_t create_stream() const {
    void* stream;
    check(precast_private_create_stream(handle, &stream));
    return reinterpret_cast<uintptr_t>(stream);
  }

  void synchronize(uintptr_t stream) const {
    check_unlocked([&] { return precast_private_synchronize(handle, pointer(stream)); });
  }

  const precast_private_device* handle;
};

class Event {
 public:
  explicit Event(const Device& device) {
    precast_private_event* event;
    check(precast_private_create_event(device.handle, &event));
    handle_.reset(event);
  }

  void record(uintptr_t stream) const {
    check_unlocked([&] { return precast_private_record(handle_.get(), pointer(stream)); });
  }

  void wait() const {
    check_unlocked([&] { return precast_private_wait(handle_.get()); });
  }

 private:
  Owned<precast_private_event> handle_{nullptr, precast_private_destroy_event};
};

class Graph {
 public:
  Graph(const Device& device, uintptr_t stream, const py::function& launch) {
    struct Context {
      const py::function& launch;
      std::exception_ptr failure;
    } context{launch, nullptr};
    const auto call = [](void* address) {
      Context& context = *static_cast<Context*>(address);
      try {
        context.launch();
      } catch (...) {  // It must not cross the C ABI.
        context.failure = std::current_exception();
      }
      return !context.failure;
    };
    precast_private_graph* graph;
    const precast_status status =
        precast_private_capture(device.handle, pointer(stream), call, &context, &graph);
    if (context.failure) std::rethrow_exception(context.failure);
    check(status);
    handle_.reset(graph);
  }

  void replay() const {
    check_unlocked([&] { return precast_private_replay(handle_.get()); });
  }

  double microseconds() const {
    double time;
    check_unlocked([&] { return precast_private_time(handle_.get(), &time); });
    return time;
  }

 private:
  Owned<precast_private_graph> handle_{nullptr, precast_private_destroy_graph};
};

void define_devices(py::module_& module) {
  module.def("open_driver", &open_driver);
  module.def("current_ordinal", &current_ordinal);
  module.def("describe_device", &describe_device);
  module.def("device_uuid", &device_uuid);
  module.attr("CPU") = PRECAST_CPU;
  module.def("describe_cpu", [] {
    const auto [capability, oldest_capability, threads, name] = precast_private_describe_cpu();
    return py::make_tuple(capability, oldest_capability, threads, name);
  });
  py::class_<Device>(module, "Device")
      .def(py::init<int>())
      .def("allocate", &Device::allocate)
      .def("free", &Device::free)
      .def("free_bytes", &Device::free_bytes)
      .def("allocate_pinned", &Device::allocate_pinned)
      .def("free_pinned", &Device::free_pinned)
      .def("upload", &Device::copy<PRECAST_UPLOAD>)
      .def("download", &Device::copy<PRECAST_DOWNLOAD>)
      .def("copy", &Device::copy<PRECAST_WITHIN>)
      .def("fill", &Device::fill)
      .def("create_stream", &Device::create_stream)
      .def("synchronize", &Device::synchronize);
  py::class_<Event>(module, "Event")
      .def(py::init<const Device&>())
      .def("record", &Event::record)
      .def("wait", &Event::wait);
  py::class_<Graph>(module, "Graph")
      .def(py::init<const Device&, uintptr_t, const py::function&>())
      .def("replay", &Graph::replay)
      .def("microseconds", &Graph::microseconds);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("version") = PRECAST_VERSION;
  module.def("has_exchange_api", &has_exchange_api);
  define_pack(module);
  define_devices(module);
  define_matmul(module);
  define_models(module);
  define_operators(module);
}

}  // namespace precast::python
