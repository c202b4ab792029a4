// A mirror of one device's allocator. Fed the trace, it recovers true block sizes and keeps the history.
#pragma once
#include <algorithm>
#include <limits>
#include <map>
#include <utility>
#include <vector>

#include "address_index.h"
#include "event.h"
#include "policy.h"

namespace gpuviz {

constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

struct Block {
  uint64_t address;
  int64_t size, requested;
  int64_t allocated_at;  // 0 if it is older than the recording
  int64_t free_requested_at, freed_at;
  uint32_t owner, origin;
};

// A segment, or one contiguous mapped run of an expandable one, for as long as it kept this shape.
struct Span {
  uint64_t address;
  int64_t size, start, end;
  uint32_t origin, expandable;
};

struct Level {
  int64_t time, allocated, reserved;
};
struct Delta {
  int64_t time, bytes;
  uint32_t owner;
};

class Replay {
 public:
  explicit Replay(int device) : device_(device) {}

  std::vector<Block> blocks;
  std::vector<Span> spans;
  std::vector<Level> levels;
  std::vector<Delta> deltas;
  int64_t events = 0, allocated = 0, now = 0;
  int64_t verified_at = 0;  // When the totals last matched the allocator's counters.
  bool drifted = false;
  Level peak{0, -1, 0};  // Its `reserved` is the highest ever, not the value at `time`.

  int64_t reserved() const { return segmented() ? reserved_ : allocated; }
  size_t live_blocks() const { return used_.size(); }

  // Applies this device's rows, and completes their time, size, requested and owner in place.
  void feed(Event* rows, size_t count) {
    for (Event* row = rows; row != rows + count; ++row) {
      if (row->device != device_) continue;
      if (row->action == kCheck) check(*row);
      if (row->action >= kCut) continue;
      row->time = tick(row->time);
      ++events;
      apply(*row);
    }
  }

  // Replaces the state with the one that `rows` describe. Blocks that are in both keep their owner and age.
  void restore(const Event* rows, size_t count, int64_t time) {
    tick(time);
    auto old_blocks = std::exchange(used_, {});
    auto old_spans = std::exchange(mapped_, {});
    if (blocks.empty())
      blocks.reserve(2 * count), deltas.reserve(3 * count);  // The chunk's events will need at least this much room.
    for (const Event* row = rows; row != rows + count; ++row) {
      if (row->action == kSegmentAlloc || row->action == kSegmentMap) restore_span(*row, old_spans);
      if (row->action == kAlloc)
        restore_block(*row, row + 1 != rows + count && row[1].action == kFreeRequested, old_blocks);
      if (row->action == kFreeRequested)
        if (Block* block = find(row->address)) request_free(*block, row->time ? row->time : now);
    }
    old_blocks.in_order([&](auto entry) { complete_free(blocks[entry.number]); });
    for (auto [address, index] : old_spans) end_span(spans[index]);
    drifted = false;
    verified_at = now;
    note_level();
  }

  // The shortest trace that rebuilds the present state.
  std::vector<Event> checkpoint() const {
    std::vector<Event> rows;
    auto add = [&](uint8_t action, int64_t time, uint64_t address, int64_t requested, int64_t size, uint32_t owner,
                   uint32_t origin) {
      rows.push_back({time, address, requested, size, owner, origin, 0, int8_t(device_), action, 0, 0});
    };
    for (auto [address, index] : mapped_) {
      const Span& span = spans[index];
      add(span.expandable ? kSegmentMap : kSegmentAlloc, 0, address, span.size, span.size, 0, span.origin);
    }
    used_.in_order([&](auto entry) {
      const Block& block = blocks[entry.number];
      add(kAlloc, block.allocated_at, block.address, block.requested, block.size, block.owner, block.origin);
      if (block.free_requested_at != kNever) add(kFreeRequested, block.free_requested_at, block.address, 0, 0, 0, 0);
    });
    return rows;
  }

  // The same state with no history: what a reader gets from a checkpoint taken at `time`.
  Replay successor(int64_t time) const {
    Replay next(device_);
    auto rows = checkpoint();
    next.restore(rows.data(), rows.size(), std::max(time, now + 1));
    next.splits_ = splits_;
    next.drifted = drifted;
    next.verified_at = verified_at;
    return next;
  }

 private:
  using Index = std::map<uint64_t, size_t>;
  int device_;
  int64_t reserved_ = 0;
  Index mapped_;
  AddressIndex used_;                // Free blocks are not stored: they are the gaps between these.
  std::map<uint32_t, bool> splits_;  // whether the private pool of each origin splits blocks, once known

  bool segmented() const { return device_ >= 0; }

  // Times rise strictly, so that a time names one state.
  int64_t tick(int64_t time) { return now = std::min(std::max(time, now + 1), kNever - 1); }

  void check(const Event& counters) {
    if (counters.requested != allocated || counters.size != reserved()) drifted = true;
    if (!drifted) verified_at = std::max(now, counters.time);
  }

  void apply(Event& row) {
    switch (row.action) {
      case kAlloc:
        if (Block* stale = find(row.address)) release(*stale);
        if (!row.size) row.size = true_size(row);
        add_block(row, now);
        return note_level();
      case kFreeRequested:
      case kFreeCompleted:
        return free(row);
      case kSegmentAlloc:
      case kSegmentMap:
        row.size = row.requested;
        map(row);
        return note_level();
      case kSegmentFree:
      case kSegmentUnmap:
        row.size = row.requested;
        unmap(row.address, row.address + row.size);
        return note_level();
    }
  }

  int64_t true_size(const Event& row) {
    if (!segmented()) return row.requested;
    int64_t rounded = policy::round_request(row.requested, row.divisions);
    const Span* span = span_at(row.address);
    if (!span) return rounded;
    uint64_t end = span->address + span->size;
    if (auto* next = used_.at_or_after(row.address)) end = std::min(end, next->address);
    int64_t available = end - row.address;
    // A MemPool with its own allocator keeps plain segments, and their rule, under expandable_segments.
    bool expandable = row.flags & kExpandable && (span->expandable || !(row.flags & kPrivatePool));
    int64_t taken = policy::bytes_taken(rounded, available, expandable, row.max_split_mib * policy::kMiB);
    if (!(row.flags & kPrivatePool) || taken == available) return taken;
    // No event says that a MemPool has no_split. It is inferred from whether the count of split blocks changed.
    if (!splits_.count(span->origin) && !span->expandable && available == span->size)
      splits_[span->origin] = holes() % 2 != bool(row.flags & kOddHoles);
    auto known = splits_.find(span->origin);
    return known == splits_.end() || known->second ? taken : available;
  }

  // Free blocks that share a plain segment with a used one.
  size_t holes() const {
    size_t count = 0;
    for (auto [address, index] : mapped_) {
      if (spans[index].expandable) continue;
      uint64_t at = address, end = address + spans[index].size;
      for (auto* used = used_.at_or_after(at); used && used->address < end;
           used = used_.at_or_after(used->address + 1)) {
        count += used->address > at;
        at = used->address + blocks[used->number].size;
      }
      count += at > address && at < end;
    }
    return count;
  }

  void free(Event& row) {
    Block* found = find(row.address);
    if (!found) return;
    Block& block = *found;
    row.size = block.size;
    row.requested = block.requested;
    row.owner = block.owner;
    bool was_live = block.free_requested_at == kNever;
    if (row.action == kFreeRequested)
      request_free(block, now);
    else
      release(block);
    if (was_live) note_level();
  }

  Block* find(uint64_t address) {
    auto* found = used_.find(address);
    return found ? &blocks[found->number] : nullptr;
  }

  void add_block(const Event& row, int64_t time) {
    used_.set(row.address, blocks.size());
    blocks.push_back({row.address, row.size, row.requested, time, kNever, kNever, row.owner, row.origin});
    charge(row.owner, row.size);
  }

  void request_free(Block& block, int64_t time) {
    if (block.free_requested_at != kNever) return;
    block.free_requested_at = time;
    charge(block.owner, -block.size);
  }

  void complete_free(Block& block) {
    request_free(block, now);
    block.freed_at = now;
  }

  void release(Block& block) {
    complete_free(block);
    used_.erase(block.address);
  }

  void charge(uint32_t owner, int64_t bytes) {
    allocated += bytes;
    deltas.push_back({now, bytes, owner});
  }

  void note_level() {
    levels.push_back({now, allocated, reserved()});
    if (allocated > peak.allocated) peak = {now, allocated, peak.reserved};
    peak.reserved = std::max(peak.reserved, reserved());
  }

  const Span* span_at(uint64_t address) const {
    auto after = mapped_.upper_bound(address);
    if (after == mapped_.begin()) return nullptr;
    const Span& span = spans[std::prev(after)->second];
    return address - span.address < uint64_t(span.size) ? &span : nullptr;
  }

  void add_span(uint64_t address, int64_t size, uint32_t origin, bool expandable) {
    if (size <= 0 || !mapped_.emplace(address, spans.size()).second) return;
    spans.push_back({address, size, now, kNever, origin, expandable});
    reserved_ += size;
  }

  void end_span(Span& span) {
    span.end = now;
    reserved_ -= span.size;
  }

  void map(const Event& row) {
    uint64_t begin = row.address, end = begin + row.size;
    bool expandable = row.action == kSegmentMap;
    if (expandable) {
      if (auto* left = span_at(begin - 1); left && left->expandable) begin = left->address;
      if (auto* right = span_at(end); right && right->expandable) end = right->address + right->size;
    }
    unmap(begin, end);
    add_span(begin, end - begin, row.origin, expandable);
  }

  void unmap(uint64_t begin, uint64_t end) {
    const Span* first = span_at(begin);
    auto next = mapped_.lower_bound(first ? first->address : begin);
    while (next != mapped_.end() && next->first < end) {
      end_span(spans[next->second]);
      Span cut = spans[next->second];
      next = mapped_.erase(next);
      uint64_t cut_end = cut.address + cut.size;
      if (cut.address < begin) add_span(cut.address, begin - cut.address, cut.origin, cut.expandable);
      if (cut_end > end) add_span(end, cut_end - end, cut.origin, cut.expandable);
    }
  }

  void restore_span(const Event& row, Index& old) {
    auto known = old.find(row.address);
    if (known != old.end() && spans[known->second].size == row.size)
      mapped_.insert(old.extract(known));
    else
      add_span(row.address, row.size, row.origin, row.action == kSegmentMap);
  }

  void restore_block(const Event& row, bool pending, AddressIndex& old) {
    if (used_.find(row.address)) return;
    auto* known = old.find(row.address);
    Block* block = known ? &blocks[known->number] : nullptr;
    if (!block || block->requested != row.requested || (row.owner && row.owner != block->owner) ||
        (block->free_requested_at != kNever && !pending))
      return add_block(row, row.time);
    if (block->size != row.size && block->free_requested_at == kNever) charge(block->owner, row.size - block->size);
    if (const Span* span = span_at(row.address); span && block->size < row.size && row.flags & kPrivatePool)
      splits_[span->origin] = false;
    block->size = row.size;
    used_.set(row.address, known->number);
    old.erase(row.address);
  }
};

}  // namespace gpuviz
