// Knows which threads are reading Python's frames without the GIL, so that Python does not finalise under one.
#pragma once
#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace gpuviz {

class Walkers {
 public:
  using Flag = std::atomic<bool>;

  // Each thread sets a flag of its own while it reads, so that threads do not fight over one counter.
  std::shared_ptr<Flag> new_flag() {
    auto flag = std::make_shared<Flag>(false);
    std::lock_guard<std::mutex> guard(lock_);
    std::erase_if(flags_, [](const auto& each) { return each.expired(); });
    flags_.push_back(flag);
    return flag;
  }

  // Call it once no new walk can begin. A walk takes microseconds, so the limit is for a thread that is suspended.
  void wait_for_all() {
    auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
    while (any_is_set() && std::chrono::steady_clock::now() < deadline)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
  }

 private:
  std::mutex lock_;
  std::vector<std::weak_ptr<Flag>> flags_;

  bool any_is_set() {
    std::lock_guard<std::mutex> guard(lock_);
    for (const auto& each : flags_)
      if (auto flag = each.lock(); flag && *flag) return true;
    return false;
  }
};

}  // namespace gpuviz
