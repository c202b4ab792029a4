// NCCL's threads report launches and channels at once, while one reader takes them, stalls, and keeps one for good.
#include <thread>

#include "../../gpuviz/capture/collectives/shim/nccl/launches.h"
#include "expect.h"

using namespace gpuviz::nccl;

constexpr int kThreads = 4, kEach = 6000, kChannels = 3;
Launches launches;

int main() {
  Launched made{.task = {}, .channels = kChannels, .needs_row = true};
  uint64_t hung = launches.add(made);
  Launch* kept = launches.take().at(0);
  std::atomic<int> running{kThreads};
  std::vector<std::thread> threads;
  for (int thread = 0; thread < kThreads; ++thread)
    threads.emplace_back([&, thread, own = made]() mutable {
      for (int64_t n = 1; n <= kEach; ++n) {
        own.token = thread, own.time = n;
        uint64_t serial = launches.add(own);
        for (int channel = 0; channel < kChannels; ++channel) launches.channel_starts(serial, n + channel, n + 100);
        for (int channel = 0; channel < kChannels; ++channel) launches.channel_stops(serial, n + 10 + channel, n + 100);
      }
      --running;
    });
  while (running && !launches.dropped) std::this_thread::yield();  // The writers go on when every slot is taken.
  int64_t read = 0, latest[kThreads] = {};
  for (bool is_last = false; !is_last; std::this_thread::yield()) {
    is_last = !running;
    for (Launch* launch : launches.take()) {
      while (launch->stopped < kChannels) std::this_thread::yield();
      int64_t n = launch->time;
      EXPECT(n > latest[launch->token] && launch->first == n && launch->last == n + 12 && launch->host_ahead == 88);
      latest[launch->token] = n, ++read;
      uint64_t serial = launch->serial;
      Launches::release(*launch);
      launches.channel_stops(serial, INT32_MAX, 0);  // A report that comes after the release is ignored.
    }
  }
  for (auto& thread : threads) thread.join();
  EXPECT(launches.dropped > 0 && read + launches.dropped == kThreads * kEach);
  EXPECT(kept->serial == hung && kept->started == 0);
  puts("sound");
}
