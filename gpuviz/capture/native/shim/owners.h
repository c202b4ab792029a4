// Decides who owns an allocation and in which phase, from the Python stack and autograd's callbacks.
#pragma once
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include <cstring>

#include "tracker.h"

namespace torch::autograd {
TORCH_API int get_current_graph_task_id();  // its header would double the build time
}

namespace gpuviz::owners {

constexpr int kOperatorsWatchedPerNewGap = 2000;
inline std::atomic<int> operators_to_watch{0};
inline at::CallbackHandle on_operator_handle, on_node_handle, on_step_handle;

inline ForwardTable& forward_table(Thread& thread) {
  auto& table = thread.forward.table;
  if (!table) table = tracker->forward_tables.create(at::RecordFunction::currentThreadId());
  return *table;
}

inline void watch_operators() {
  if (operators_to_watch.exchange(kOperatorsWatchedPerNewGap) <= 0) at::reenableCallback(on_operator_handle);
}

// Whether this allocation belongs to an operator that autograd is recording.
inline bool note_nodes(Thread& thread, Site site) {
  ForwardLines& lines = thread.forward;
  uint64_t node = at::sequence_number::peek();
  bool made_nodes = node > lines.next_node;
  if (made_nodes) {
    forward_table(thread);
    if (lines.fill_gap(node, site)) watch_operators();
  }
  lines.last_made_nodes = made_nodes || (lines.last_made_nodes && site.key() == lines.last_site.key());
  lines.next_node = node;
  lines.last_site = site;
  return lines.last_made_nodes;
}

inline uint32_t current(Thread& thread) {
  Walker walker;
  if (!walker) return 0;
  PyObject* module;
  Site site = thread.site(module);
  bool recorded_by_autograd = note_nodes(thread, site);
  // The engine also allocates between nodes, to sum gradients: that goes to the node that produced them.
  thread.in_backward = thread.in_backward && torch::autograd::get_current_graph_task_id() != -1;
  if (thread.in_backward) {
    bool recomputing = module != thread.module_around_backward;  // a checkpoint's forward has lines of its own
    return thread.owner(recomputing || !thread.backward_site.stack ? site : thread.backward_site, kBackward);
  }
  if (module || recorded_by_autograd) return thread.owner(site, kForward);
  return thread.owner(site, thread.optimizer_depth ? kOptimizer : kNoPhase);
}

template <void (*observe)(Thread&, const at::RecordFunction&)>
std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& function) {
  guarded([&] {
    if (Walker walker; walker) observe(Thread::current(), function);
  });
  return nullptr;
}

inline void operator_starts(Thread& thread, const at::RecordFunction& function) {
  if (--operators_to_watch <= 0) at::disableCallback(on_operator_handle);
  if (function.seqNr() < 0) return;
  // Several operators may announce the same number; the last of them is the one that takes it.
  PyObject* module;
  forward_table(thread).set(function.seqNr(), thread.site(module));
  thread.forward.next_node = std::min<uint64_t>(thread.forward.next_node, function.seqNr());
}

inline void node_starts(Thread& thread, const at::RecordFunction& node) {
  gpuviz_hash_frames(Modules::call_impl, &thread.module_around_backward);
  thread.in_backward = true;
  // AccumulateGrad has no number. It runs straight after the node that fed it, and keeps that node's line.
  if (node.seqNr() >= 0 && !tracker->forward_tables.find(node.forwardThreadId(), node.seqNr(), thread.backward_site))
    thread.backward_site = {};
}

// Optimizer hooks would be traced by torch.compile; the range that every step already opens is not.
inline bool is_step(const at::RecordFunction& range) { return !strncmp(range.name(), "Optimizer.step#", 15); }

inline void range_starts(Thread& thread, const at::RecordFunction& range) {
  if (is_step(range) && !thread.optimizer_depth++) thread.step_began = boot_ns();
}

inline void range_ends(const at::RecordFunction& range, at::ObserverContext*) {
  guarded([&] {
    Thread& thread = Thread::current();
    if (!is_step(range) || !thread.optimizer_depth || --thread.optimizer_depth) return;
    tracker->ring.push({ticks(), 0, boot_ns() - thread.step_began, 0, 0, 0, 0, kNoDevice, kStep});
  });
}

inline void attach() {
  using at::RecordFunctionCallback, at::RecordScope;
  operators_to_watch = kOperatorsWatchedPerNewGap;
  on_operator_handle = at::addGlobalCallback(RecordFunctionCallback(on_start<operator_starts>).scopes({RecordScope::FUNCTION}));
  on_node_handle = at::addGlobalCallback(RecordFunctionCallback(on_start<node_starts>).scopes({RecordScope::BACKWARD_FUNCTION}));
  on_step_handle =
      at::addGlobalCallback(RecordFunctionCallback(on_start<range_starts>, range_ends).scopes({RecordScope::USER_SCOPE}));
}

inline void detach() {
  for (auto* handle : {&on_operator_handle, &on_node_handle, &on_step_handle})
    if (*handle) at::removeCallback(std::exchange(*handle, 0));
}

}  // namespace gpuviz::owners
