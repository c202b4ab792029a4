// Decides who owns an allocation and in which phase, from the Python stack and from what autograd is doing.
#pragma once
#include <ATen/SequenceNumber.h>
#if __has_include(<torch/csrc/autograd/node.h>)
#include <torch/csrc/autograd/node.h>
#else
#include <torch/csrc/autograd/function.h>
#endif

#include "timing/steps.h"
#include "thread_callbacks.h"
#include "tracker.h"

namespace gpuviz::owners {

using Observer = std::unique_ptr<at::ObserverContext>;

inline ForwardTable& forward_table(Thread& thread) {
  auto& table = thread.forward.table;
  if (!table) table = tracker->forward_tables.create(at::RecordFunction::currentThreadId());
  return *table;
}

// Each callback removes itself when it is no longer needed, since no other thread can.
inline Observer operator_starts(const at::RecordFunction& function) {
  bool needed = false;
  guarded([&] {
    Thread& thread = Thread::current();
    Walker walker(thread.is_main);
    needed = walker && thread.operators_to_watch > 0 && --thread.operators_to_watch > 0;
    if (!needed || function.seqNr() < 0) return;
    // Several operators may announce the same number. The last of them is the one that takes it.
    forward_table(thread).set(function.seqNr(), thread.caller(thread.operator_callers).site);
    thread.forward.next_node = std::min<uint64_t>(thread.forward.next_node, function.seqNr());
  });
  if (!needed) thread_callbacks::remove(operator_starts);
  return nullptr;
}

__attribute__((noinline)) inline void add_callbacks(Thread& thread, bool in_backward) {
  // A callback that is added during a backward pass is gone again when the pass ends.
  if (!thread.watches_steps && !in_backward)
    thread.watches_steps = thread_callbacks::add(at::RecordScope::USER_SCOPE, steps::range_starts, steps::range_ends);
  if (thread.operators_to_watch > 0) thread_callbacks::add(at::RecordScope::FUNCTION, operator_starts);
}

// Notes the autograd nodes made since the last allocation. Returns whether autograd is recording this operator.
inline bool note_nodes(Thread& thread, Site site) {
  ForwardLines& lines = thread.forward;
  uint64_t node = at::sequence_number::peek();
  bool made_nodes = node > lines.next_node;
  if (made_nodes) {
    forward_table(thread);
    if (lines.fill_gap(node, site)) thread.operators_to_watch = Thread::kOperatorsWatchedPerNewGap;
  }
  lines.last_made_nodes = made_nodes || (lines.last_made_nodes && site.key() == lines.last_site.key());
  lines.next_node = node;
  lines.last_site = site;
  return lines.last_made_nodes;
}

// Returns whether this thread is in a backward pass, and finds the forward line of the node that it is running.
inline bool follow_backward(Thread& thread) {
  auto node = torch::autograd::get_current_node();
  // The engine's final callbacks run after the last node, and are charged to it.
  if (!node) return thread.in_backward = thread.in_backward && torch::autograd::get_current_graph_task_id() != -1;
  // AccumulateGrad has no number. It runs just after the node that feeds it, and keeps that node's line.
  if (node->sequence_nr() != UINT64_MAX)
    thread.backward_site = thread.backward_lines.find(tracker->forward_tables, node->thread_id(), node->sequence_nr());
  return thread.in_backward = true;
}

inline uint32_t current(Thread& thread) {
  Walker walker(thread.is_main);
  if (!walker) return 0;
  Caller& caller = thread.caller(thread.allocation_callers);
  bool recorded_by_autograd = note_nodes(thread, caller.site), in_backward = follow_backward(thread);
  if (caller.site.stack && (thread.operators_to_watch > 0 || !thread.watches_steps)) add_callbacks(thread, in_backward);
  if (in_backward) thread.phase = kBackward;
  else if (caller.in_module || recorded_by_autograd) thread.phase = kForward;
  else thread.phase = thread.optimizer_depth ? kOptimizer : kNoPhase;
  // A module that runs inside a backward pass is a checkpoint being recomputed, and has lines of its own.
  bool own_line = !in_backward || caller.module_is_innermost || !thread.backward_site.stack;
  return own_line ? thread.owner(caller, thread.phase) : thread.backward_owner(caller.telling_frame);
}

}  // namespace gpuviz::owners
