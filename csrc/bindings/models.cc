// The binding of a model file.
#include <pybind11/stl.h>

#include "calls.h"
#include "core/dtype.h"

namespace py = pybind11;

namespace precast::python {
namespace {

using Numbers = std::vector<int64_t>;

// A name is whatever bytes the file has.
py::object decoded(const char* text) { return py::bytes(text).attr("decode")("utf-8", "replace"); }

class Model {
 public:
  Model(const std::string& path, int device, int cpu_capability) {
    precast_model* opened;
    check_unlocked(
        [&] { return precast_private_open_model(path.c_str(), device, cpu_capability, &opened); });
    handle_.reset(opened);
    info_ = precast_model_describe(opened);
    outline_ = precast_private_outline_model(opened);
  }

  py::dict describe() const {
    py::list ports, dimensions, stages;
    for (size_t at = 0; at < outline_.port_count; ++at) {
      const precast_model_array& array = info_->inputs[at];
      const std::vector<std::string> axes(array.axes, array.axes + array.ndim);
      ports.append(py::make_tuple(decoded(array.name), dtype_facts(array.dtype).array_name, axes));
    }
    for (size_t at = 0; at < info_->dimension_count; ++at) {
      const auto& [name, least, most] = info_->dimensions[at];
      dimensions.append(py::make_tuple(decoded(name), least, most));
    }
    for (size_t at = 0; at < outline_.stage_count; ++at) {
      const precast_private_stage stage = precast_private_describe_stage(handle_.get(), at);
      stages.append(py::make_tuple(stage.device,
                                   Numbers(stage.reads, stage.reads + stage.read_count),
                                   Numbers(stage.writes, stage.writes + stage.write_count)));
    }
    using namespace py::literals;
    return py::dict("returns"_a = decoded(outline_.returns), "ports"_a = ports,
                    "input_count"_a = info_->input_count, "output_count"_a = info_->output_count,
                    "dimensions"_a = dimensions, "stages"_a = stages,
                    "weight_bytes"_a = info_->weight_bytes);
  }

  py::tuple size(const std::vector<std::pair<int32_t, Numbers>>& inputs) const {
    std::vector<precast_tensor> tensors;
    for (const auto& [dtype, shape] : inputs) {
      tensors.push_back(
          {nullptr, shape.data(), nullptr, static_cast<int32_t>(shape.size()), dtype});
    }
    Numbers dimensions(info_->dimension_count);
    std::vector<size_t> workspaces(outline_.stage_count);
    check_unlocked([&] {
      return precast_private_size_model(handle_.get(), tensors.data(), tensors.size(),
                                        dimensions.data(), workspaces.data());
    });
    return py::make_tuple(dimensions, workspaces);
  }

  void run(size_t stage, const Numbers& dimensions, const Numbers& ports, uintptr_t workspace,
           size_t workspace_bytes, uintptr_t stream) const {
    if (dimensions.size() != info_->dimension_count || ports.size() != outline_.port_count) {
      raise(PRECAST_INTERNAL_ERROR, "a stage needs every dimension and every port");
    }
    check_unlocked([&] {
      return precast_private_run_stage(handle_.get(), stage, dimensions.data(), ports.data(),
                                       pointer(workspace), workspace_bytes, pointer(stream));
    });
  }

 private:
  Owned<precast_model> handle_{nullptr, precast_model_close};
  const precast_model_info* info_;
  precast_private_outline outline_;
};

}  // namespace

void define_models(py::module_& module) {
  py::class_<Model>(module, "Model")
      .def(py::init<const std::string&, int, int>())
      .def("describe", &Model::describe)
      .def("size", &Model::size)
      .def("run", &Model::run);
}

}  // namespace precast::python
