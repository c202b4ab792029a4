// Passes what NCCL's threads report to one reader. They take no lock, allocate nothing and never wait for that reader.
#pragma once
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <vector>

namespace gpuviz::nccl {

struct Communicator;

// One collective, send or receive. The texts are constants of NCCL's.
struct Task {
  Communicator* communicator = nullptr;
  const char *function = nullptr, *dtype = nullptr;
  int64_t count = 0;
  int peer = -1;  // Or the root.
};

struct Launched {
  Task task;
  uint64_t token = 0;  // The call that it belongs to, or 0 if that is unknown.
  int64_t time = 0;
  int channels = 0;
  bool needs_row = false;        // Nothing else has seen this call.
  bool precedes_kernel = false;  // A replay's launch is reported before its kernel runs, and an eager one's after.
  uint32_t owner = 0;
};

// One run of a task on the GPU.
struct Launch : Launched {
  std::atomic<uint64_t> serial{0};  // It is 0 while the slot is free.
  std::atomic<int> started{0}, stopped{0};
  // The GPU's timer at the first start and the last stop, and the least by which the host's clock was ahead of it.
  std::atomic<int64_t> first{0}, last{0}, host_ahead{0};
  Launch* previous = nullptr;
};

class Launches {
 public:
  static constexpr size_t kSlots = 1 << 13;
  std::atomic<uint64_t> dropped{0};

  // Returns the launch's serial number, or 0 if the reader is too far behind.
  uint64_t add(const Launched& launched) noexcept {
    for (int attempt = 0; slots_ && attempt < kAttempts; ++attempt) {
      uint64_t serial = ++last_serial_, free = 0;
      Launch& launch = slots_[serial % kSlots];
      if (!launch.serial.compare_exchange_strong(free, serial)) continue;
      static_cast<Launched&>(launch) = launched;
      launch.started = launch.stopped = 0;
      launch.first = launch.host_ahead = INT64_MAX;
      launch.last = 0;
      launch.previous = newest_;
      while (!newest_.compare_exchange_weak(launch.previous, &launch)) continue;
      return serial;
    }
    dropped += launched.needs_row;
    return 0;
  }

  void channel_starts(uint64_t serial, int64_t timer, int64_t now) noexcept {
    if (Launch* launch = find(serial)) {
      keep(launch->first, timer, std::less());
      keep(launch->host_ahead, now - timer, std::less());
      ++launch->started;
    }
  }

  void channel_stops(uint64_t serial, int64_t timer, int64_t now) noexcept {
    if (Launch* launch = find(serial)) {
      keep(launch->last, timer, std::greater());
      keep(launch->host_ahead, now - timer, std::less());
      ++launch->stopped;
    }
  }

  // The launches since the last call, oldest first. The reader must release each.
  std::vector<Launch*> take() {
    std::vector<Launch*> taken;
    for (Launch* launch = newest_.exchange(nullptr); launch; launch = launch->previous) taken.push_back(launch);
    std::ranges::reverse(taken);
    return taken;
  }
  static void release(Launch& launch) { launch.serial = 0; }

 private:
  static constexpr int kAttempts = 8;  // A call that hangs keeps its slot, which must not cost another call its row.
  // Zeroed memory is a free slot, and costs nothing until it is used. It is never freed, since NCCL may outlive us.
  Launch* const slots_ = static_cast<Launch*>(calloc(kSlots, sizeof(Launch)));
  std::atomic<uint64_t> last_serial_{0};
  std::atomic<Launch*> newest_{nullptr};

  Launch* find(uint64_t serial) {
    Launch& launch = slots_[serial % kSlots];
    return serial && launch.serial == serial ? &launch : nullptr;
  }

  template <class IsBetter>
  static void keep(std::atomic<int64_t>& best, int64_t value, IsBetter is_better) {
    for (int64_t now = best; is_better(value, now) && !best.compare_exchange_weak(now, value);) continue;
  }
};

}  // namespace gpuviz::nccl
