// The state that every source shares, and the steps from "this thread, now" to a record in the ring.
#pragma once
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <map>
#include <memory>

#include "clock.h"
#include "forward_lines.h"
#include "modules.h"
#include "ring.h"
#include "stacks.h"

namespace gpuviz {

inline std::atomic<bool> recording{false};

// Never freed: torch cannot detach a tracker, so callbacks arrive until the process ends. A fork gets a new one.
struct Tracker {
  explicit Tracker(uint64_t slots) : ring(slots) {}
  Ring ring;
  Journal journal;
  Stacks stacks{journal};
  Modules modules{journal};
  ForwardTables forward_tables;
  std::atomic<int> walkers{0};
  std::atomic<bool> adoption_queued{false}, failed{false};
  unsigned long main_thread = 0;

  std::mutex origins_lock;
  std::map<std::array<uint64_t, 4>, uint32_t> origins;

  uint32_t origin(uint64_t thread, uint64_t stream, uint64_t pool_high, uint64_t pool_low) {
    std::lock_guard<std::mutex> guard(origins_lock);
    auto [entry, added] = origins.try_emplace({thread, stream, pool_high, pool_low}, origins.size() + 1);
    if (added) journal.add("origins", entry->second, thread, stream, pool_high, pool_low);
    return entry->second;
  }
};
inline Tracker* tracker = nullptr;
inline std::atomic<uint32_t> generation{0};  // numbers mean something only within one

// Held while a thread reads Python's frames. Stopping waits for all of these, so Python cannot finalise under one.
class Walker {
 public:
  Walker() : walkers_(tracker->walkers) { ++walkers_; }
  ~Walker() { --walkers_; }
  explicit operator bool() const { return recording.load(); }

 private:
  std::atomic<int>& walkers_;
};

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

template <int kBits>
class Cache {
 public:
  template <class Compute>
  uint32_t get(uint64_t key, uint32_t epoch, Compute compute) {
    Slot& slot = slots_[key * 0x9E3779B97F4A7C15ull >> (64 - kBits)];
    if (slot.key != key || slot.epoch != epoch) slot = {key, epoch, compute()};
    return slot.value;
  }

 private:
  struct Slot { uint64_t key = 0; uint32_t epoch = 0, value = 0; };
  Slot slots_[1 << kBits];
};

// One thread's caches, which keep the usual allocation clear of every shared lock but the ring's.
class Thread {
 public:
  static Thread& current() {
    if (!current_ || current_->generation_ != generation.load(std::memory_order_relaxed)) renew();
    return *current_;
  }

  ForwardLines forward;
  Site backward_site;  // of the autograd node that ran last on this thread
  PyObject* module_around_backward = nullptr;
  bool in_backward = false;
  int optimizer_depth = 0;
  int64_t step_began = 0;

  uint32_t origin(uint64_t stream, uint64_t pool_high, uint64_t pool_low) {
    if (!origin_ || stream != stream_ || pool_high != pool_high_ || pool_low != pool_low_) {
      origin_ = tracker->origin(id_, stream, pool_high, pool_low);
      stream_ = stream, pool_high_ = pool_high, pool_low_ = pool_low;
    }
    return origin_;
  }

  // Inside a Walker.
  Site site(PyObject*& module) {
    uint64_t hash = gpuviz_hash_frames(Modules::call_impl, &module);
    Site site;
    if (hash) site.stack = stacks_.get(hash, tracker->stacks.epoch, [] { return tracker->stacks.intern_current(); });
    if (module) site.module = module_id(module);
    return site;
  }

  uint32_t owner(Site site, Phase phase) {
    uint64_t key = Stacks::owner_key(site.stack, site.module, phase);
    return key ? owners_.get(key, 1, [&] { return tracker->stacks.owner(site.stack, site.module, phase); }) : 0;
  }

 private:
  static inline thread_local Thread* current_ = nullptr;
  const uint32_t generation_ = generation;
  const uint64_t id_ = syscall(SYS_gettid);
  uint64_t stream_ = 0, pool_high_ = 0, pool_low_ = 0;
  uint32_t origin_ = 0;
  Cache<12> stacks_, owners_;
  Cache<10> modules_;

  // A pthread key, not a thread_local destructor: tensors are still freed while those run.
  static void renew() {
    static pthread_key_t key = [] {
      pthread_key_t made;
      pthread_key_create(&made, [](void*) { delete std::exchange(current_, nullptr); });
      return made;
    }();
    delete std::exchange(current_, new Thread);
    pthread_setspecific(key, current_);
  }

  uint32_t module_id(PyObject* module) {
    return modules_.get(uintptr_t(module), tracker->modules.epoch, [&] {
      bool unnamed;
      uint32_t id = tracker->modules.identify(module, unnamed);
      if (unnamed) queue_adoption();
      return id;
    });
  }

  // The interpreter runs a pending call as this operator returns, while the module is still on the stack.
  // It does so for the main thread only; the controller searches for other threads' modules.
  static void queue_adoption() {
    if (PyThread_get_thread_ident() != tracker->main_thread || tracker->adoption_queued.exchange(true)) return;
    auto adopt = [](void*) {
      tracker->adoption_queued = false;
      guarded([] { tracker->modules.adopt_callers(); });
      return 0;
    };
    if (Py_AddPendingCall(adopt, nullptr) < 0) tracker->adoption_queued = false;
  }
};

}  // namespace gpuviz
