// Notices where each step ends, and tells the timer, which does nothing in a build that cannot time a device.
#pragma once
#include <cstring>

#include "../services.h"
#include "../thread_callbacks.h"
#include "../tracker.h"
#ifdef GPUVIZ_STEP_TIMES
#include "waits.h"
#endif

namespace gpuviz {

#ifndef GPUVIZ_STEP_TIMES
struct StepTimer {
  void start() {}
  void catch_up() {}
  void stop() {}
  void allocated(const Thread&, int, bool) {}
  void freed(const Thread&) {}
  void optimizer_starts(const Thread&) {}
  void call_may_overlap(CatchUp) {}
  void call_ended(const EndedCall&) {}
  void step_ends(const Thread&, bool) {}
};
inline StepTimer* step_timer = nullptr;

namespace waits {
inline void find() {}
inline bool watch() { return false; }
}  // namespace waits
#endif

namespace steps {

inline void end(Thread& thread, int64_t optimizer_ns) {
  tracker->ring.push({ticks(), 0, optimizer_ns, 0, 0, 0, 0, kNoDevice, kStep});
  step_timer->step_ends(thread, /*saw_every_wait=*/waits::watch());
}

// Steps are seen through the range that each optimizer already opens. A hook would be traced by torch.compile.
inline bool is_step(const at::RecordFunction& range) { return !strncmp(range.name(), "Optimizer.step#", 15); }

inline std::unique_ptr<at::ObserverContext> range_starts(const at::RecordFunction& range) {
  if (!recording) thread_callbacks::remove(range_starts);
  guarded([&] {
    if (!is_step(range)) return;
    if (Thread& thread = Thread::current(); !thread.optimizer_depth++) {
      thread.step_began = boot_ns();
      step_timer->optimizer_starts(thread);
    }
  });
  return nullptr;
}

inline void range_ends(const at::RecordFunction& range, at::ObserverContext*) {
  guarded([&] {
    Thread& thread = Thread::current();
    if (!is_step(range) || !thread.optimizer_depth || --thread.optimizer_depth) return;
    thread.optimizer_stepped = true;
    end(thread, boot_ns() - thread.step_began);
  });
}

}  // namespace steps
}  // namespace gpuviz
