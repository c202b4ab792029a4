// The state that every source shares, and the steps from "this thread, now" to a record in the ring.
#pragma once
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <map>
#include <memory>
#include <optional>

#include "transport/clock.h"
#include "stacks/forward_lines.h"
#include "memo.h"
#include "stacks/modules.h"
#include "shapes/operator_stack.h"
#include "shapes/recent_blocks.h"
#include "transport/ring.h"
#include "stacks/stacks.h"

namespace torch::autograd {
TORCH_API int get_current_graph_task_id();  // Its header would add much to the build time.
}

namespace gpuviz {

inline std::atomic<bool> recording{false};

// Never freed: torch cannot detach a tracker, so callbacks arrive until the process ends. A fork gets a new one.
struct Tracker {
  explicit Tracker(uint64_t slots) : ring(slots) {}
  Ring ring;
  Journal journal;
  Stacks stacks{journal};
  Modules modules{journal};
  Shapes shapes{journal};
  ForwardTables forward_tables;
  std::atomic<int> walkers{0};
  std::atomic<bool> adoption_queued{false}, failed{false};
  pthread_t main_thread = 0;

  std::mutex origins_lock;
  std::pmr::unsynchronized_pool_resource origins_pool;
  std::pmr::map<std::array<uint64_t, 5>, uint32_t> origins{&origins_pool};

  uint32_t origin(uint64_t thread, uint64_t stream, uint64_t pool_high, uint64_t pool_low, uint32_t turn = 0) {
    std::lock_guard<std::mutex> guard(origins_lock);
    auto [entry, added] = origins.try_emplace({thread, stream, pool_high, pool_low, turn}, origins.size() + 1);
    if (added) journal.add("origins", entry->second, thread, stream, pool_high, pool_low, turn);
    return entry->second;
  }

  // An origin is kept for good, here and in Python, because a block can outlive its thread. So that a job which starts
  // threads without end does not fill memory with them, later threads share the origins of thread 0, which is unknown.
  uint64_t id_for_new_thread() {
    constexpr size_t kMostOriginsWithThreadIds = 1 << 14;
    std::lock_guard<std::mutex> guard(origins_lock);
    return origins.size() < kMostOriginsWithThreadIds ? syscall(SYS_gettid) : 0;
  }
};
inline Tracker* tracker = nullptr;
inline std::atomic<uint32_t> generation{0};  // numbers mean something only within one

// Held while a thread reads Python's frames. Stopping waits for all of these, so Python cannot finalise under one.
class Walker {
 public:
  // The main thread is the one that finalises Python, so it need not be counted.
  explicit Walker(bool on_main_thread) : walkers_(on_main_thread ? nullptr : &tracker->walkers) {
    if (walkers_) ++*walkers_;
  }
  ~Walker() {
    if (walkers_) --*walkers_;
  }
  explicit operator bool() const { return recording.load(); }

 private:
  std::atomic<int>* walkers_;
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

// What is known about one Python stack in one module.
struct Caller {
  Site site;
  uint32_t epoch = 0;  // The entry is stale unless this is the sum of the stacks' and the modules' epochs.
  uint32_t owner = 0;  // For `phase`, which is the one that it last allocated in.
  uint32_t telling_frame = 0;
  uint8_t phase = kNoPhase;
  bool in_module = false, module_is_innermost = false;
};

// What one thread knows about a kind of allocation (shapes.h).
struct KnownKind {
  uint32_t origin = 0;  // With the kind's turn.
  uint32_t digest = 0;  // Of the last observation that was reported.
  SizesHash sizes = kNoSizesYet, reshape = kNoSizesYet;  // With `dtype`, the last block's fingerprint.
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  uint8_t sightings = 0, requests = 0;
  bool admitted : 1 = false, went_unwatched : 1 = false;
};

struct Turns {
  uint32_t owner = 0, turn = 0;
  uint32_t next(uint32_t now) { return turn = std::exchange(owner, now) == now ? std::min(turn + 1, Kind::kLastTurn) : 1; }
};

// One thread's state and caches. With them, the usual allocation takes no shared lock but the ring's.
class alignas(64) Thread {
 public:
  static constexpr int kOperatorsWatchedPerNewGap = 2000;

  // A pthread key is used, and not a thread_local destructor, because tensors are still freed while those run.
  template <void (*ends)(Thread&)>
  static void create_key() {
    pthread_key_create(&key_, [](void*) {
      std::unique_ptr<Thread> ended(std::exchange(current_, nullptr));
      if (ended && ended->generation_ == generation) guarded([&] { ends(*ended); });
    });
  }

  static Thread& current() {
    Thread* thread = current_;
    return thread && thread->generation_ == generation.load(std::memory_order_relaxed) ? *thread : renew();
  }

  uint32_t origin(uint64_t stream, uint64_t pool_high, uint64_t pool_low) {
    if (!origin_ || stream != stream_ || pool_high != pool_high_ || pool_low != pool_low_) {
      origin_ = tracker->origin(syscall_thread_id_, stream, pool_high, pool_low);
      stream_ = stream, pool_high_ = pool_high, pool_low_ = pool_low;
    }
    return origin_;
  }

  // The same as the last origin, but for an allocation with this turn.
  uint32_t origin_with_turn(uint32_t turn) {
    return tracker->origin(syscall_thread_id_, stream_, pool_high_, pool_low_, turn);
  }

  // These two read this thread's Python frames, so they need a Walker.
  uint64_t hash_stack() {
    PyObject* module;
    return gpuviz_hash_frames(last_stack_.get(), Modules::call_impl, &module);
  }

  Caller& caller(Memo<Caller>& memo) {
    PyObject* module;
    uint64_t hash = gpuviz_hash_frames(last_stack_.get(), Modules::call_impl, &module);
    caller_stack_hash = hash;
    if (!hash) return no_frames_;
    Caller& caller = memo[mix(hash, uintptr_t(module))];
    if (uint32_t epoch = tracker->stacks.epoch + tracker->modules.epoch; caller.epoch != epoch)
      describe(caller, hash, module), caller.epoch = epoch;
    return caller;
  }

  uint32_t owner(Caller& caller, Phase phase) {
    if (!caller.owner || caller.phase != phase) caller.owner = owner(owners_, caller.site, phase), caller.phase = phase;
    return caller.owner;
  }

  // The forward line, followed by the telling frame (stacks.h) if there is one.
  uint32_t backward_owner(uint32_t telling_frame) {
    Site site = backward_site;
    if (telling_frame) {
      uint32_t& extended = extended_stacks_[mix(site.stack, telling_frame)];
      site.stack = extended ? extended : extended = tracker->stacks.extend(site.stack, telling_frame);
    }
    return owner(backward_owners_, site, kBackward);
  }

 private:
  // What a free needs comes first, so that it touches one cache line.
  const uint32_t generation_ = generation;
  uint32_t origin_ = 0;
  uint64_t stream_ = 0, pool_high_ = 0, pool_low_ = 0;

 public:
  const bool is_main = pthread_equal(pthread_self(), tracker->main_thread);
  bool in_backward = false, watches_steps = false, optimizer_stepped = false;
  Phase phase = kNoPhase;  // That of its last allocation.
  int optimizer_depth = 0, operators_to_watch = kOperatorsWatchedPerNewGap;
  Site backward_site;  // The forward line of the last autograd node that allocated on this thread.
  int64_t step_began = 0;

 private:
  const std::unique_ptr<GpuvizLastStack, decltype(&free)> last_stack_{gpuviz_new_last_stack(), free};

 public:
  Memo<Caller> allocation_callers;
  Turns turns[2];  // For the host and for GPUs, so that recording CPU tensors does not change a GPU's turns.
  Memo<KnownKind> kinds;
  uint64_t caller_stack_hash = 0;  // From the last call of `caller`.
  RecentBlocks recent_blocks;
  Memo<uint32_t> later_turn_requests;
  OperatorStack operators;
  Kind watched_since{};  // The allocation during which this thread last began to watch operators.
  ForwardLines forward;
  BackwardLines backward_lines;
  Memo<Caller> operator_callers;

 private:
  struct KnownStack { uint32_t epoch = 0, id = 0, telling_frame = 0; bool module_is_innermost = false; };

  static inline thread_local Thread* current_ = nullptr;
  static inline pthread_key_t key_;
  const uint64_t syscall_thread_id_ = tracker->id_for_new_thread();
  Caller no_frames_;
  Memo<uint32_t> backward_owners_, owners_, extended_stacks_;
  Memo<KnownStack> stacks_;

  __attribute__((noinline)) static Thread& renew() {
    auto made = std::make_unique<Thread>();
    if (!made->last_stack_) throw std::bad_alloc();
    delete std::exchange(current_, made.release());
    pthread_setspecific(key_, current_);
    return *current_;
  }

  static uint32_t owner(Memo<uint32_t>& memo, Site site, Phase phase) {
    uint64_t key = Stacks::owner_key(site.stack, site.module, phase);
    if (!key) return 0;
    uint32_t& id = memo[key];
    return id ? id : id = tracker->stacks.owner(site.stack, site.module, phase);
  }

  __attribute__((noinline)) void describe(Caller& caller, uint64_t hash, PyObject* module) {
    KnownStack& stack = stacks_[hash];
    if (uint32_t epoch = tracker->stacks.epoch; stack.epoch != epoch)
      stack = {epoch, tracker->stacks.intern_current(), tracker->stacks.telling_frame(), module && is_module_innermost()};
    bool unnamed = false;
    Site site{stack.id, module ? tracker->modules.identify(module, unnamed) : 0};
    if (unnamed) queue_adoption();
    uint32_t owner = site.key() == caller.site.key() ? caller.owner : 0;
    caller = {site, 0, owner, stack.telling_frame, caller.phase, module != nullptr, stack.module_is_innermost};
  }

  // Whether a module was called after the innermost backward pass began. A module's own code can start one too.
  static bool is_module_innermost() {
    std::optional<bool> found;
    python::for_each_frame([&](const python::Frame& frame) {
      if (found) return;
      if (frame.code == Modules::call_impl) found = true;
      else if (escaped(frame.code->co_name) == "_engine_run_backward") found = false;
    });
    return found.value_or(false);
  }

  // The interpreter runs a pending call as this operator returns, while the module is still on the stack.
  // It does so for the main thread only; the controller searches for other threads' modules.
  void queue_adoption() const {
    if (!is_main || tracker->adoption_queued.exchange(true)) return;
    auto adopt = [](void*) {
      tracker->adoption_queued = false;
      guarded([] { tracker->modules.adopt_callers(); });
      return 0;
    };
    if (Py_AddPendingCall(adopt, nullptr) < 0) tracker->adoption_queued = false;
  }
};

}  // namespace gpuviz
