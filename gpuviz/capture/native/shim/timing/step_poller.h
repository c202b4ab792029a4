// Reads the device's times at the boundaries of each step, and adds them up into one row of `device_steps`.
#pragma once
#include <algorithm>
#include <array>
#include <deque>

#include "exposed.h"
#include "polling_thread.h"
#include "../thread.h"

namespace gpuviz {

struct Boundary {
  Stamp stamp;
  Part next;  // The part that begins here.
};

struct Stall {
  Stamp start, end;
};  // A time in which the default stream waited for something else.

struct TimedStep {
  int device;
  int64_t ended_on_host;
  std::vector<Boundary> boundaries;  // The first is the step's start, and the last its end.
  std::vector<Stall> stalls;
  bool has_every_stall;
  std::vector<Interval> fetches;  // The host's waits for a DataLoader, in order.
  uint32_t generation = gpuviz::generation;
};

inline void log_untimed_step(const char* reason) { tracker->debug_log.add("a step was not timed: ", reason); }

class StepPoller : public PollingThread {
 public:
  void watch(TimedStep step) {
    std::lock_guard<std::mutex> guard(inbox_lock_);
    if (waiting_ >= kMostSteps) return log_untimed_step("the GPU is too many steps behind");
    inbox_.push_back(std::move(step));
    count_new_item();
  }

  std::atomic<bool> steps_are_short{false};           // So short that timing each of them would slow the job down.
  std::atomic<CatchUp> catch_up_with_calls{nullptr};  // It is null until the job has made an overlapping collective.
  ExposedTime exposed;

 private:
  static constexpr int64_t kShortStepNs = 1'000'000;
  static constexpr size_t kMostSteps = 1024;
  std::vector<TimedStep> inbox_;
  std::deque<TimedStep> steps_;
  Stamp last_end_;
  int64_t last_ended_at_ = 0;

  void take_inbox() override {
    std::move(inbox_.begin(), inbox_.end(), std::back_inserter(steps_));
    inbox_.clear();
  }

  size_t poll() override {
    size_t done = 0;
    for (; !steps_.empty() && settle(steps_.front()); ++done) steps_.pop_front();
    return done;
  }

  // Returns false if the device has not finished the step yet.
  bool settle(const TimedStep& step) {
    if (step.generation != generation) return true;
    cudaError_t status = cudaSetDevice(step.device);
    if (status == cudaSuccess) status = cudaEventQuery(step.boundaries.back().stamp.get());
    guarded([&] {
      if (status == cudaSuccess)
        note(step);
      else if (status != cudaErrorNotReady)
        log_untimed_step("CUDA reported an error for its last event");
    });
    return status != cudaErrorNotReady;
  }

  void note(const TimedStep& step) {
    DeviceClock& device = clock(step.device);
    const Stamp& start = step.boundaries.front().stamp;
    bool estimated = false;
    // A step starts at the event that ended the one before. Reading that twice could give two slightly different times.
    int64_t started_at = start == last_end_ ? last_ended_at_ : device.time_of(start, estimated);
    int64_t now = started_at, first_pass_at = 0;
    std::array<int64_t, size_t(Part::kGraph) + 1> spent{};
    std::vector<Interval> gaps;  // The times between passes.
    for (size_t i = 1; i < step.boundaries.size(); ++i) {
      Part part = step.boundaries[i - 1].next;
      if (!first_pass_at && part != Part::kBetween && part != Part::kOptimizer) first_pass_at = now;
      int64_t until = std::max(now, device.time_of(step.boundaries[i].stamp, estimated));
      spent[size_t(part)] += until - now;
      if (part == Part::kBetween) {
        if (gaps.empty() || gaps.back().end != now) gaps.push_back({now, now});
        gaps.back().end = until;
      }
      now = until;
    }
    if (estimated) return log_untimed_step("the GPU was too busy for its clock to be matched with the host's");
    if (first_pass_at) steps_are_short = now - started_at < kShortStepNs;
    last_end_ = step.boundaries.back().stamp;
    last_ended_at_ = now;
    auto length = [](const Interval& gap) { return gap.end - gap.start; };
    Interval longest = gaps.empty() ? Interval{now, now} : std::ranges::max(gaps, {}, length);
    tracker->journal.add("device_steps", step.ended_on_host, started_at, now, first_pass_at ? first_pass_at : now,
                         spent[kForward], spent[kBackward], spent[kOptimizer], exposed_time(step, {started_at, now}),
                         shared_time(gaps, step.fetches), spent[size_t(Part::kGraph)], longest.start, longest.end);
  }

  // Each list is in order, and has no overlaps of its own.
  static int64_t shared_time(const std::vector<Interval>& some, const std::vector<Interval>& others) {
    int64_t total = 0;
    for (auto a = some.begin(), b = others.begin(); a != some.end() && b != others.end(); a->end < b->end ? ++a : ++b)
      total += std::max<int64_t>(std::min(a->end, b->end) - std::max(a->start, b->start), 0);
    return total;
  }

  int64_t exposed_time(const TimedStep& step, Interval span) {
    CatchUp catch_up = catch_up_with_calls;
    if (!step.has_every_stall || !catch_up || !catch_up()) return ExposedTime::kUnknown;
    DeviceClock& device = clock(step.device);
    bool estimated = false;
    std::vector<Interval> stalls;
    for (const Stall& stall : step.stalls)
      stalls.push_back({device.time_of(stall.start, estimated), device.time_of(stall.end, estimated)});
    return estimated ? ExposedTime::kUnknown : exposed.of(span, step.device, std::move(stalls));
  }
};

}  // namespace gpuviz
