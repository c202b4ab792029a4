// Remembers which line made each autograd node, by its sequence number.
//
// An allocation shows how many nodes were made since the last one, but not where: views and in-place operators
// allocate nothing. Watching every operator tells, at too high a cost to leave on. So operators are watched only
// while such gaps are new; after that a gap between the same two allocations is filled from memory.
#pragma once
#include <atomic>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace gpuviz {

struct Site {
  uint32_t stack = 0, module = 0;
  uint64_t key() const { return uint64_t(stack) << 32 | module; }
};

// Written by the forward thread, read by autograd's.
class ForwardTable {
 public:
  static constexpr uint64_t kNodes = 1 << 18;

  ForwardTable() : slots_(static_cast<Slot*>(calloc(kNodes, sizeof(Slot)))) {  // pages cost nothing until used
    if (!slots_) throw std::bad_alloc();
  }
  ~ForwardTable() { free(slots_); }

  void set(uint64_t node, Site site) {
    Slot& slot = slots_[node % kNodes];
    slot.site.store(site.key(), std::memory_order_relaxed);
    slot.node_after.store(node + 1, std::memory_order_release);
  }

  bool get(uint64_t node, Site& site) const {
    const Slot& slot = slots_[node % kNodes];
    if (slot.node_after.load(std::memory_order_acquire) != node + 1) return false;
    uint64_t key = slot.site.load(std::memory_order_relaxed);
    site = {uint32_t(key >> 32), uint32_t(key)};
    return true;
  }

 private:
  struct Slot { std::atomic<uint64_t> node_after, site; };
  Slot* slots_;
};

// By torch's thread number. A table outlives its thread, whose graph may be run backward later.
class ForwardTables {
 public:
  std::shared_ptr<ForwardTable> create(uint64_t thread) {
    std::lock_guard<std::mutex> guard(lock_);
    for (auto old = tables_.begin(); old != tables_.end() && tables_.size() >= kKept;)
      old = old->second.use_count() == 1 ? tables_.erase(old) : std::next(old);
    return tables_[thread] = std::make_shared<ForwardTable>();
  }

  bool find(uint64_t thread, uint64_t node, Site& site) {
    std::lock_guard<std::mutex> guard(lock_);
    auto table = tables_.find(thread);
    return table != tables_.end() && table->second->get(node, site);
  }

  void clear() {
    std::lock_guard<std::mutex> guard(lock_);
    tables_.clear();
  }

 private:
  static constexpr size_t kKept = 64;
  std::mutex lock_;
  std::map<uint64_t, std::shared_ptr<ForwardTable>> tables_;
};

// One thread's side of it.
class ForwardLines {
 public:
  std::shared_ptr<ForwardTable> table;
  uint64_t next_node = UINT64_MAX;  // unknown until this thread is first seen
  Site last_site;
  bool last_made_nodes = false;

  // An allocation at `site` found the sequence at `node`, past next_node. Returns whether this gap is new.
  bool fill_gap(uint64_t node, Site site) {
    uint64_t count = node - next_node;
    if (count > kLongestGap) {  // a tracer at work, not a model
      for (uint64_t n = node - kLongestGap; n < node; ++n) fill(n, site);
      return false;
    }
    if (gaps_.size() >= kMaxGaps) gaps_.clear();
    uint64_t key = ((last_site.key() * kMix ^ site.key()) * kMix >> 7 ^ count) * kMix;
    auto [gap, added] = gaps_.try_emplace(key);
    gap->second.resize(count, site);
    for (uint64_t i = 0; i < count; ++i) gap->second[i] = fill(next_node + i, gap->second[i]);
    return added;
  }

 private:
  static constexpr uint64_t kLongestGap = 1024, kMaxGaps = 1 << 17, kMix = 0x9E3779B97F4A7C15ull;
  std::unordered_map<uint64_t, std::vector<Site>> gaps_;

  // What was seen of the operator itself wins over a guess.
  Site fill(uint64_t node, Site guess) {
    if (!table->get(node, guess)) table->set(node, guess);
    return guess;
  }
};

}  // namespace gpuviz
