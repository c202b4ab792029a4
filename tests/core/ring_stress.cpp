// Sixteen threads fill a small ring while a reader drains it. Every event must arrive in order or be counted as
// dropped.
#include <cstdio>
#include <thread>
#include <vector>

#include "capture/native/shim/transport/ring.h"

using namespace gpuviz;

constexpr int kThreads = 16, kRounds = 2000, kDevices = 3;
Ring ring(2048);

// It stands for an allocator, whose lock orders its events. Their times count up, and their other fields follow from
// that.
struct Device {
  std::mutex lock;
  int64_t events = 0;

  Event next(uint8_t action, int8_t index, uint64_t address) {
    ++events;
    Event event = new_event(action, index, events);
    event.address = address;
    event.origin = events * 8 + action;
    return event;
  }
} devices[kDevices];

// Every third free is held up, as by another stream, while other threads use the device.
void allocate_and_free(int8_t index, uint64_t address, bool held_up) {
  Device& device = devices[index];
  std::unique_lock<std::mutex> guard(device.lock);
  ring.push(device.next(kAlloc, index, address));
  ring.request_free(device.next(kFreeRequested, index, address));
  if (held_up) {
    guard.unlock();
    std::this_thread::yield();
    guard.lock();
  }
  ring.complete_free(device.next(kFreeCompleted, index, address));
}

int main() {
  ring.allocate();
  std::atomic<int> running{kThreads};
  std::vector<std::thread> writers;
  for (int id = 0; id < kThreads; ++id)
    writers.emplace_back([&running, id] {
      for (int round = 0; round < kRounds; ++round) allocate_and_free(id % kDevices, id + 1, round % 3 == 0);
      --running;
    });

  int64_t accounted[kDevices] = {};
  bool sound = true;
  std::vector<Event> events(257);  // An odd size often ends in the middle of a free.
  for (int quiet_rounds = 0; quiet_rounds < 2;) {
    bool writers_ended = !running;
    for (int8_t index = 0; index < kDevices; ++index) {
      if (ring.broken() || !accounted[index]) {
        std::lock_guard<std::mutex> guard(devices[index].lock);
        ring.push_cut(new_event(kCut, index, 0));
      }
      ring.push_check(new_event(kCheck, index, 0), ring.seen(index));
    }
    for (uint64_t head = ring.head(); ring.released() < head;) {
      Ring::Cursor from = ring.tail(), to = ring.copy(from, std::min(head, from.events + events.size()), events.data());
      ring.release(to);
      for (size_t i = 0; i < to.events - from.events; ++i) {
        const Event& event = events[i];
        int64_t& count = accounted[event.device];
        if (event.action == kCut) count += event.requested;
        if (event.action >= kCut) continue;
        ++count;
        sound &= event.time == count && event.origin == count * 8 + event.action && !event.size && !event.owner;
      }
    }
    quiet_rounds = writers_ended && !ring.broken() ? quiet_rounds + 1 : 0;
  }
  for (auto& writer : writers) writer.join();
  for (int index = 0; index < kDevices; ++index) sound &= accounted[index] == devices[index].events;
  printf("%s\n", sound ? "sound" : "broken");
}
