// The bounded queue between allocating threads and the controller. Needs neither Python nor torch.
#pragma once
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <new>

#include "../../../../core/event.h"

namespace gpuviz {

// Held for a few stores, where a futex would cost more than the work.
class SpinLock {
 public:
  void lock() {
    for (int spins = 0; held_.exchange(true, std::memory_order_acquire); ++spins)
      if (spins > 64) sched_yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

class Ring {
 public:
  // Room that only the tracker's own notes may use, so that a full ring can still be resynchronised.
  static constexpr uint64_t kHeadroom = 512;

  explicit Ring(uint64_t slots) : slots_(slots) {}  // a power of two

  // Before the first push. Page faults, new or after a fork, would cost the job more than all the rest.
  void allocate() {
    if (events_) return;
    size_t bytes = slots_ * sizeof(Event);
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    madvise(memory, bytes, MADV_HUGEPAGE);
    madvise(memory, bytes, MADV_DONTFORK);
    events_ = static_cast<Event*>(memset(memory, 0, bytes));
  }

  // Once an event is dropped, so are the device's later ones until its next snapshot. They would replay to wrong
  // totals.
  void push(const Event& event) {
    std::lock_guard<SpinLock> guard(lock_);
    Device& device = devices_[uint8_t(event.device)];
    ++device.seen;
    if (!device.dropped && has_room()) return append(event);
    if (event.device == kNoDevice) return;
    if (!device.dropped++) ++broken_devices_;
  }

  void push_cut(Event cut) {
    std::lock_guard<SpinLock> guard(lock_);
    if (used() == slots_) return;
    Device& device = devices_[uint8_t(cut.device)];
    cut.requested = device.dropped;
    if (device.dropped) --broken_devices_;
    device.dropped = 0;
    append(cut);
  }

  // Succeeds only if the device has done nothing since seen() returned `seen`.
  bool push_check(const Event& check, uint64_t seen) {
    std::lock_guard<SpinLock> guard(lock_);
    Device& device = devices_[uint8_t(check.device)];
    if (device.seen != seen) return false;
    if (!device.dropped && has_room()) append(check);
    return true;
  }

  uint64_t seen(int8_t device) {
    std::lock_guard<SpinLock> guard(lock_);
    return devices_[uint8_t(device)].seen;
  }

  bool broken() const { return broken_devices_ > 0; }
  uint64_t head() const { return head_.load(std::memory_order_acquire); }
  uint64_t tail() const { return tail_.load(std::memory_order_acquire); }

  // Slots from tail() to head() hold still until they are released.
  void copy(uint64_t from, uint64_t to, Event* out) const {
    for (; from < to; ++from) *out++ = events_[from & (slots_ - 1)];
  }
  void release(uint64_t up_to) { tail_.store(up_to, std::memory_order_release); }

  void clear() {
    std::lock_guard<SpinLock> guard(lock_);
    release(head());
    for (Device& device : devices_) device.dropped = 0;
    broken_devices_ = 0;
  }

 private:
  struct Device { uint64_t seen = 0, dropped = 0; };
  // A push touches only this cache line, its device's counters and its slot.
  alignas(64) const uint64_t slots_;
  Event* events_ = nullptr;
  SpinLock lock_;
  std::atomic<uint64_t> head_{0}, tail_{0};
  std::atomic<int> broken_devices_{0};
  Device devices_[256];

  uint64_t used() const { return head() - tail(); }
  bool has_room() const { return used() < slots_ - kHeadroom; }
  void append(const Event& event) {
    uint64_t at = head_.load(std::memory_order_relaxed);
    events_[at & (slots_ - 1)] = event;
    __builtin_prefetch(&events_[(at + 8) & (slots_ - 1)], 1);  // Otherwise a later unlock would wait for this miss.
    head_.store(at + 1, std::memory_order_release);
  }
};

}  // namespace gpuviz
