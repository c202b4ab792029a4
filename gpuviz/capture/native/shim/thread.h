// One thread's state, in a part for each feature. With these caches, the usual event takes no lock but the ring's.
#pragma once
#include <memory>
#include <utility>

#include "facts/thread_call.h"
#include "shapes/thread_shapes.h"
#include "stacks/callers.h"
#include "tracker.h"

namespace torch::autograd {
TORCH_API int get_current_graph_task_id();  // Its header would add much to the build time.
}

namespace gpuviz {

inline bool is_in_graph_task() { return torch::autograd::get_current_graph_task_id() != -1; }

// What owners.h knows of autograd on one thread.
struct ThreadAutograd {
  static constexpr int kOperatorsWatchedPerNewGap = 2000;
  bool in_backward = false;
  int operators_to_watch = allowed.operator_callbacks ? kOperatorsWatchedPerNewGap : 0;
  uint64_t node = UINT64_MAX, node_thread = 0;  // The last autograd node that allocated, and the thread that made it.
  Site backward_site;  // The forward line of the last autograd node that allocated on this thread.
  ForwardLines forward_lines;
  BackwardLines backward_lines;
};

// The parts that the GPU's time is divided into. The first four are numbered as the phases are.
enum class Part : uint8_t {
  kBetween,
  kForward,
  kBackward,
  kOptimizer,
  kGraph,         // The replay of a CUDA graph that holds several parts, or unknown ones.
  kMaybeForward,  // Autograd records it, outside any module. It is logging unless a backward pass reaches it.
};

// Where one thread is in its training step (timing/steps.h).
struct ThreadSteps {
  Phase phase = kNoPhase;                           // That of its last allocation.
  bool in_module = false;                           // Whether that allocation was made inside a module's call.
  bool begins_call = false, has_allocated = false;  // The step timer clears these as it learns of them.
  bool has_stepped = false;
  int optimizer_depth = 0;
  bool needs_callback = allowed.operator_callbacks;
  bool optimizer_stepped = false;
  bool call_is_due = false;  // For facts/model_calls.h. It is here since each allocation reads this cache line anyway.
  int64_t optimizer_began = 0;
  Part due_part = Part::kBetween;  // With `due_device`, the part that this thread is about to begin.
  int due_device = -1;
};

// The wait for a DataLoader that one thread is in (facts/fetches.h). A data set may use a loader of its own.
struct ThreadFetch {
  int depth = 0;
  int64_t began = 0;
  int64_t iterator_made_at = 0;  // It is 0 unless an iterator is about to yield its first batch.
};

class alignas(64) Thread {
  const uint32_t generation_ =
      generation;  // With `origin`, this is all that a free reads, and they share a cache line.

 public:
  const bool is_main = pthread_equal(pthread_self(), tracker->main_thread);
  bool makes_own_calls = false;  // While gpuviz itself copies or waits through torch (transfers/calls.h).
  ThreadOrigin origin{tracker->origins};
  ThreadSteps steps;
  ThreadAutograd autograd;
  Callers callers{is_main};
  ThreadShapes shapes;
  ThreadCall call;
  ThreadFetch fetch;

  static Thread& current() {
    Thread* thread = current_;
    return thread && thread->generation_ == generation.load(std::memory_order_relaxed) ? *thread : renew();
  }

  // A pthread key is used, and not a thread_local destructor, because tensors are still freed while those run.
  template <void (*ends)(Thread&)>
  static void create_key() {
    pthread_key_create(&key_, [](void*) {
      std::unique_ptr<Thread> ended(std::exchange(current_, nullptr));
      if (ended && ended->generation_ == generation) guarded([&] { ends(*ended); });
    });
  }

 private:
  static inline thread_local Thread* current_ = nullptr;
  static inline pthread_key_t key_;

  [[gnu::cold, gnu::noinline]] static Thread& renew() {
    delete std::exchange(current_, new Thread);
    pthread_setspecific(key_, current_);
    return *current_;
  }
};

}  // namespace gpuviz
