// Sixteen threads fill a small ring while a reader drains it. Every event must arrive in order or be counted as dropped.
#include <cstdio>
#include <thread>
#include <vector>

#include "capture/native/shim/transport/ring.h"

using namespace gpuviz;

int main() {
  constexpr int kThreads = 16, kEach = 5000, kDevices = 3;
  static Ring ring(2048);
  ring.allocate();
  std::atomic<int> running{kThreads};
  std::vector<std::thread> writers;
  for (uint32_t id = 0; id < kThreads; ++id)
    writers.emplace_back([&, id] {
      for (int64_t n = 1; n <= kEach; ++n) {
        ring.push({n, 0, 0, 0, id, 0, 0, int8_t(id % kDevices), kAlloc, 0, 0});
        if (n % 64 == 0) sched_yield();
      }
      --running;
    });

  int64_t accounted = 0, last[kThreads] = {};
  bool ordered = true;
  std::vector<Event> events;
  for (int quiet_rounds = 0; quiet_rounds < 2; quiet_rounds += !running) {
    for (int8_t device = 0; device < kDevices; ++device) {
      if (ring.broken()) ring.push_cut({0, 0, 0, 0, 0, 0, 0, device, kCut, 0, 0});
      ring.push_check({0, 0, 0, 0, 0, 0, 0, device, kCheck, 0, 0}, ring.seen(device));
    }
    uint64_t from = ring.tail(), to = ring.head();
    events.resize(to - from);
    ring.copy(from, to, events.data());
    ring.release(to);
    for (const Event& event : events) {
      accounted += event.action == kCut ? event.requested : event.action == kAlloc;
      if (event.action == kAlloc) ordered &= event.time > last[event.owner], last[event.owner] = event.time;
    }
    if (ring.broken()) quiet_rounds = 0;
  }
  for (auto& writer : writers) writer.join();
  printf("%s\n", ordered && accounted == kThreads * kEach ? "sound" : "broken");
}
