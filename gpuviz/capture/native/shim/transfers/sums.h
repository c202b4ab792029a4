// Adds up copies and waits by step and line, so that a step with hundreds of them costs the controller a few rows.
#pragma once
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <bit>
#include <mutex>
#include <vector>

#include "../services.h"
#include "../thread.h"

namespace gpuviz::transfers {

enum Kind : uint8_t { kToDevice, kToHost, kWait };
enum Memory : int8_t { kUnknownMemory = -1, kPageable, kPinnedMemory };

struct Key {
  uint32_t stack;
  Kind kind;
  Memory memory;
  bool in_backward;
  bool in_background;  // On a thread that the training loop does not wait for, such as a prefetcher's.
  bool operator==(const Key&) const = default;
};

// The fields of `Transfer` in session/tables/transfers.py.
struct Row {
  int64_t time, start, owner, kind, pinned, in_background, calls, bytes, blocked;
};

class Sums {
 public:
  void start() {
    std::lock_guard<std::mutex> guard(lock_);
    open_.clear();
    rows_.clear();
    stepping_thread_ = nullptr;
    blocked_in_step_ = 0;
    spans_steps_ = false;
    allowance_ = kMostSavedUp;
    first_ticks_ = ticks();
    first_ns_ = counted_at_ = closed_at_ = boot_ns();
    is_on = true;
  }

  // `began` and `ended` are in ticks.
  void add(const Thread& thread, Key key, int64_t bytes, int64_t began, int64_t ended) {
    std::lock_guard<std::mutex> guard(lock_);
    key.in_background = !key.in_backward && !(stepping_thread_ ? stepping_thread_ == &thread : thread.is_main);
    if (open_.empty()) opened_at_ = began;
    if (open_.size() >= kMostKeys && !open_.count(key)) key.stack = 0;
    Sum& sum = open_[key];
    ++sum.calls;
    sum.bytes += bytes;
    sum.blocked += ended - began;
    last_call_at_ = std::max(began, opened_at_);
    if (!key.in_background) blocked_in_step_ += ended - began;
  }

  // Returns the nanoseconds for which the step's own threads were blocked, or -1 if that is not known.
  int64_t step_ends(const Thread& thread) {
    if (!is_on) return -1;
    std::lock_guard<std::mutex> guard(lock_);
    bool was_stepping = stepping_thread_ ? stepping_thread_ == &thread : thread.is_main;
    stepping_thread_ = &thread;
    int64_t blocked = std::exchange(blocked_in_step_, 0);
    if (open_.empty() && !blocked) return was_stepping ? 0 : -1;
    Moment now = read_clock();
    // Rows that span several steps wait for twice their cost, so that the step after them gets rows of its own.
    if (can_afford(open_.size() * (spans_steps_ ? 2 : 1), now))
      close(now);
    else
      spans_steps_ = true;
    return was_stepping ? int64_t(blocked * now.ns_per_tick) : -1;
  }

  // Moves the oldest rows to `out`. The open sums are closed first if they are wanted, or if no step has done so
  // lately.
  size_t take(Row* out, size_t most, bool all_are_wanted) {
    if (!is_on) return 0;  // What is left belongs to an earlier recording.
    std::lock_guard<std::mutex> guard(lock_);
    if (!open_.empty()) {
      Moment now = read_clock();
      if (all_are_wanted || (now.boot - closed_at_ > kLongestOpenNs && can_afford(open_.size(), now))) close(now);
    }
    size_t count = std::min(most, rows_.size());
    std::copy_n(rows_.begin(), count, out);
    rows_.erase(rows_.begin(), rows_.begin() + count);
    return count;
  }

  std::atomic<bool> is_on{false};

 private:
  // Each row costs the job a few microseconds of the GIL, and the file some bytes.
  static constexpr double kRowsASecond = 100, kMostSavedUp = 10'000;
  static constexpr size_t kMostKeys = 2048, kMostWaitingRows = 1 << 16;
  static constexpr int64_t kLongestOpenNs = 1'000'000'000;

  struct Sum {
    int64_t calls = 0, bytes = 0, blocked = 0;
  };
  struct Hash {
    size_t operator()(Key key) const { return std::bit_cast<uint64_t>(key); }
  };
  struct Moment {
    int64_t ticks, boot;
    double ns_per_tick;
  };

  std::mutex lock_;
  ska::flat_hash_map<Key, Sum, Hash> open_;
  const Thread* stepping_thread_ = nullptr;                         // It is only compared, since it may have ended.
  int64_t opened_at_ = 0, last_call_at_ = 0, blocked_in_step_ = 0;  // These three are in ticks.
  bool spans_steps_ = false;
  std::vector<Row> rows_;
  double allowance_ = 0;
  int64_t first_ticks_ = 0, first_ns_ = 0, counted_at_ = 0, closed_at_ = 0;

  Moment read_clock() const {
    Moment now{ticks(), boot_ns(), 0};
    now.ns_per_tick = double(now.boot - first_ns_) / std::max<int64_t>(now.ticks - first_ticks_, 1);
    return now;
  }

  bool can_afford(size_t rows, const Moment& now) {
    allowance_ =
        std::min(allowance_ + (now.boot - std::exchange(counted_at_, now.boot)) * 1e-9 * kRowsASecond, kMostSavedUp);
    return rows <= allowance_ && rows_.size() < kMostWaitingRows;
  }

  void close(const Moment& now) {
    if (open_.empty()) return;
    int64_t unix_ns = services.now();
    auto time_of = [&](int64_t at) { return (unix_ns - int64_t((now.ticks - at) * now.ns_per_tick)) / 1000 * 1000; };
    for (const auto& [key, sum] : open_) {
      uint32_t owner = key.stack ? tracker->stacks.owner(key.stack, 0, key.in_backward ? kBackward : kNoPhase) : 0;
      rows_.push_back({time_of(last_call_at_), time_of(opened_at_), owner, key.kind, key.memory, key.in_background,
                       sum.calls, sum.bytes, int64_t(sum.blocked * now.ns_per_tick)});
    }
    allowance_ = std::max(allowance_ - open_.size(), 0.0);
    open_.clear();
    spans_steps_ = false;
    closed_at_ = now.boot;
  }
};
inline Sums* sums = nullptr;

}  // namespace gpuviz::transfers
