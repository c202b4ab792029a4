// Records a CUDA event wherever a step goes from one part to the next. Nothing here waits for the device.
//
// One thread's steps are timed, on one device's default stream. A step that does not fit that is left untimed.
#pragma once
#include <mutex>

#include "step_poller.h"

namespace gpuviz {

class StepTimer {
 public:
  void catch_up() { poller_.catch_up(); }
  void stop() { poller_.stop(); }

  void start() {
    std::lock_guard<std::mutex> guard(lock_);
    boundaries_.clear(), stalls_.clear();
    poller_.catch_up_with_calls = nullptr;
    part_ = kNoPhase, device_ = -1, stepping_thread_ = nullptr;
    is_timed_ = true, saw_private_pool_ = poller_.steps_are_short = false;
  }

  // These two run under the allocator's lock, for each of its events, so the usual case only compares.
  void allocated(const Thread& thread, int device, bool in_private_pool) {
    // A CUDA graph's replay allocates nothing, so its time would be charged to the wrong part.
    if (in_private_pool) saw_private_pool_ = true;
    if (thread.phase != kForward && thread.phase != kBackward) return freed(thread);
    if (thread.phase == part_ && device == device_) return;
    if (thread.phase == kBackward || is_stepping(thread)) begin(thread.phase, device);
  }

  // backward() frees the loss's own gradient as it returns, which shows that the pass is over.
  void freed(const Thread& thread) {
    if (part_ == kBackward && is_stepping(thread) && torch::autograd::get_current_graph_task_id() == -1)
      begin(thread.optimizer_depth ? kOptimizer : kNoPhase, device_);
  }

  void optimizer_starts(const Thread& thread) {
    if (is_stepping(thread) && device_ >= 0) begin(kOptimizer, device_);
  }

  void call_may_overlap(CatchUp catch_up) { poller_.catch_up_with_calls.store(catch_up, std::memory_order_relaxed); }
  void call_ended(const EndedCall& call) { poller_.exposed.add(call); }
  bool collectives_overlap() const { return poller_.catch_up_with_calls; }

  // The default stream reaches this event when it runs out of work, and the next when the wait is over.
  // A wait on the host holds that stream up only if the waiting thread is the one that feeds it.
  Stamp stall_begins(bool on_host) {
    if (int device; !collectives_overlap() || cudaGetDevice(&device) != cudaSuccess || device != device_) return nullptr;
    if (on_host && torch::autograd::get_current_graph_task_id() == -1 && !is_stepping(Thread::current())) return nullptr;
    std::lock_guard<std::mutex> guard(lock_);
    return stall_stamp();
  }

  void stall_ends(Stamp start) {
    std::lock_guard<std::mutex> guard(lock_);
    if (Stamp end = stall_stamp()) stalls_.push_back({std::move(start), std::move(end)});
  }

  void step_ends(const Thread& thread, bool saw_every_wait) {
    int64_t now = services.now();
    std::lock_guard<std::mutex> guard(lock_);
    is_timed_ = is_timed_ && is_stepping(thread) && !boundaries_.empty();
    stepping_thread_ = &thread;
    bool times_next = !poller_.steps_are_short || now - last_timed_at_ >= kShortStepsEveryNs;
    // torch's current stream is asked for only here, where the job has surely left any side stream of a framework's.
    Stamp end = device_ >= 0 && (is_timed_ || times_next) && !current_stream(device_) ? stamp() : nullptr;
    if (is_timed_ && end) {
      boundaries_.push_back({end, kNoPhase});
      poller_.watch({device_, last_timed_at_ = now, std::move(boundaries_), std::move(stalls_), saw_every_wait && !missed_stall_});
    }
    boundaries_.clear(), stalls_.clear(), missed_stall_ = false;
    if (end && times_next) boundaries_.push_back({std::move(end), kNoPhase});
    is_timed_ = device_ < 0 || !boundaries_.empty();
    part_ = kNoPhase;
  }

 private:
  static constexpr int64_t kShortStepsEveryNs = 100'000'000;
  static constexpr size_t kMostBoundaries = 4096, kMostStalls = 4096;

  StepPoller poller_;
  std::atomic<Phase> part_{kNoPhase};
  std::atomic<int> device_{-1};
  std::atomic<const Thread*> stepping_thread_{nullptr};  // It is only compared, since the thread may have ended.
  std::atomic<bool> saw_private_pool_{false};

  std::mutex lock_;
  std::vector<Boundary> boundaries_;
  std::vector<Stall> stalls_;
  bool is_timed_ = true, missed_stall_ = false;
  int64_t last_timed_at_ = 0;

  // The thread that ended the last step, or before any the main one. A loader's thread may run modules too.
  bool is_stepping(const Thread& thread) const {
    const Thread* stepping = stepping_thread_;
    return stepping ? stepping == &thread : thread.is_main;
  }

  __attribute__((noinline)) void begin(Phase part, int device) {
    std::lock_guard<std::mutex> guard(lock_);
    if ((device_ >= 0 && device != device_) || boundaries_.size() >= kMostBoundaries) is_timed_ = false;
    part_ = part, device_ = device;
    if (!is_timed_) return;
    if (Stamp event = stamp()) boundaries_.push_back({std::move(event), part});
    else is_timed_ = false;
  }

  Stamp stall_stamp() {
    Stamp event = is_timed_ && !missed_stall_ && stalls_.size() < kMostStalls ? stamp() : nullptr;
    missed_stall_ = !event;
    return event;
  }

  // Null if the step cannot be timed.
  Stamp stamp() try {
    if (saw_private_pool_) return nullptr;
    OnDevice guard(device_);
    // The question fails, harmlessly, in just the case where an event would break another stream's graph capture.
    auto status = cudaStreamCaptureStatusNone;
    Stamp event = cudaStreamIsCapturing(nullptr, &status) == cudaSuccess ? poller_.clock(device_).record(nullptr) : nullptr;
    if (!event) cudaGetLastError();  // Otherwise the job's next kernel launch would report our error.
    return event;
  } catch (const c10::Error&) {
    return nullptr;
  }
};
inline StepTimer* step_timer = nullptr;

}  // namespace gpuviz
