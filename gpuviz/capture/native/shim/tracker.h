// The tables that all threads share, and the guard around every callback. thread.h has each thread's own state.
#pragma once
#include <pthread.h>

#include <atomic>

#include "facts/forms.h"
#include "shapes/shapes.h"
#include "stacks/forward_lines.h"
#include "stacks/modules.h"
#include "stacks/stacks.h"
#include "stacks/walkers.h"
#include "switches.h"
#include "transport/clock.h"
#include "transport/debug_log.h"
#include "transport/origins.h"
#include "transport/ring.h"

namespace gpuviz {

// Never freed: torch cannot detach a tracker, so callbacks arrive until the process ends. A fork gets a new one.
struct Tracker {
  explicit Tracker(uint64_t slots) : ring(slots) {}
  Ring ring;
  Journal journal;
  DebugLog debug_log;
  Origins origins{journal};
  Stacks stacks{journal};
  Modules modules{journal};
  Shapes shapes{journal};
  ForwardTables forward_tables;
  Walkers walkers;
  std::atomic<bool> adoption_queued{false}, failed{false};
  pthread_t main_thread = 0;
  Forms forms{journal};
  std::atomic<int64_t> passes{-1};  // Calls of backward() since the last step. It is -1 if they cannot be seen.
  std::atomic<PyThreadState*> main_state{nullptr};  // These two are for timing/line_samples.h.
  std::atomic<int> line_samples_left{0};
};
inline Tracker* tracker = nullptr;
inline std::atomic<bool> recording{false};
inline std::atomic<uint32_t> generation{0};  // It rises at each start and fork. Ids mean something only within one.

// Callbacks run inside destructors and under torch's locks, where an exception would end the job.
template <class Work>
void guarded(Work work) noexcept {
  if (!recording.load(std::memory_order_acquire)) return;
  try {
    work();
  } catch (...) {
    tracker->failed = true;
    recording = false;
  }
}

}  // namespace gpuviz
