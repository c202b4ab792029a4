// Records a CUDA event wherever a step goes from one part to the next. Nothing here waits for the device.
//
// One thread's steps are timed, on one device's default stream. A step that does not fit that is left untimed, and the
// debug log says why.
#pragma once
#include <mutex>

#include "../thread.h"
#include "step_poller.h"

namespace gpuviz {

class StepTimer {
 public:
  void catch_up() { poller_.catch_up(); }

  void start() {
    std::lock_guard<std::mutex> guard(lock_);
    forget_step();
    device_ = -1;
    stepping_thread_ = nullptr;
    saw_private_pool_ = false;
    why_untimed_ = nullptr;
    poller_.catch_up_with_calls = nullptr;
    poller_.steps_are_short = false;
    is_on_ = true;
  }

  void stop() {
    is_on_ = false;
    due_thread_ = nullptr;
    poller_.stop();
  }

  // This runs under the allocator's lock, where a CUDA call that blocks would hold up every thread. So it only notes
  // that a part is due, and `allocator_returned` begins it, still before the operator launches its kernel.
  void allocated(Thread& thread, int device, bool in_private_pool) {
    if (in_private_pool) saw_private_pool_.store(true, std::memory_order_relaxed);
    Phase phase = thread.steps.phase;
    if (phase != kForward && phase != kBackward) return;
    if (phase == part_ && device == device_) [[likely]]
      return;
    if (!is_on_ || (phase == kForward && !is_stepping(thread))) return;
    thread.steps.due_part = phase;
    thread.steps.due_device = device;
    due_thread_ = &thread;
  }

  void allocator_returned() {
    if (due_thread_.load(std::memory_order_relaxed)) begin_due_part();
  }

  void backward_returned() {
    if (!is_on_ || part_ != kBackward || is_in_graph_task()) return;  // A checkpoint runs one pass inside another.
    begin(Thread::current().steps.optimizer_depth ? kOptimizer : kNoPhase, device_);
  }

  void optimizer_starts(const Thread& thread) {
    if (is_on_ && is_stepping(thread) && device_ >= 0) begin(kOptimizer, device_);
  }

  void call_may_overlap(CatchUp catch_up) { poller_.catch_up_with_calls.store(catch_up, std::memory_order_relaxed); }
  void call_ended(const EndedCall& call) { poller_.exposed.add(call); }
  bool needs_waits() const { return is_on_ && poller_.catch_up_with_calls; }

  // The default stream reaches this event when it runs out of work, and the next when the wait is over.
  // A wait on the host holds that stream up only if the waiting thread is the one that feeds it.
  Stamp stall_begins(bool on_host) {
    int device;
    if (!needs_waits() || cudaGetDevice(&device) != cudaSuccess || device != device_) return nullptr;
    if (on_host && !is_in_graph_task() && !is_stepping(Thread::current())) return nullptr;
    std::lock_guard<std::mutex> guard(lock_);
    return stall_stamp();
  }

  void stall_ends(Stamp start) {
    std::lock_guard<std::mutex> guard(lock_);
    if (Stamp end = stall_stamp()) stalls_.push_back({std::move(start), std::move(end)});
  }

  void step_ends(const Thread& thread, bool saw_every_wait) {
    if (!is_on_) return;
    int64_t now = services.now();
    std::lock_guard<std::mutex> guard(lock_);
    if (!is_stepping(thread)) give_up("another thread ended the step before it");
    if (boundaries_.empty()) give_up("no forward or backward pass allocated on a GPU");
    stepping_thread_ = &thread;
    bool times_next = !poller_.steps_are_short || now - last_timed_at_ >= kShortStepsEveryNs;
    Attempt end;  // One event ends this step and starts the next.
    if (device_ >= 0 && (!why_untimed_ || times_next)) end = last_stamp();
    give_up(end.failure);
    if (why_untimed_) {
      log_untimed_step(why_untimed_);
    } else {
      boundaries_.push_back({end.event, kNoPhase});
      last_timed_at_ = now;
      poller_.watch({device_, now, std::move(boundaries_), std::move(stalls_), saw_every_wait && !missed_stall_});
    }
    forget_step();
    why_untimed_ = times_next ? end.failure : "steps take under 1 ms, so only ten in a second are timed";
    if (end.event && times_next) boundaries_.push_back({std::move(end.event), kNoPhase});
  }

 private:
  static constexpr int64_t kShortStepsEveryNs = 100'000'000;
  static constexpr size_t kMostBoundaries = 4096, kMostStalls = 4096;

  struct Attempt {
    Stamp event;
    const char* failure = nullptr;  // Why there is no event.
  };

  // Each allocation reads these, so they share a cache line. The threads are only compared, since they may have ended.
  alignas(64) std::atomic<Phase> part_{kNoPhase};
  std::atomic<int> device_{-1};
  std::atomic<const Thread*> stepping_thread_{nullptr}, due_thread_{nullptr};
  std::atomic<bool> is_on_{false}, saw_private_pool_{false};

  std::mutex lock_;
  std::vector<Boundary> boundaries_;
  std::vector<Stall> stalls_;
  const char* why_untimed_ = nullptr;  // It is null while this step is being timed.
  bool missed_stall_ = false;
  int64_t last_timed_at_ = 0;
  StepPoller poller_;

  // The thread that ended the last step, or before any the main one. A loader's thread may run modules too.
  bool is_stepping(const Thread& thread) const {
    const Thread* stepping = stepping_thread_;
    return stepping ? stepping == &thread : thread.is_main;
  }

  // The first reason is the one that is logged.
  void give_up(const char* reason) {
    if (!why_untimed_) why_untimed_ = reason;
  }

  void forget_step() {
    boundaries_.clear();
    stalls_.clear();
    missed_stall_ = false;
    part_ = kNoPhase;
    due_thread_ = nullptr;
  }

  [[gnu::cold, gnu::noinline]] void begin_due_part() {
    guarded([this] {
      const Thread& thread = Thread::current();
      if (due_thread_ == &thread) begin(thread.steps.due_part, thread.steps.due_device);
    });
  }

  void begin(Phase part, int device) {
    std::lock_guard<std::mutex> guard(lock_);
    if (device_ >= 0 && device != device_) give_up("it ran on more than one GPU");
    if (boundaries_.size() >= kMostBoundaries) give_up("it had too many passes");
    part_ = part;
    device_ = device;
    due_thread_ = nullptr;
    if (why_untimed_) return;
    Attempt start = stamp();
    give_up(start.failure);
    if (start.event) boundaries_.push_back({std::move(start.event), part});
  }

  Stamp stall_stamp() {
    Stamp event = !why_untimed_ && !missed_stall_ && stalls_.size() < kMostStalls ? stamp().event : nullptr;
    missed_stall_ = !event;
    return event;
  }

  // torch's current stream is asked for only here, where the job has surely left any side stream of a framework's.
  Attempt last_stamp() {
    if (current_stream(device_)) return {nullptr, "the job runs on a side stream"};
    return stamp();
  }

  Attempt stamp() {
    // A CUDA graph's replay allocates nothing, so its time would be charged to the wrong part.
    if (saw_private_pool_) return {nullptr, "the job has used a CUDA graph or a MemPool"};
    // CUDA keeps one error for each thread, so a failure of ours would replace the job's.
    if (cudaPeekAtLastError() != cudaSuccess) return {nullptr, "the job had a CUDA error pending"};
    if (Stamp event = record()) return {std::move(event), nullptr};
    cudaGetLastError();  // This error can only be ours. If it stayed, the job's next kernel launch would report it.
    return {nullptr, "CUDA would not record an event, as happens during a graph capture"};
  }

  Stamp record() try {
    OnDevice guard(device_);
    // The question fails, harmlessly, in just the case where an event would break another stream's graph capture.
    auto status = cudaStreamCaptureStatusNone;
    if (cudaStreamIsCapturing(nullptr, &status) != cudaSuccess) return nullptr;
    return poller_.clock(device_).record(nullptr);
  } catch (const c10::Error&) {
    return nullptr;
  }
};
inline StepTimer* step_timer = nullptr;

}  // namespace gpuviz
