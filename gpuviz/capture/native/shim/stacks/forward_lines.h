// Remembers which line made each autograd node, by its sequence number.
//
// An allocation shows how many nodes were made since the last one, but not where: views and in-place operators
// allocate nothing. Watching every operator tells, at too high a cost to leave on. So operators are watched only
// while such gaps are new; after that a gap between the same two allocations is filled from memory.
#pragma once
#include <sys/mman.h>

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "../memo.h"

namespace gpuviz {

struct Site {
  uint32_t stack = 0, module = 0;
  uint64_t key() const { return uint64_t(stack) << 32 | module; }
};

// The forward thread writes it, and autograd's threads read it.
class ForwardTable {
 public:
  static constexpr uint64_t kNodes = 1 << 18;  // A node that is this much older than the newest has lost its line.

  // Mapped pages cost nothing until they are used, and go back to the system. calloc promises neither.
  ForwardTable() {
    void* pages = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    madvise(pages, kBytes, MADV_NOHUGEPAGE);
    slots_ = static_cast<Slot*>(pages);
  }
  ForwardTable(const ForwardTable&) = delete;
  ~ForwardTable() { munmap(slots_, kBytes); }

  // Each thread numbers its nodes from 0, so this is how much of the table can have been written.
  uint64_t nodes_used() const { return std::min(last_node_.load(std::memory_order_relaxed) + 1, kNodes); }

  void set(uint64_t node, Site site) {
    Slot& slot = slots_[node % kNodes];
    slot.site.store(site.key(), std::memory_order_relaxed);
    slot.node_after.store(node + 1, std::memory_order_release);
    last_node_.store(node, std::memory_order_relaxed);
    __builtin_prefetch(&slots_[(node + 12) % kNodes], 1);
  }

  void forget(uint64_t node) { slots_[node % kNodes].node_after.store(0, std::memory_order_release); }

  // A backward pass reads nodes in descending order, and another core wrote them.
  void prefetch_before(uint64_t node) const { __builtin_prefetch(&slots_[(node - 8) % kNodes]); }

  bool get(uint64_t node, Site& site) const {
    const Slot& slot = slots_[node % kNodes];
    if (slot.node_after.load(std::memory_order_acquire) != node + 1) return false;
    uint64_t key = slot.site.load(std::memory_order_relaxed);
    site = {uint32_t(key >> 32), uint32_t(key)};
    return true;
  }

 private:
  struct Slot {
    std::atomic<uint64_t> node_after, site;
  };
  static constexpr size_t kBytes = kNodes * sizeof(Slot);
  Slot* slots_;
  alignas(64) std::atomic<uint64_t> last_node_{0};  // Apart from `slots_`, which other cores read.
};

// One table for each of torch's thread numbers. A table outlives its thread, whose graph may be run backward later.
class ForwardTables {
 public:
  std::shared_ptr<ForwardTable> create(uint64_t thread) {
    std::lock_guard<std::mutex> guard(lock_);
    auto table = std::make_shared<ForwardTable>();
    tables_[thread] = table;
    return table;
  }

  // Only the threads that ended last keep their tables, up to two full tables' worth of nodes in all.
  void thread_ended(uint64_t thread) {
    std::lock_guard<std::mutex> guard(lock_);
    auto table = tables_.find(thread);
    if (table == tables_.end()) return;
    ended_.push_back({thread, table->second->nodes_used()});
    ended_nodes_ += ended_.back().nodes;
    while (ended_.size() > kMostEnded || ended_nodes_ > kMostNodesOfEnded) {
      tables_.erase(ended_.front().thread);
      ended_nodes_ -= ended_.front().nodes;
      ended_.pop_front();
    }
  }

  [[gnu::cold, gnu::noinline]] std::shared_ptr<ForwardTable> find(uint64_t thread) {
    std::lock_guard<std::mutex> guard(lock_);
    auto table = tables_.find(thread);
    return table == tables_.end() ? nullptr : table->second;
  }

  void clear() {
    std::lock_guard<std::mutex> guard(lock_);
    tables_.clear();
    ended_.clear();
    ended_nodes_ = 0;
  }

 private:
  static constexpr uint64_t kMostEnded = 64, kMostNodesOfEnded = 2 * ForwardTable::kNodes;
  std::mutex lock_;
  std::map<uint64_t, std::shared_ptr<ForwardTable>> tables_;
  struct Ended {
    uint64_t thread, nodes;
  };
  std::deque<Ended> ended_;
  uint64_t ended_nodes_ = 0;
};

// Looks up forward lines for a thread that runs backward passes.
class BackwardLines {
 public:
  Site find(ForwardTables& tables, uint64_t thread, uint64_t node) {
    if (!table_ || thread != thread_) {
      table_ = tables.find(thread);
      thread_ = thread;
    }
    Site site;
    if (!table_) return site;
    table_->get(node, site);
    table_->prefetch_before(node);
    return site;
  }

 private:
  uint64_t thread_ = 0;
  std::shared_ptr<ForwardTable> table_;
};

// Fills the table of a thread that runs forward passes.
class ForwardLines {
 public:
  std::shared_ptr<ForwardTable> table;
  uint64_t next_node = UINT64_MAX;  // It is unknown until this thread is first seen.
  Site last_site;
  bool last_made_nodes = false;

  // An allocation at `site` found the sequence at `node`, past next_node. Returns whether this gap is new.
  bool fill_gap(uint64_t node, Site site) {
    uint64_t count = node - next_node;
    if (count > kLongestGap) [[unlikely]] {  // Only a tracer makes this many nodes without allocating.
      for (uint64_t n = node - kLongestGap; n < node; ++n) fill(n, site);
      return false;
    }
    if (sites_.size() > kMaxSites) forget_gaps();
    uint32_t& first = gaps_[mix(mix(last_site.key(), site.key()), count)];
    bool added = !first;
    if (added) first = add_gap(count, site);
    for (uint64_t i = 0; i < count; ++i) sites_[first + i] = fill(next_node + i, sites_[first + i]);
    __builtin_prefetch(sites_.data() + first + count + 4);
    return added;
  }

 private:
  static constexpr uint64_t kLongestGap = 1024, kMaxSites = 1 << 19;
  Memo<uint32_t> gaps_;  // Where each gap's lines begin in `sites_`, or 0 for a new gap.
  std::vector<Site> sites_{1};

  [[gnu::cold, gnu::noinline]] void forget_gaps() {
    gaps_ = {};
    sites_.resize(1);
  }

  [[gnu::cold, gnu::noinline]] uint32_t add_gap(uint64_t count, Site guess) {
    sites_.resize(sites_.size() + count, guess);
    return sites_.size() - count;
  }

  // If the operator itself was seen, its line wins over the guess.
  Site fill(uint64_t node, Site guess) {
    if (!table->get(node, guess)) table->set(node, guess);
    return guess;
  }
};

}  // namespace gpuviz
