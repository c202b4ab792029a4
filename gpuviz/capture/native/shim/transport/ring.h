// The bounded queue between allocating threads and the controller. Needs neither Python nor torch.
//
// A free is two events, requested and completed, and usually nothing comes between them. So the first waits beside
// the ring for the second, and the two take one slot and one turn at the lock. The reader gets both.
#pragma once
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <new>

#include "../../../../core/event.h"

namespace gpuviz {

inline Event new_event(uint8_t action, int8_t device, int64_t time) {
  Event event{};
  event.action = action;
  event.device = device;
  event.time = time;
  return event;
}

// Held for a few stores, so it uses one atomic exchange where a mutex would use two.
class BriefLock {
 public:
  void lock() {
    if (!try_lock()) wait();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  static constexpr int kMostSpins = 200;
  std::atomic<bool> held_{false};

  bool try_lock() { return !held_.exchange(true, std::memory_order_acquire); }

  // After a few tries the holder must have lost its core. Sleeping lets it run, whatever this thread's priority.
  [[gnu::cold, gnu::noinline]] void wait() {
    for (int spins = 0; spins < kMostSpins; ++spins)
      if (try_lock()) return;
    while (!try_lock()) usleep(20);
  }
};

class Ring {
 public:
  // Room that only the tracker's own notes may use, so that a full ring can still be resynchronised.
  static constexpr uint64_t kHeadroom = 512;

  // A place in the ring: how many events, and how many slots, came before it.
  struct Cursor {
    uint64_t events = 0, slots = 0;
  };

  explicit Ring(uint64_t capacity) : capacity_(capacity) {}  // In events. It must be a power of two.

  // Before the first push. Page faults, new or after a fork, would cost the job more than all the rest.
  void allocate() {
    if (slots_) return;
    size_t bytes = capacity_ * sizeof(Event);
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    madvise(memory, bytes, MADV_HUGEPAGE);
    madvise(memory, bytes, MADV_DONTFORK);
    slots_ = static_cast<Event*>(memset(memory, 0, bytes));
  }

  // Once an event is dropped, so are the device's later ones until its next snapshot. They would replay to wrong
  // totals.
  void push(const Event& event) {
    Device& device = state_of(event.device);
    std::lock_guard<BriefLock> guard(lock_);
    if (device.waiting_free()) push_waiting_free(event.device);
    if (admit(event.device, 1)) append(event, 1);
  }

  // Only one thread at a time may call this for one device. Its allocator's lock sees to that.
  void request_free(const Event& event) {
    Device& device = state_of(event.device);
    if (device.waiting_free()) [[unlikely]] {
      std::lock_guard<BriefLock> guard(lock_);
      push_waiting_free(event.device);
    }
    device.free = {event.time, event.requested, event.origin};
    device.free_address.store(event.address, std::memory_order_release);
  }

  void complete_free(const Event& event) {
    Device& device = state_of(event.device);
    std::lock_guard<BriefLock> guard(lock_);
    if (device.waiting_free() != event.address) [[unlikely]] {
      push_waiting_free(event.device);
      if (admit(event.device, 1)) append(event, 1);
      return;
    }
    if (admit(event.device, 2)) join(append(event, 2), device.free);
    device.free_address.store(0, std::memory_order_release);
  }

  void push_cut(Event cut) {
    Device& device = state_of(cut.device);
    std::lock_guard<BriefLock> guard(lock_);
    gpus_ = std::max(gpus_, cut.device + 1);
    push_waiting_free(cut.device);
    if (used() == capacity_) return;
    cut.requested = device.dropped;
    if (device.dropped) --broken_devices_;
    device.dropped = 0;
    append(cut, 1);
  }

  // Succeeds only if the device has done nothing since seen() returned `seen`.
  bool push_check(const Event& check, uint64_t seen) {
    Device& device = state_of(check.device);
    std::lock_guard<BriefLock> guard(lock_);
    push_waiting_free(check.device);
    if (device.seen != seen) return false;
    if (!device.dropped && has_room()) append(check, 1);
    return true;
  }

  uint64_t seen(int8_t device) {
    std::lock_guard<BriefLock> guard(lock_);
    push_waiting_free(device);
    return state_of(device).seen;
  }

  bool broken() const { return broken_devices_ > 0; }

  // The number of events so far. A free that another stream holds up is among them, on any GPU that has had a cut.
  uint64_t head() {
    std::lock_guard<BriefLock> guard(lock_);
    for (int device = 0; device < gpus_; ++device) push_waiting_free(device);
    return head_.events;
  }
  uint64_t released() const { return released_.load(std::memory_order_acquire); }

  // One reader at a time may call these. Slots from tail() to head() hold still until they are released.

  Cursor tail() const { return tail_; }

  // Copies the events from `from` until event number `until`, or one fewer if that would split a free.
  Cursor copy(Cursor from, uint64_t until, Event* out) const {
    for (; from.events < until; ++from.slots) {
      Event event = slot(from.slots);
      if (event.action == kWholeFree) {
        if (from.events + 2 > until) break;
        *out++ = split(event);
        ++from.events;
      }
      *out++ = event;
      ++from.events;
    }
    return from;
  }

  void release(Cursor up_to) {
    tail_ = up_to;
    released_.store(up_to.events, std::memory_order_release);
  }

  void clear() {
    std::lock_guard<BriefLock> guard(lock_);
    release(head_);
    for (Device& device : devices_) {
      device.dropped = 0;
      device.free_address = 0;
    }
    broken_devices_ = 0;
  }

 private:
  static constexpr uint8_t kWholeFree = 255;  // The action of a slot that holds both events of a free.

  struct RequestedFree {
    int64_t time = 0, bytes = 0;
    uint32_t origin = 0;
  };

  struct alignas(64) Device {
    uint64_t seen = 0, dropped = 0;
    // `free` is written without the ring's lock, but only while its address is 0. It is read and emptied with that
    // lock.
    std::atomic<uint64_t> free_address{0};
    RequestedFree free;

    uint64_t waiting_free() const { return free_address.load(std::memory_order_acquire); }
  };

  // A push touches only this cache line, its device's and its slot.
  alignas(64) const uint64_t capacity_;
  Event* slots_ = nullptr;
  BriefLock lock_;
  Cursor head_;
  std::atomic<uint64_t> released_{0};
  std::atomic<int> broken_devices_{0};
  int gpus_ = 0;
  Device devices_[256];
  Cursor tail_;

  Device& state_of(int8_t device) { return devices_[uint8_t(device)]; }
  Event& slot(uint64_t number) const { return slots_[number & (capacity_ - 1)]; }
  uint64_t used() const { return head_.events - released(); }
  bool has_room() const { return used() < capacity_ - kHeadroom; }

  // A free has no size or owner until replay, so those fields can hold the request's time and origin.
  static void join(Event& completed, const RequestedFree& request) {
    completed.action = kWholeFree;
    completed.size = request.time;
    completed.owner = request.origin;
  }

  // Undoes `join`, and returns the request.
  static Event split(Event& joined) {
    Event request = new_event(kFreeRequested, joined.device, joined.size);
    request.address = joined.address;
    request.requested = joined.requested;
    request.origin = joined.owner;
    joined.action = kFreeCompleted;
    joined.size = 0;
    joined.owner = 0;
    return request;
  }

  [[gnu::cold, gnu::noinline]] void push_waiting_free(int8_t index) {
    Device& device = state_of(index);
    uint64_t address = device.waiting_free();
    if (!address) return;
    Event request = new_event(kFreeRequested, index, device.free.time);
    request.address = address;
    request.requested = device.free.bytes;
    request.origin = device.free.origin;
    device.free_address.store(0, std::memory_order_release);
    if (admit(index, 1)) append(request, 1);
  }

  // Counts the events, and returns whether they can be kept.
  bool admit(int8_t index, int events) {
    Device& device = state_of(index);
    device.seen += events;
    if (!device.dropped && has_room()) [[likely]]
      return true;
    if (index == kNoDevice) return false;
    if (!device.dropped) ++broken_devices_;
    device.dropped += events;
    return false;
  }

  Event& append(const Event& event, int events) {
    Event& written = slot(head_.slots);
    written = event;
    __builtin_prefetch(&slot(head_.slots + 8), 1);  // Otherwise a later lock would wait for this miss.
    head_ = {head_.events + events, head_.slots + 1};
    return written;
  }
};

}  // namespace gpuviz
