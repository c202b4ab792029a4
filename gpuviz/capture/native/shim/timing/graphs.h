// Sees CUDA graphs captured and replayed. A replay allocates nothing and runs no Python, so what it does is learnt
// during its capture: which parts of a step it holds, which model it calls, and whether an optimizer steps in it.
#pragma once
#include <optional>
#include <unordered_map>

#include "../facts/model_calls.h"
#include "../owners.h"
#include "../redirect.h"

namespace gpuviz::graphs {

#ifdef GPUVIZ_STEP_TIMES
// By the handle of a graph or of its executable.
class Known {
 public:
  void set(const void* handle, const Captured& captured) {
    std::lock_guard<std::mutex> guard(lock_);
    if (graphs_.size() >= kMostHandles) graphs_.clear();
    graphs_[handle] = captured;
  }
  Captured of(const void* handle) {
    std::lock_guard<std::mutex> guard(lock_);
    auto found = graphs_.find(handle);
    return found == graphs_.end() ? Captured() : found->second;
  }

 private:
  static constexpr size_t kMostHandles = 1 << 15;
  std::mutex lock_;
  std::unordered_map<const void*, Captured> graphs_;
};
inline Known* known = nullptr;

inline cudaError_t begin_capture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  guarded([] { step_timer->capture_begins(); });
  cudaError_t status = original<begin_capture>(stream, mode);
  if (status != cudaSuccess) guarded([] { step_timer->capture_ends(); });
  return status;
}

inline cudaError_t end_capture(cudaStream_t stream, cudaGraph_t* graph) {
  cudaError_t status = original<end_capture>(stream, graph);
  guarded([&] {
    Captured captured = step_timer->capture_ends();
    captured.call = Thread::current().call.event;
    if (status == cudaSuccess) known->set(*graph, captured);
  });
  return status;
}

inline cudaError_t instantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  cudaError_t status = original<instantiate>(executable, graph, flags);
  if (status == cudaSuccess) guarded([&] { known->set(*executable, known->of(graph)); });
  return status;
}

inline void replay_begins(Thread& thread, const Captured& captured, cudaStream_t stream) {
  int device = 0;
  if (cudaPeekAtLastError() != cudaSuccess || cudaGetDevice(&device) != cudaSuccess) return;
  model_calls::allocating(thread, device, ticks());
  owners::current(thread);
  // A server replays the graph in place of calling its model.
  if (thread.steps.phase == kNoPhase && captured.calls_a_model && captured.part() == Part::kForward) {
    Event call = captured.call;
    call.action = kCall;
    call.time = ticks();
    tracker->ring.push(call);
    thread.steps.begins_call = true;
  }
  step_timer->replay_begins(thread, captured.part(), device, /*on_default_stream=*/!stream);
}

inline void replay_ends(Thread& thread, const Captured& captured) {
  constexpr int64_t kOptimizerNs = 1000;  // A step with no length would read as a call of gpuviz.step().
  step_timer->replay_ends(thread);
  if (tracker->passes >= 0) tracker->passes += captured.passes;
  if (!captured.has(kOptimizer) || thread.steps.optimizer_depth) return;
  thread.steps.optimizer_stepped = true;
  steps::end(thread, kOptimizerNs);
}

inline cudaError_t launch(cudaGraphExec_t executable, cudaStream_t stream) {
  std::optional<Captured> captured;
  guarded([&] {
    if (!step_timer->is_capturing()) replay_begins(Thread::current(), captured.emplace(known->of(executable)), stream);
  });
  cudaError_t status = original<launch>(executable, stream);
  if (captured && status == cudaSuccess) guarded([&] { replay_ends(Thread::current(), *captured); });
  return status;
}

inline const std::vector<Redirect>* redirects = nullptr;

inline void find() {
  redirects = new std::vector<Redirect>{
      Redirect::to_runtime<begin_capture>("cudaStreamBeginCapture"),
      Redirect::to_runtime<end_capture>("cudaStreamEndCapture"),
      Redirect::to_runtime<instantiate>("cudaGraphInstantiateWithFlags"),
      Redirect::to_runtime<launch>("cudaGraphLaunch"),
  };
}

// Returns whether replays are seen. An earlier recording's table is abandoned, since a launch may still be reading it.
inline bool watch(bool on) {
  if (on) known = new Known;
  bool all_set = true;
  for (const Redirect& redirect : *redirects) all_set &= redirect.set(on);
  return on && all_set;
}
#else
inline void find() {}
inline bool watch(bool) { return false; }
#endif

}  // namespace gpuviz::graphs
