#include "targets/cuda/graph.h"

#include "targets/cuda/driver.h"

namespace precast::cuda {
namespace {

template <typename Handle>
struct Destroyer {
  void operator()(Handle handle) const {
    const RelaxedCapture relaxed;  // Python's collector may run during someone's capture.
    destroy(handle);
  }

  CUresult (*destroy)(Handle);
};

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Handle>>;

Owned<CUgraph> captured(CUstream stream, const std::function<void()>& launch) {
  const Driver& api = driver();
  api.check(PRECAST_LOOK_UP(cuStreamBeginCapture_v2)(stream, CU_STREAM_CAPTURE_MODE_RELAXED),
            "starting a capture");
  std::exception_ptr failure;
  try {
    launch();
  } catch (...) {  // The stream must stop capturing all the same.
    failure = std::current_exception();
  }
  CUgraph graph = nullptr;
  const CUresult result = PRECAST_LOOK_UP(cuStreamEndCapture)(stream, &graph);
  Owned<CUgraph> owned(graph, {PRECAST_LOOK_UP(cuGraphDestroy)});
  if (failure) std::rethrow_exception(failure);
  api.check(result, "ending a capture");
  return owned;
}

Owned<CUgraphExec> instantiated(CUgraph graph) {
  CUgraphExec executable;
  driver().check(PRECAST_LOOK_UP(cuGraphInstantiateWithFlags)(&executable, graph, 0),
                 "making a graph");
  return {executable, {PRECAST_LOOK_UP(cuGraphExecDestroy)}};
}

Owned<CUevent> new_event(CUevent_flags flags = CU_EVENT_DEFAULT) {
  CUevent event;
  driver().check(PRECAST_LOOK_UP(cuEventCreate)(&event, flags), "making an event");
  return {event, {PRECAST_LOOK_UP(cuEventDestroy_v2)}};
}

class CudaEvent final : public Event {
 public:
  void record(void* stream) const override {
    driver().check(PRECAST_LOOK_UP(cuEventRecord)(event_.get(), static_cast<CUstream>(stream)),
                   "recording an event");
  }

  void wait() const override {
    driver().check(PRECAST_LOOK_UP(cuEventSynchronize)(event_.get()), "waiting for the GPU");
  }

 private:
  Owned<CUevent> event_ = new_event(CU_EVENT_DISABLE_TIMING);
};

class CudaGraph final : public Graph {
 public:
  CudaGraph(CUstream stream, const std::function<void()>& launch)
      : stream_(stream), executable_(instantiated(captured(stream, launch).get())) {}

  void replay() const override {
    driver().check(PRECAST_LOOK_UP(cuGraphLaunch)(executable_.get(), stream_), "replaying a graph");
  }

  // The timed replay is queued behind another, so that the host's latency stays out of it.
  double microseconds() const override {
    const Driver& api = driver();
    for (CUevent event : {start_.get(), end_.get()}) {
      replay();
      api.check(PRECAST_LOOK_UP(cuEventRecord)(event, stream_), "recording an event");
    }
    api.check(PRECAST_LOOK_UP(cuStreamSynchronize)(stream_), "waiting for a graph");
    float milliseconds = 0;
    api.check(PRECAST_LOOK_UP(cuEventElapsedTime)(&milliseconds, start_.get(), end_.get()),
              "timing a graph");
    return 1e3 * milliseconds;
  }

 private:
  CUstream stream_;
  Owned<CUgraphExec> executable_;
  Owned<CUevent> start_ = new_event(), end_ = new_event();
};

}  // namespace

std::unique_ptr<Event> create_event() { return std::make_unique<CudaEvent>(); }

std::unique_ptr<Graph> capture_graph(void* stream, const std::function<void()>& launch) {
  return std::make_unique<CudaGraph>(static_cast<CUstream>(stream), launch);
}

}  // namespace precast::cuda
