// Records a CUDA event wherever a step goes from one part to the next. Nothing here waits for the device.
//
// One thread's steps are timed, on one device's default stream. A step that does not fit that is left untimed, and the
// debug log says why.
#pragma once
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include <mutex>

#include "../thread.h"
#include "step_poller.h"

namespace gpuviz {

// What ran while a CUDA graph was captured.
struct Captured {
  int phases = 0, passes = 0;  // A bit for each phase that allocated, and the number of backward passes.
  bool calls_a_model = false;
  Event call{};  // That of the last such call.

  bool has(Phase phase) const { return phases >> phase & 1; }
  Part part() const {
    if (has(kForward) + has(kBackward) + has(kOptimizer) > 1) return Part::kGraph;
    return Part(has(kForward) ? kForward : has(kBackward) ? kBackward : has(kOptimizer) ? kOptimizer : kNoPhase);
  }
};

class StepTimer {
 public:
  void catch_up() { poller_.catch_up(); }

  void start(bool sees_replays) {
    std::lock_guard<std::mutex> guard(lock_);
    forget_step();
    device_ = -1;
    stepping_thread_ = nullptr;
    saw_private_pool_ = false;
    sees_replays_ = sees_replays;
    captures_ = calls_before_training_ = 0;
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
    ThreadSteps& steps = thread.steps;
    if (in_private_pool) [[unlikely]] {
      saw_private_pool_.store(true, std::memory_order_relaxed);
      if (is_capturing()) return note_captured(steps);
    }
    steps.has_allocated = true;
    if (steps.begins_call) [[unlikely]] {
      count_call(thread);
      if (steps.begins_call) return make_due(thread, Part::kForward, device);
    }
    if (steps.phase == kBackward && has_doubts_.load(std::memory_order_relaxed)) note_reached(thread.autograd);
    Part part = Part(steps.phase), now = part_;
    if (part == now && device == device_) [[likely]]
      return;
    if (steps.phase == kOptimizer || (steps.phase == kNoPhase && !(is_serving() && now == Part::kForward))) return;
    if (!is_on_ || (steps.phase != kBackward && !is_stepping(thread))) return;
    if (steps.phase == kForward && !steps.in_module) {
      part = Part::kMaybeForward;
      next_node_.store(at::sequence_number::peek(), std::memory_order_relaxed);
      if (part == now && device == device_) return;
    }
    make_due(thread, part, device);
  }

  void allocator_returned() {
    if (due_thread_.load(std::memory_order_relaxed)) begin_due_part();
    if (is_serving()) look_for_end_of_call();
  }

  void backward_returned() {
    if (!is_on_ || is_in_graph_task()) return;  // A checkpoint runs one pass inside another.
    if (is_capturing()) ++captured_passes_;
    calls_before_training_ = kTrains;
    if (has_doubts_) settle_doubts();
    if (part_ == Part::kBackward) begin(part_outside_passes(Thread::current()), device_);
  }

  void optimizer_starts(const Thread& thread) {
    if (is_capturing()) captured_phases_ |= 1 << kOptimizer;
    if (is_on_ && is_stepping(thread) && device_ >= 0) begin(Part::kOptimizer, device_);
  }

  // A forward pass with no backward pass, as in an evaluation, ends here.
  void fetch_starts(const Thread& thread) {
    if (is_on_ && is_stepping(thread) && part_ != Part::kBetween && device_ >= 0) begin(Part::kBetween, device_);
  }

  void fetch_ended(const Thread& thread, int64_t length) {
    if (!is_on_ || !is_stepping(thread)) return;
    int64_t now = services.now();
    std::lock_guard<std::mutex> guard(lock_);
    if (fetches_.size() >= kMostBoundaries) return give_up("it fetched too many batches");
    fetches_.push_back({now - length, now});
  }

  bool is_capturing() const { return captures_.load(std::memory_order_relaxed) > 0; }

  void capture_begins() {
    std::lock_guard<std::mutex> guard(lock_);
    give_up(kCapturing);
    if (!captures_++) captured_phases_ = captured_passes_ = captured_a_call_ = 0;
  }

  Captured capture_ends() {
    std::lock_guard<std::mutex> guard(lock_);
    captures_ = std::max(captures_ - 1, 0);
    return {captured_phases_, captured_passes_, bool(captured_a_call_), {}};
  }

  // `captured` is the part that the graph was seen to hold, or kBetween if it held none or its capture was not seen.
  void replay_begins(Thread& thread, Part captured, int device, bool on_default_stream) {
    ThreadSteps& steps = thread.steps;
    if (steps.begins_call) count_call(thread);
    if (std::exchange(steps.begins_call, false)) end_step(thread, /*saw_every_wait=*/false);
    if (!is_on_ || (steps.phase != kBackward && !is_stepping(thread))) return;
    Part part = steps.phase == kBackward || captured == Part::kBetween ? Part(steps.phase) : captured;
    if (part == Part::kBetween) part = Part::kGraph;
    if (steps.phase == kBackward && has_doubts_) note_reached(thread.autograd);
    if (part != part_ || device != device_) begin(part, device);
    if (on_default_stream) return;
    std::lock_guard<std::mutex> guard(lock_);
    give_up("it replayed a CUDA graph on a side stream");
  }

  // Inside a pass, the part goes on after the replay.
  void replay_ends(const Thread& thread) {
    bool is_in_a_pass = thread.steps.phase == kBackward || thread.steps.phase == kForward;
    if (is_on_ && !is_in_a_pass && is_stepping(thread) && device_ >= 0) begin(part_outside_passes(thread), device_);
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
    calls_before_training_ = kTrains;
    end_step(thread, saw_every_wait);
  }

 private:
  static constexpr int64_t kShortStepsEveryNs = 100'000'000;
  static constexpr size_t kMostBoundaries = 4096, kMostStalls = 4096;
  static constexpr int kCallsOfAServer = 4, kTrains = -1;
  static constexpr const char* kCapturing = "a CUDA graph was captured in it, or as it began";

  // A boundary at which kMaybeForward began.
  struct Doubt {
    size_t boundary;
    uint64_t next_node;  // Its autograd nodes have lower numbers than this.
    Part otherwise;
  };

  struct Attempt {
    Stamp event;
    const char* failure = nullptr;  // Why there is no event.
  };

  // Each allocation reads these, so they share a cache line. The threads are only compared, since they may have ended.
  alignas(64) std::atomic<Part> part_{Part::kBetween};
  std::atomic<int> device_{-1};
  std::atomic<const Thread*> stepping_thread_{nullptr}, due_thread_{nullptr};
  std::atomic<bool> is_on_{false}, saw_private_pool_{false}, has_doubts_{false};
  std::atomic<int> calls_before_training_{0};
  std::atomic<uint64_t> next_node_{0}, earliest_reached_{UINT64_MAX}, doubted_thread_{0};
  std::atomic<int> captures_{0}, captured_phases_{0}, captured_passes_{0}, captured_a_call_{0};

  std::mutex lock_;
  std::vector<Boundary> boundaries_;
  std::vector<Stall> stalls_;
  std::vector<Interval> fetches_;
  std::vector<Doubt> doubts_;
  const char* why_untimed_ = nullptr;  // It is null while this step is being timed.
  bool missed_stall_ = false, sees_replays_ = false;
  int64_t last_timed_at_ = 0;
  StepPoller poller_;

  // The thread that ended the last step, or before any the main one. A loader's thread may run modules too.
  bool is_stepping(const Thread& thread) const {
    const Thread* stepping = stepping_thread_;
    return stepping ? stepping == &thread : thread.is_main;
  }

  // A job that calls models, and has yet to run a backward pass or end a step. Each call is then timed as a step.
  bool is_serving() const { return calls_before_training_.load(std::memory_order_relaxed) >= kCallsOfAServer; }

  // It leaves `begins_call` set if the call begins a step.
  [[gnu::cold, gnu::noinline]] void count_call(Thread& thread) {
    int calls = calls_before_training_;
    if (calls != kTrains && calls < kCallsOfAServer) calls_before_training_.compare_exchange_strong(calls, calls + 1);
    thread.steps.begins_call = is_on_ && is_serving();
  }

  // No hook shows a call's return. A tensor that is made on the host, outside any module, shows that it is over.
  [[gnu::noinline]] void look_for_end_of_call() {
    guarded([this] {
      Thread& thread = Thread::current();
      if (std::exchange(thread.steps.has_allocated, false) || part_ != Part::kForward || !is_stepping(thread)) return;
      Callers::Walk walk(thread.callers);
      bool in_module = !walk;
      if (walk)
        python::for_each_frame([&](const python::Frame& frame) { in_module |= frame.code == Modules::call_impl; });
      if (is_on_ && !in_module) begin(Part::kBetween, device_);
    });
  }

  static Part part_outside_passes(const Thread& thread) {
    return thread.steps.optimizer_depth ? Part::kOptimizer : Part::kBetween;
  }

  void make_due(Thread& thread, Part part, int device) {
    thread.steps.due_part = part;
    thread.steps.due_device = device;
    due_thread_ = &thread;
  }

  [[gnu::cold, gnu::noinline]] void note_captured(ThreadSteps& steps) {
    captured_phases_ |= 1 << steps.phase;
    captured_a_call_ |= std::exchange(steps.begins_call, false);
  }

  void note_reached(const ThreadAutograd& autograd) {
    if (autograd.node_thread == doubted_thread_ && autograd.node < earliest_reached_) earliest_reached_ = autograd.node;
  }

  // A stretch in doubt was a forward pass if this backward pass ran one of its nodes, or an older node.
  void settle_doubts() {
    std::lock_guard<std::mutex> guard(lock_);
    std::erase_if(doubts_, [&](const Doubt& doubt) {
      bool was_reached = earliest_reached_ < doubt.next_node;
      if (was_reached) boundaries_[doubt.boundary].next = Part::kForward;
      return was_reached;
    });
    earliest_reached_ = UINT64_MAX;
    has_doubts_ = !doubts_.empty();
  }

  // What is still in doubt belongs to the part around it, unless the step has no other pass.
  void drop_doubts() {
    bool has_a_pass = std::ranges::any_of(
        boundaries_, [](const Boundary& each) { return each.next == Part::kForward || each.next == Part::kGraph; });
    for (const Doubt& doubt : doubts_) boundaries_[doubt.boundary].next = has_a_pass ? doubt.otherwise : Part::kForward;
  }

  void end_step(const Thread& thread, bool saw_every_wait) {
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
      boundaries_.push_back({end.event, Part::kBetween});
      last_timed_at_ = now;
      drop_doubts();
      poller_.watch({device_, now, std::move(boundaries_), std::move(stalls_), saw_every_wait && !missed_stall_,
                     std::move(fetches_)});
    }
    forget_step();
    why_untimed_ = times_next ? end.failure : "steps take under 1 ms, so only ten in a second are timed";
    if (end.event && times_next) boundaries_.push_back({std::move(end.event), Part::kBetween});
  }

  // The first reason is the one that is logged.
  void give_up(const char* reason) {
    if (!why_untimed_) why_untimed_ = reason;
  }

  void forget_step() {
    boundaries_.clear();
    stalls_.clear();
    missed_stall_ = false;
    fetches_.clear();
    doubts_.clear();
    has_doubts_ = false;
    part_ = Part::kBetween;
    due_thread_ = nullptr;
  }

  [[gnu::cold, gnu::noinline]] void begin_due_part() {
    guarded([this] {
      Thread& thread = Thread::current();
      if (due_thread_ != &thread) return;
      if (std::exchange(thread.steps.begins_call, false)) end_step(thread, /*saw_every_wait=*/false);
      begin(thread.steps.due_part, thread.steps.due_device);
    });
  }

  void begin(Part part, int device) {
    std::lock_guard<std::mutex> guard(lock_);
    if (device_ >= 0 && device != device_) give_up("it ran on more than one GPU");
    if (boundaries_.size() >= kMostBoundaries) give_up("it had too many passes");
    if (part_ == Part::kMaybeForward && !doubts_.empty()) doubts_.back().next_node = next_node_;
    part_ = part;
    device_ = device;
    due_thread_ = nullptr;
    if (why_untimed_) return;
    Attempt start = stamp();
    give_up(start.failure);
    if (!start.event) return;
    if (part == Part::kMaybeForward) {
      doubts_.push_back({boundaries_.size(), next_node_, part_outside_passes(Thread::current())});
      doubted_thread_ = at::RecordFunction::currentThreadId();
      has_doubts_ = true;
    }
    boundaries_.push_back({std::move(start.event), part});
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
    if (is_capturing()) return {nullptr, kCapturing};
    // A CUDA graph's replay allocates nothing, so unless it is seen, its time would be charged to the wrong part.
    if (saw_private_pool_ && !sees_replays_)
      return {nullptr, "the job may use CUDA graphs, whose replays are not seen"};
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
