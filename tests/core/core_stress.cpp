// Feeds the core random events, sensible and not, from several threads that each have their own replay and model.
#include <cstdio>
#include <random>
#include <thread>

#include "core/batches.h"
#include "core/binning.h"
#include "core/simulation.h"
#include "core/input_checks.h"

using namespace gpuviz;

static bool stress(unsigned seed) {
  std::mt19937 random(seed);
  std::vector<Event> events(4000);
  int64_t time = 0;
  for (Event& event : events) {
    int64_t size = random() % 2 ? random() % 4096 : (random() % 64) << 20;
    uint8_t action = random() % 4 ? random() % 3 : random() % 10;
    event = {time += random() % 5,
             (random() % 200) << 19,
             size,
             0,
             uint32_t(random() % 9),
             uint32_t(random() % 6),
             0,
             0,
             action,
             0,
             0};
  }
  Settings settings;
  settings.expandable = seed & 1;
  settings.max_split = seed & 2 ? 32 * policy::kMiB : kUnlimited;
  settings.collect_above = seed & 4 ? 0.5 : 0;
  (seed & 8 ? settings.device_limit : settings.process_limit) = 900 * policy::kMiB;

  Replay replay(0);
  replay.feed(events.data(), events.size() / 2);
  auto state = replay.checkpoint();
  auto stored = to_columns(state.data(), state.size(), 1);
  std::vector<const uint8_t*> columns{stored.data()};
  for (size_t width : kStoredWidths) columns.push_back(columns.back() + width * state.size());
  state = from_columns(columns.data(), state.size(), 1);
  Simulation simulation(settings, {bool(seed & 16), Ties(seed % 3), 0}, {0, 2, 3, 4});
  simulation.restore(state.data(), state.size(), replay.now);
  replay = replay.successor(0);
  replay.feed(events.data() + events.size() / 2, events.size() / 2);
  simulation.feed(events.data(), events.size(), 0, kNever);
  simulation.restore(state.data(), state.size(), replay.now);
  simulation.finish();

  auto samples = sample(replay.levels, 0, replay.now, 50);
  auto changed = changes(replay.deltas, samples.data(), samples.size());
  int32_t groups[] = {0, 1, 2, 1};
  stack(changed.data(), changed.size(), groups, 4, samples.size(), 2);
  survey(events.data(), events.size());
  auto bytes = to_columns(events.data(), events.size(), 1000);
  for (size_t at = 0; at + 64 < bytes.size(); at += 997) PickleVetter(&bytes[at], 64).run(), vet_json(&bytes[at], 64);
  // A process's limit is checked before the last page is rounded up.
  return simulation.peak_reserved() <= (900 + 20) * policy::kMiB &&
         simulation.peak_allocated <= simulation.peak_reserved();
}

// Grows and empties several times, so that runs are split and dropped.
static bool index_agrees_with_std_map(unsigned seed) {
  std::mt19937 random(seed);
  AddressIndex index;
  std::map<uint64_t, size_t> expected;
  for (size_t step = 0; step < 24000; ++step) {
    uint64_t address = random() % 3000;
    auto next = expected.lower_bound(address);
    auto* found = index.at_or_after(address);
    if (next == expected.end() ? found != nullptr
                               : !found || found->address != next->first || found->number != next->second)
      return false;
    if (step / 3000 % 2 == 0)
      index.set(address, step), expected[address] = step;
    else
      address = found ? found->address : address, index.erase(address), expected.erase(address);
  }
  return index.size() == expected.size();
}

int main() {
  bool sound[4] = {true, true, true, true};
  std::vector<std::thread> threads;
  for (unsigned id = 0; id < 4; ++id)
    threads.emplace_back([&, id] {
      for (unsigned seed = id; seed < 64; seed += 4) sound[id] &= stress(seed);
      sound[id] &= index_agrees_with_std_map(id);
    });
  for (auto& thread : threads) thread.join();
  printf("%s\n", sound[0] && sound[1] && sound[2] && sound[3] ? "sound" : "broken");
}
