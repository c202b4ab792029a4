// Turns the CPU counter in torch's trace entries into Unix nanoseconds, on the clock of capture/clock.py.
#pragma once
#include <c10/util/ApproximateClock.h>
#include <time.h>

#include <deque>

#include "../../../../core/event.h"

namespace gpuviz {

inline int64_t ticks() { return c10::getApproximateTime(); }

inline int64_t boot_ns() {
  timespec now;
  clock_gettime(CLOCK_BOOTTIME, &now);
  return now.tv_sec * 1'000'000'000ll + now.tv_nsec;
}

class Clock {
 public:
  void start(int64_t boot_to_unix) {
    boot_to_unix_ = boot_to_unix;
    readings_ = {read()};
  }

  int64_t now() const { return boot_ns() + boot_to_unix_; }

  // Interpolates between readings on either side of each event, so no error builds up.
  void convert(Event* events, size_t count) {
    readings_.push_back(read());
    if (readings_.size() > 64) readings_.erase(readings_.begin() + 1);
    size_t after = 1;
    for (Event* event = events; event != events + count; ++event) {
      while (after > 1 && readings_[after - 1].ticks > event->time) --after;  // A free may have waited beside the ring.
      while (after + 1 < readings_.size() && readings_[after].ticks < event->time) ++after;
      const Reading &a = readings_[after - 1], &b = readings_[after];
      double share = double(event->time - a.ticks) / std::max<int64_t>(1, b.ticks - a.ticks);
      event->time = a.unix_ns + int64_t(std::clamp(share, 0.0, 1.0) * (b.unix_ns - a.unix_ns));
      event->time -= event->time % 1000;  // files keep microseconds
    }
  }

 private:
  struct Reading {
    int64_t ticks, unix_ns;
  };
  int64_t boot_to_unix_ = 0;
  std::deque<Reading> readings_;

  Reading read() const {  // the tightest of three, in case this thread is preempted
    Reading best{};
    int64_t shortest = INT64_MAX;
    for (int i = 0; i < 3; ++i) {
      int64_t before = ticks(), time = now(), width = ticks() - before;
      if (width >= shortest) continue;
      shortest = width;
      best = {before + width / 2, time};
    }
    return best;
  }
};

}  // namespace gpuviz
