// Redirects the call that runs a backward pass, to see it end and to keep the steps' callback out of it.
//
// Autograd copies the caller's RecordFunction callbacks in and out for every node. Even for one idle callback, that
// costs as much as all of the tracker's own work. So the callback is taken away for the pass. An optimizer may step in
// a hook, so a node that opens a range gets the callback back just before.
#pragma once
#include <c10/util/ScopeExit.h>

#include "../redirect.h"
#include "steps.h"

namespace torch::autograd {
struct Edge;
struct Engine;
}  // namespace torch::autograd

namespace gpuviz::backward_calls {

using Edges = std::vector<torch::autograd::Edge>;
using Tensors = std::vector<at::Tensor>;

inline std::atomic<bool> sees_passes{false}, sees_ranges{false};

// This stands in for the method Engine::execute. Newer versions of torch give it one more flag.
template <class... More>
Tensors run_pass(torch::autograd::Engine* engine, const Edges& roots, const Tensors& inputs, bool keep_graph,
                 bool create_graph, bool accumulate, const Edges& outputs, More... more) {
  bool took_callback = false;
  guarded([&] {
    // `autograd.grad` does not accumulate, and a reentrant checkpoint runs its pass inside another.
    if (accumulate && sees_passes && !is_in_graph_task()) ++tracker->passes;
    took_callback = sees_ranges && thread_callbacks::remove(steps::range_starts);
  });
  auto at_return = c10::make_scope_exit([&] {
    guarded([&] {
      step_timer->backward_returned();
      if (took_callback && !steps::add_callback()) Thread::current().steps.needs_callback = true;
    });
  });
  return original<run_pass<More...>>(engine, roots, inputs, keep_graph, create_graph, accumulate, outputs, more...);
}

// This stands in for the constructor of a RecordFunction.
inline void open_range(at::RecordFunction* range, at::RecordScope scope) {
  if (scope == at::RecordScope::USER_SCOPE && is_in_graph_task()) guarded(steps::add_callback);
  original<open_range>(range, scope);
}

struct Redirects {
  Redirect newer_passes = Redirect::to<run_pass<bool>>(
      "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_b",
      {"libtorch_python.so"});
  Redirect passes = Redirect::to<run_pass<>>(
      "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_",
      {"libtorch_python.so"});
  Redirect ranges = Redirect::to<open_range>("_ZN2at14RecordFunctionC1ENS_11RecordScopeE", {"libtorch_cpu.so"});
};
inline const Redirects* redirects = nullptr;

inline void find() { redirects = new Redirects; }

inline void watch(bool on) {
  bool ranges_set = redirects->ranges.set(on);
  bool passes_set = redirects->passes.set(on) || redirects->newer_passes.set(on);
  sees_ranges = on && ranges_set;
  tracker->passes = on && passes_set ? 0 : -1;
  sees_passes = on && passes_set;
}

}  // namespace gpuviz::backward_calls
