// One thread's cache of results, for keys that come in the same order in every training step.
//
// The job runs a lot of other code between two allocations, so a lookup's cost is nearly all cache misses. Entries are
// therefore stored in the order in which they were first seen, and each remembers which one came after it. In a loop,
// a lookup then reads one entry that has already been prefetched, and does not touch the hash table.
#pragma once
#include <algorithm>
#include <cstdint>
#include <vector>

namespace gpuviz {

template <class Value>
class Memo {
 public:
  // The value for a key that is not 0. A new one is value-initialised. It is valid until the next call.
  Value& operator[](uint64_t key) {
    if (key != last_key_) {
      last_ = entries_[expected_].key == key ? expected_ : look_up(key);
      last_key_ = key;
      expected_ = entries_[last_].next;
      __builtin_prefetch(&entries_[expected_]);
    }
    return entries_[last_].value;
  }

 private:
  static constexpr size_t kMaxEntries = 1 << 17;
  struct Entry {
    uint64_t key = 0;
    uint32_t next = 0;
    Value value{};
  };

  uint64_t last_key_ = 0;
  uint32_t last_ = 0, expected_ = 0;
  std::vector<Entry> entries_{1};  // The first entry matches no key.
  // Positions in `entries_`, with 0 for an empty slot. A std::unordered_map would fragment the job's heap (stacks.h).
  std::vector<uint32_t> index_;

  uint32_t& slot_of(uint64_t key) {
    for (size_t at = key * 0x9E3779B97F4A7C15ull >> 32;; ++at)
      if (uint32_t& slot = index_[at & (index_.size() - 1)]; !slot || entries_[slot].key == key) return slot;
  }

  __attribute__((noinline)) uint32_t look_up(uint64_t key) {
    if (entries_.size() == kMaxEntries) *this = Memo();
    if (index_.size() < 2 * entries_.size()) {
      index_.assign(std::max<size_t>(1024, 2 * index_.size()), 0);
      for (uint32_t i = 1; i < entries_.size(); ++i) slot_of(entries_[i].key) = i;
    }
    uint32_t& slot = slot_of(key);
    if (!slot) {
      slot = entries_.size();
      entries_.push_back({key});
    }
    entries_[last_].next = slot;
    return slot;
  }
};

inline uint64_t mix(uint64_t a, uint64_t b) {
  uint64_t product = (a ^ a >> 31) * 0x9E3779B97F4A7C15ull;
  return ((product ^ product >> 29) + b) * 0xBF58476D1CE4E5B9ull | 1;
}

}  // namespace gpuviz
