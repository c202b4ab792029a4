// Decides who owns an allocation and in which phase, from the Python stack and from what autograd is doing.
// device.h and host.h call `current` for each allocation, so this is the place to start reading.
#pragma once
#include <ATen/SequenceNumber.h>
#if __has_include(<torch/csrc/autograd/node.h>)
#include <torch/csrc/autograd/node.h>
#else
#include <torch/csrc/autograd/function.h>
#endif

#include "thread.h"
#include "thread_callbacks.h"
#include "timing/steps.h"

namespace gpuviz::owners {

[[gnu::cold, gnu::noinline]] inline void create_forward_table(ForwardLines& lines) {
  lines.table = tracker->forward_tables.create(at::RecordFunction::currentThreadId());
}

// Each callback removes itself when it is no longer needed, since no other thread can.
inline std::unique_ptr<at::ObserverContext> operator_starts(const at::RecordFunction& function) {
  bool needed = false;
  guarded([&] {
    Thread& thread = Thread::current();
    Callers::Walk walk(thread.callers);
    if (!walk || !thread.autograd.operators_to_watch) return;
    --thread.autograd.operators_to_watch;
    needed = thread.autograd.operators_to_watch > 0;
    ForwardLines& lines = thread.autograd.forward_lines;
    // The operator that takes the next number will not be seen, so an earlier one's announcement must not stand.
    if (!needed && lines.table) lines.table->forget(at::sequence_number::peek());
    if (!needed || function.seqNr() < 0) return;
    if (!lines.table) create_forward_table(lines);
    // Several operators may announce the same number. The last of them is the one that takes it.
    lines.table->set(function.seqNr(), thread.callers.of_operator().site);
    lines.next_node = std::min<uint64_t>(lines.next_node, function.seqNr());
  });
  if (!needed) thread_callbacks::remove(operator_starts);
  return nullptr;
}

// A callback that is added during a backward pass is gone again when the pass ends, so the steps' one waits.
inline bool needs_step_callback(const Thread& thread) {
  return thread.steps.needs_callback && !thread.autograd.in_backward;
}

[[gnu::cold, gnu::noinline]] inline void add_callbacks(Thread& thread) {
  if (needs_step_callback(thread)) thread.steps.needs_callback = !steps::add_callback();
  if (thread.autograd.operators_to_watch) thread_callbacks::add(at::RecordScope::FUNCTION, operator_starts);
}

// Notes the autograd nodes made since the last allocation. Returns whether autograd is recording this operator.
inline bool note_nodes(ThreadAutograd& autograd, Site site) {
  ForwardLines& lines = autograd.forward_lines;
  uint64_t node = at::sequence_number::peek();
  bool made_nodes = node > lines.next_node;
  // With no operator ever watched, the lines of a gap would stay guesses.
  if (made_nodes && allowed.operator_callbacks) {
    if (!lines.table) create_forward_table(lines);
    bool is_new_gap = lines.fill_gap(node, site);
    if (is_new_gap) autograd.operators_to_watch = ThreadAutograd::kOperatorsWatchedPerNewGap;
  }
  lines.last_made_nodes = made_nodes || (lines.last_made_nodes && site.key() == lines.last_site.key());
  lines.next_node = node;
  lines.last_site = site;
  return lines.last_made_nodes;
}

// Finds whether this thread is in a backward pass, and the forward line of the node that it is running.
inline void follow_backward(ThreadAutograd& autograd) {
  auto node = torch::autograd::get_current_node();
  if (!node) {
    // The engine's final callbacks run after the last node, and are charged to it.
    if (autograd.in_backward) autograd.in_backward = is_in_graph_task();
    return;
  }
  autograd.in_backward = true;
  // AccumulateGrad has no number. It runs just after the node that feeds it, and keeps that node's line.
  if (node->sequence_nr() == UINT64_MAX) return;
  autograd.node = node->sequence_nr();
  autograd.node_thread = node->thread_id();
  autograd.backward_site =
      autograd.backward_lines.find(tracker->forward_tables, node->thread_id(), node->sequence_nr());
}

inline Phase phase_of(const Thread& thread, const Caller& caller, bool recorded_by_autograd) {
  if (thread.autograd.in_backward) return kBackward;
  if (thread.fetch.depth) return kNoPhase;  // A data set's transform may be a module.
  if (caller.in_module || recorded_by_autograd) return kForward;
  return thread.steps.optimizer_depth ? kOptimizer : kNoPhase;
}

inline uint32_t current(Thread& thread) {
  Callers::Walk walk(thread.callers);
  if (!walk) return 0;
  Caller& caller = thread.callers.of_allocation();
  ThreadAutograd& autograd = thread.autograd;
  bool recorded_by_autograd = note_nodes(autograd, caller.site);
  follow_backward(autograd);
  if (caller.in_python && (autograd.operators_to_watch || needs_step_callback(thread))) add_callbacks(thread);
  thread.steps.phase = phase_of(thread, caller, recorded_by_autograd);
  thread.steps.in_module = caller.in_module;
  if (thread.steps.phase == kForward) thread.fetch.iterator_made_at = 0;
  // A module that runs inside a backward pass is a checkpoint being recomputed, and has lines of its own.
  if (autograd.in_backward && !caller.module_is_innermost && autograd.backward_site.stack)
    return thread.callers.backward_owner(autograd.backward_site, caller.telling_frame);
  return thread.callers.owner(caller, thread.steps.phase);
}

}  // namespace gpuviz::owners
