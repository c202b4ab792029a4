// Notices where each step ends, and tells the timer, which does nothing in a build that cannot time a device.
#pragma once
#include <cstring>

#include "../facts/fetches.h"
#include "../services.h"
#include "../thread.h"
#include "../thread_callbacks.h"
#include "../transfers/sums.h"
#include "line_samples.h"
#ifdef GPUVIZ_STEP_TIMES
#include "waits.h"
#endif

namespace gpuviz {

#ifdef GPUVIZ_STEP_TIMES
constexpr bool kBuiltToTimeSteps = true;
#else
constexpr bool kBuiltToTimeSteps = false;

struct StepTimer {
  void start(bool) {}
  void catch_up() {}
  void stop() {}
  void allocated(Thread&, int, bool) {}
  void allocator_returned() {}
  void backward_returned() {}
  void optimizer_starts(const Thread&) {}
  void fetch_starts(const Thread&) {}
  void fetch_ended(const Thread&, int64_t) {}
  void call_may_overlap(CatchUp) {}
  void call_ended(const EndedCall&) {}
  void step_ends(const Thread&, bool) {}
};
inline StepTimer* step_timer = nullptr;

namespace waits {
inline void find() {}
inline bool watch() { return false; }
inline void restore() {}
}  // namespace waits
#endif

namespace steps {

inline void end(Thread& thread, int64_t optimizer_ns) {
  Event event = new_event(kStep, kNoDevice, ticks());
  event.requested = optimizer_ns;
  event.size = tracker->passes < 0 ? -1 : tracker->passes.exchange(0);
  event.address = transfers::sums->step_ends(thread) + 1;  // So 0 means unknown.
  tracker->ring.push(event);
  thread.steps.has_stepped = true;
  thread.fetch.iterator_made_at = 0;
  if (thread.is_main) line_samples::allow_more();
  step_timer->step_ends(thread, /*saw_every_wait=*/waits::watch());
}

// Steps are seen through the range that each optimizer already opens. A hook would be traced by torch.compile.
inline bool is_step(const at::RecordFunction& range) { return !strncmp(range.name(), "Optimizer.step#", 15); }

inline void fetch_starts(Thread& thread) {
  fetches::starts(thread);
  step_timer->fetch_starts(thread);
}

inline void fetch_ends(Thread& thread) {
  if (int64_t length = fetches::ends(thread)) step_timer->fetch_ended(thread, length);
}

inline std::unique_ptr<at::ObserverContext> range_starts(const at::RecordFunction& range) {
  if (!recording || !allowed.operator_callbacks) {
    thread_callbacks::remove(range_starts);
    return nullptr;
  }
  guarded([&] {
    if (fetches::is_fetch(range.name())) return fetch_starts(Thread::current());
    if (!is_step(range)) return;
    Thread& thread = Thread::current();
    ++thread.steps.optimizer_depth;
    if (thread.steps.optimizer_depth > 1) return;
    thread.steps.optimizer_began = boot_ns();
    step_timer->optimizer_starts(thread);
  });
  return nullptr;
}

inline void range_ends(const at::RecordFunction& range, at::ObserverContext*) {
  guarded([&] {
    Thread& thread = Thread::current();
    if (fetches::is_fetch(range.name())) return fetch_ends(thread);
    if (!is_step(range) || !thread.steps.optimizer_depth) return;
    --thread.steps.optimizer_depth;
    if (thread.steps.optimizer_depth) return;
    thread.steps.optimizer_stepped = true;
    end(thread, boot_ns() - thread.steps.optimizer_began);
  });
}

// Returns false if it must be tried again later.
inline bool add_callback() { return thread_callbacks::add(at::RecordScope::USER_SCOPE, range_starts, range_ends); }

// For gpuviz.step(). It is ignored if an optimizer has ended the step already.
inline void end_by_hand(Thread& thread) {
  if (!thread.steps.optimizer_stepped) end(thread, 0);
  thread.steps.optimizer_stepped = false;
}

}  // namespace steps
}  // namespace gpuviz
