// A native thread that polls CUDA events. It needs no GIL, and nothing waits for it for long.
#pragma once
#include <pthread.h>
#include <signal.h>

#include <condition_variable>
#include <thread>
#include <utility>

#include "device_clock.h"

namespace gpuviz {

class PollingThread {
 public:
  DeviceClock& clock(int device) { return clocks_[uint8_t(device)]; }

  // Waits a moment for one whole pass that begins after now. Returns false if there was none in time.
  bool catch_up() {
    std::unique_lock<std::mutex> guard(inbox_lock_);
    if (!waiting_) return true;
    uint64_t wanted = passes_begun_ + 1;
    wake_.notify_all();
    wake_.wait_for(guard, std::chrono::milliseconds(200), [&] { return passes_done_ >= wanted || !running_; });
    return passes_done_ >= wanted;
  }

  void stop() {
    std::unique_lock<std::mutex> guard(inbox_lock_);
    stopping_ = running_;
    wake_.notify_all();
    wake_.wait_for(guard, std::chrono::milliseconds(500), [&] { return !running_; });
  }

 protected:
  static constexpr size_t kMaxWaiting = 1 << 16;
  std::mutex inbox_lock_;
  size_t waiting_ = 0;

  // Each pass calls the first with `inbox_lock_` held, and then the second without. That returns how many items it
  // finished.
  virtual void take_inbox() = 0;
  virtual size_t poll() = 0;

  // Call it, with `inbox_lock_` held, for each item that is put in the inbox.
  void count_new_item() {
    ++waiting_;
    if (dozing_) wake_.notify_all();  // This is a system call, so it is made only after a quiet spell.
    dozing_ = false;
    // Detached: if CUDA holds it up, say during an abort, nothing must wait for it.
    if (!running_) std::thread([this] { run(); }).detach();
    running_ = true;
  }

 private:
  DeviceClock clocks_[256];
  std::condition_variable wake_;
  uint64_t passes_begun_ = 0, passes_done_ = 0;
  bool running_ = false, stopping_ = false, dozing_ = false;

  void run() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    pthread_setname_np(pthread_self(), "gpuviz-events");
    // In this mode, a query does not invalidate another thread's graph capture.
    auto mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    std::unique_lock<std::mutex> guard(inbox_lock_);
    for (int64_t quiet_passes = 0; !stopping_;) {
      take_inbox();
      ++passes_begun_;
      guard.unlock();
      size_t done = poll();
      guard.lock();
      waiting_ -= done;
      passes_done_ = passes_begun_;
      wake_.notify_all();
      quiet_passes = waiting_ || done ? 0 : quiet_passes + 1;
      dozing_ = quiet_passes > 50;
      if (!stopping_) wake_.wait_for(guard, std::chrono::milliseconds(dozing_ ? 1000 : 20));
    }
    running_ = false;
    stopping_ = false;
    wake_.notify_all();
  }
};

}  // namespace gpuviz
