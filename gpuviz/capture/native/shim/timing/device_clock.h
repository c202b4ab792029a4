// CUDA events from pools that never destroy one, and their times on the host's clock.
#pragma once
#include <memory>
#include <mutex>
#include <vector>

#include "runtime.h"
#include "../services.h"

namespace gpuviz {

// A CUDA event. When it is released it returns to our pool, or to the backend that made it.
using Stamp = std::shared_ptr<CUevent_st>;

class DeviceClock {
 public:
  // This device must be the current one. Null on any failure.
  Stamp record(cudaStream_t stream) {
    cudaEvent_t event = nullptr;
    {
      std::lock_guard<std::mutex> guard(lock_);
      if (!spare_.empty()) {
        event = spare_.back();
        spare_.pop_back();
      }
    }
    if (!event && cudaEventCreateWithFlags(&event, cudaEventDefault) != cudaSuccess) return nullptr;
    Stamp stamp(event, [this](cudaEvent_t used) {
      std::lock_guard<std::mutex> guard(lock_);
      spare_.push_back(used);
    });
    return cudaEventRecord(event, stream) == cudaSuccess ? stamp : nullptr;
  }

  // The time of a completed event. With no usable anchor it returns the present, and sets `estimated`.
  int64_t time_of(const Stamp& stamp, bool& estimated) {
    const Effort& effort = is_anchored() ? kRenewal : kFirstAnchor;
    if (services.now() - tried_at_ > effort.every_ns) renew_anchor(effort);
    float milliseconds;
    if (is_anchored() && cudaEventElapsedTime(&milliseconds, anchor_.get(), stamp.get()) == cudaSuccess)
      return anchor_at_ + int64_t(double(milliseconds) * 1e6);
    estimated = true;
    return services.now();
  }

 private:
  // Elapsed times are float32 and the two clocks drift, so an anchor is soon stale.
  static constexpr int64_t kUselessAfterNs = 60'000'000'000;

  struct Effort {
    int64_t every_ns, longest_spin_ns, loosest_ns;
  };
  static constexpr Effort kRenewal{1'000'000'000, 20'000'000, 50'000};
  // Where processes share a GPU, even an idle stream waits for each of their time slices. With no anchor every time
  // would be an estimate, so the first one is worth a longer wait.
  static constexpr Effort kFirstAnchor{250'000'000, 150'000'000, 200'000};

  std::mutex lock_;
  std::vector<cudaEvent_t> spare_;
  cudaStream_t idle_stream_ = nullptr;
  Stamp anchor_, unfinished_;
  int64_t anchor_at_ = 0, tried_at_ = 0;

  bool is_anchored() const { return anchor_ && services.now() - anchor_at_ < kUselessAfterNs; }

  // Ties the device's clock to the host's, by polling an event on an idle stream until it completes.
  void renew_anchor(const Effort& effort) {
    tried_at_ = services.now();
    if (!idle_stream_ && cudaStreamCreateWithFlags(&idle_stream_, cudaStreamNonBlocking) != cudaSuccess) return;
    for (int attempt = 0; attempt < 4; ++attempt) {
      if (unfinished_ && cudaEventQuery(unfinished_.get()) == cudaErrorNotReady) return;
      int64_t not_before = services.now();
      unfinished_ = record(idle_stream_);
      if (!unfinished_) return;
      for (int64_t asked = services.now(); cudaEventQuery(unfinished_.get()) == cudaErrorNotReady;
           asked = services.now()) {
        not_before = asked;
        if (asked - tried_at_ > effort.longest_spin_ns) return;
      }
      int64_t seen = services.now();
      if (seen - not_before > effort.loosest_ns) continue;
      anchor_ = std::move(unfinished_);
      anchor_at_ = (not_before + seen) / 2;
      return;
    }
  }
};

}  // namespace gpuviz
