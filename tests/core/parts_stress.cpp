// The tracker's small parts that need no torch, each against a plain model and, where it is shared, from many threads.
// The arguments are builds of caller.c. The first is bound lazily, and has a name that `Import` looks for.
#include "capture/native/shim/transport/journal.h"  // Python.h must come first

#include <functional>
#include <random>
#include <set>
#include <thread>
#include <unordered_map>

#include "capture/native/shim/memo.h"
#include "capture/native/shim/redirect.h"
#include "capture/native/shim/stacks/walkers.h"
#include "capture/native/shim/timing/exposed.h"
#include "capture/native/shim/timing/imports.h"
#include "capture/native/shim/transport/origins.h"
#include "expect.h"

using namespace gpuviz;

namespace {

constexpr int kThreads = 4;

// Runs `work` on several threads, and `meanwhile` on this one until they have all ended, and then once more.
void together(std::function<void(int)> work, std::function<void()> meanwhile) {
  std::atomic<int> running{kThreads};
  std::vector<std::jthread> threads;
  for (int id = 0; id < kThreads; ++id)
    threads.emplace_back([&, id] {
      work(id);
      --running;
    });
  while (running) {
    meanwhile();
    std::this_thread::yield();
  }
  meanwhile();
}

void memo_keeps_values_until_it_is_full() {
  std::mt19937_64 random(1);
  Memo<uint64_t> memo;
  std::unordered_map<uint64_t, uint64_t> model;
  for (uint64_t turn = 1; turn < 60'000; ++turn) {  // Most keys come in the order of a loop, and some at random.
    uint64_t key = 1 + (random() % 8 ? turn % 700 : random() % 5000);
    EXPECT(memo[key] == model[key]);
    memo[key] = turn;
    model[key] = turn;
  }
  for (uint64_t key = 1 << 20; key < (1 << 20) + 140'000; ++key) {
    EXPECT(memo[key] == 0);
    memo[key] = key;
    EXPECT(memo[key] == key);
  }
  EXPECT(memo[1] == 0);
}

void text_is_escaped() {
  std::string out;
  for (uint32_t character : {0x61, 0x22, 0x5C, 0, 0xE9, 0xDC80, 0x1F600, 0x10FFFF}) append_escaped(out, character);
  EXPECT(out == R"(a\u0022\u005c\u0000\u00e9\udc80\ud83d\ude00\udbff\udfff)");
}

void journal_passes_each_row_once_and_in_order() {
  constexpr int kEach = 2000;
  Journal journal;
  int next[kThreads] = {};
  together(
      [&](int id) {
        for (int n = 0; n < kEach; ++n) journal.add("t", id, n);
      },
      [&] {
        std::string rows = journal.unread();
        for (size_t at = 0; at < rows.size(); at = rows.find("],", at) + 2) {
          int id = -1, n = -1;
          EXPECT(sscanf(rows.substr(at, 20).c_str(), "[\"t\",%d,%d]", &id, &n) == 2 && n == next[id]);
          ++next[id];
        }
        journal.release(rows.size());
      });
  EXPECT(std::ranges::count(next, kEach) == kThreads && journal.unread(SIZE_MAX).empty());
  for (int row = 0; row < 40; ++row) journal.add_row(std::string(1 << 20, '0'));
  EXPECT(journal.dropped == 8);
}

void origins_are_numbered_once() {
  Journal journal;
  Origins origins(journal);
  std::set<uint32_t> seen[kThreads];
  together(
      [&](int id) {
        ThreadOrigin own(origins);
        for (uint64_t n = 0; n < 3000; ++n) seen[id].insert(own.on(n / 3 % 5, {0, n / 7 % 2}));
      },
      [&] { journal.release(journal.unread().size()); });
  std::set<uint32_t> all;
  for (auto& each : seen) all.merge(each);
  EXPECT(all.size() == 10 * kThreads && *all.rbegin() == all.size());
}

void walkers_come_and_go_while_they_are_waited_for() {
  Walkers walkers;
  together(
      [&](int) {
        for (int n = 0; n < 1000; ++n) *walkers.new_flag() = n % 2;
      },
      [&] { walkers.wait_for_all(); });
}

void exposed_time_is_that_of_counting_each_tick() {
  std::mt19937 random(2);
  for (int round = 0; round < 500; ++round) {
    ExposedTime exposed;
    std::vector<Interval> stalls;
    bool running[150] = {}, stalled[150] = {};
    for (int n = random() % 8; n > 0; --n) {
      int64_t start = random() % 120, end = start + random() % 30;
      bool is_call = random() % 2, blocks = random() % 4 == 0;
      if (is_call)
        exposed.add({start, end, 0, blocks});
      else
        stalls.push_back({start, end});
      if (is_call) std::fill(running + start, running + end, true);
      if (!is_call || blocks) std::fill(stalled + start, stalled + end, true);
    }
    int64_t expected = 0;
    for (int tick = 20; tick < 100; ++tick) expected += running[tick] && stalled[tick];
    EXPECT(exposed.of({20, 100}, 0, stalls) == expected);
  }
}

pid_t other_parent() noexcept { return -7; }

// Other threads call through the entry while it is being changed.
void calls_follow(int (*ask)(), std::function<void(bool)> set) {
  for (bool on : {true, true, false, false}) {
    set(on);
    EXPECT(ask() == (on ? other_parent() : getppid()));
  }
  bool on = false;
  together(
      [&](int) {
        for (int n = 0; n < 3000; ++n) {
          int answer = ask();
          EXPECT(answer == other_parent() || answer == getppid());
        }
      },
      [&] {
        on = !on;
        set(on);
      });
  set(false);
}

void imports_are_redirected_and_restored(std::string_view path, bool is_lazy) {
  void* library = dlopen(path.data(), RTLD_LAZY);
  EXPECT(library);
  auto ask = reinterpret_cast<int (*)()>(dlsym(library, "ask_for_parent"));
  std::string_view file = path.substr(path.rfind('/') + 1);
  EXPECT(ImportSearch::find("getppid", {file}).size() == 1 && ImportSearch::find("getppi", {file}).empty());
  if (is_lazy) {
    Import import("getppid", reinterpret_cast<void*>(other_parent));
    import.find();
    EXPECT(import.redirect() && ask() == getppid());  // The loader had yet to fill the entry.
    EXPECT(!import.redirect() && import.redirect());  // That call was missed, and none since.
    calls_follow(ask, [&](bool on) {
      if (on)
        import.redirect();
      else
        import.restore();
    });
  }
  Redirect redirect = Redirect::to<other_parent>("getppid", {file});
  calls_follow(ask, [&](bool on) { EXPECT(redirect.set(on)); });
}

}  // namespace

int main(int count, char** arguments) {
  memo_keeps_values_until_it_is_full();
  text_is_escaped();
  journal_passes_each_row_once_and_in_order();
  origins_are_numbered_once();
  walkers_come_and_go_while_they_are_waited_for();
  exposed_time_is_that_of_counting_each_tick();
  for (int index = 1; index < count; ++index) imports_are_redirected_and_restored(arguments[index], index == 1);
  puts("sound");
}
