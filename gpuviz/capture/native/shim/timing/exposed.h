// Works out how long a step's collectives kept the default stream from computing.
#pragma once
#include <algorithm>
#include <deque>
#include <mutex>
#include <vector>

#include "../services.h"

namespace gpuviz {

struct Interval {
  int64_t start, end;
  auto operator<=>(const Interval&) const = default;
};

class ExposedTime {
 public:
  static constexpr int64_t kUnknown = -1;

  void add(const EndedCall& call) {
    std::lock_guard<std::mutex> guard(lock_);
    calls_.push_back(call);
    if (calls_.size() <= kMostCalls) return;
    forgotten_until_ = std::max(forgotten_until_, calls_.front().end);
    calls_.pop_front();
  }

  // `stalls` are the times at which the default stream waited. Steps must be asked about in order.
  int64_t of(Interval step, int device, std::vector<Interval> stalls) {
    std::vector<Interval> running;
    {
      std::lock_guard<std::mutex> guard(lock_);
      std::erase_if(calls_, [&](const EndedCall& call) { return call.end <= step.start; });
      if (step.start < forgotten_until_) return kUnknown;
      for (const EndedCall& call : calls_) {
        if (call.start >= step.end) continue;
        if (call.device != device) return kUnknown;
        running.push_back({call.start, call.end});
        if (call.on_default_stream) stalls.push_back(running.back());
      }
    }
    std::vector<Interval> either = stalls;
    either.insert(either.end(), running.begin(), running.end());
    return covered(step, stalls) + covered(step, running) -
           covered(step, either);  // This is the size of their intersection.
  }

 private:
  static constexpr size_t kMostCalls = 1 << 14;
  std::mutex lock_;
  std::deque<EndedCall> calls_;
  int64_t forgotten_until_ = 0;

  static int64_t covered(Interval step, std::vector<Interval>& intervals) {
    std::ranges::sort(intervals);
    int64_t total = 0, reached = step.start;
    for (const Interval& each : intervals) {
      int64_t start = std::max(each.start, reached), end = std::min(each.end, step.end);
      if (start >= end) continue;
      total += end - start;
      reached = end;
    }
    return total;
  }
};

}  // namespace gpuviz
