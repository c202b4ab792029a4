// Feeds a recording's requests to the allocator model, and records the peaks, retries and OOMs that result.
#pragma once
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "event.h"
#include "model.h"
#include "replay.h"

namespace gpuviz {

// What is known of the allocator that made the recording.
struct Original {
  bool same_layout = false;  // It shaped segments as the model does, so its first state can be kept.
  Ties ties = kLowestAddress;
  int64_t pressure_above = 0;  // Below this many reserved bytes, only empty_cache() made it release segments.
};

class Simulation {
 public:
  Simulation(const Settings& settings, const Original& original, std::vector<int32_t> lanes)
      : model_(settings, original.ties),
        original_(original),
        lanes_(std::move(lanes)),
        limit_(std::min(settings.process_limit, settings.device_limit)) {}

  std::vector<Level> levels;  // each change of reserved bytes
  int64_t peak_allocated = 0, retries = 0, ooms = 0, last_oom_at = 0;
  int64_t peak_reserved() const { return model_.peak_reserved; }

  // Applies a checkpoint. After the first one, that changes something only if the recording has a gap.
  void restore(const Event* rows, size_t count, int64_t time) {
    const Event* end = rows + count;
    if (just_freed_) request_free(std::exchange(just_freed_, 0));
    recorded_reserved_ = 0;
    for (const Event* row = rows; row != end; ++row)
      if (is_segment(*row)) recorded_reserved_ += row->size;
    if (levels.empty() && original_.same_layout && recorded_reserved_ <= limit_) adopt(rows, end);
    std::unordered_set<uint64_t> held;
    for (const Event* row = rows; row != end; ++row)
      if (row->action == kAlloc) held.insert(row->address);
    for (auto block = blocks_.begin(); block != blocks_.end();)
      block = held.count(block->first) ? std::next(block) : forget(block);
    for (const Event* row = rows; row != end; ++row) {
      if (row->action == kAlloc && !blocks_.count(row->address)) blocks_[row->address] = allocate(*row, time);
      if (row->action == kFreeRequested) request_free(row->address);
    }
    note(time);
  }

  void feed(const Event* rows, size_t count, int device, int64_t until) {
    for (const Event* row = rows; row != rows + count && row->time <= until; ++row)
      if (row->device == device) apply(*row);
  }

  void finish() { settle(kNever); }

 private:
  static constexpr size_t kMostLevels = 1 << 16;
  using Blocks = std::unordered_map<uint64_t, Model::Id>;  // by recorded address; kNone if it is not in the model

  Model model_;
  Original original_;
  std::vector<int32_t> lanes_;  // by origin
  int64_t limit_;
  Blocks blocks_;
  std::unordered_set<uint64_t> pending_;
  uint64_t just_freed_ = 0;  // most frees complete at once, and need not enter `pending_`

  // Segments that the recorded allocator released since its last allocation. The next request shows why it did.
  std::vector<uint64_t> completed_;
  bool released_ = false, under_pressure_ = false;
  uint32_t releaser_ = 0;
  int64_t released_at_ = 0, recorded_reserved_ = 0, reserved_before_release_ = 0;

  Event new_segment_{};
  int64_t segments_made_ = 0, last_rank_ = 0, rises_ = 0;

  static bool is_segment(const Event& row) { return row.action == kSegmentAlloc || row.action == kSegmentMap; }
  int lane(const Event& row) const { return row.origin < lanes_.size() ? lanes_[row.origin] : 0; }

  void apply(const Event& row) {
    if (just_freed_ && (row.action != kFreeCompleted || row.address != just_freed_))
      request_free(std::exchange(just_freed_, 0));
    switch (row.action) {
      case kAlloc:
      case kOom:
        return request(row);
      case kFreeRequested:
        settle(row.time);
        just_freed_ = row.address;
        return;
      case kFreeCompleted:
        if (std::exchange(just_freed_, 0)) return complete_free(row.address);
        return completed_.push_back(row.address);
      case kSegmentFree:
      case kSegmentUnmap:
        return recorded_release(row);
      case kSegmentAlloc:
      case kSegmentMap:
        judge_release(row);
        recorded_reserved_ += row.requested;
        if (row.action == kSegmentAlloc) new_segment_ = row;
    }
  }

  void recorded_release(const Event& row) {
    if (released_ && row.owner != releaser_) settle(row.time);
    if (Model::is_private(lane(row))) {  // The pool's graph or MemPool has been deleted.
      complete_frees();
      model_.release(lane(row));
      note(row.time);
    } else if (!std::exchange(released_, true)) {
      releaser_ = row.owner, released_at_ = row.time, reserved_before_release_ = recorded_reserved_;
    }
    recorded_reserved_ -= row.requested;
  }

  // No event says whether empty_cache() released segments, or the allocator did to make room. The allocator does so
  // only during a request, and only near the limit.
  void judge_release(const Event& request) {
    int64_t wanted = model_.segment_for(request.requested) + request.requested * (request.action == kSegmentMap);
    if (released_ && request.owner == releaser_ && reserved_before_release_ + wanted > original_.pressure_above)
      released_ = false, under_pressure_ = true;
  }

  void settle(int64_t time) {
    complete_frees();
    if (!std::exchange(released_, false)) return;
    synchronise();
    model_.empty_cache();
    note(std::min(time, released_at_));
  }

  void request(const Event& row) {
    if (row.action == kOom) judge_release(row), under_pressure_ |= !released_;
    // When the recorded allocator ran short, it waited for pending frees. The model must see those as still pending.
    if (!std::exchange(under_pressure_, false)) settle(row.time);
    Model::Id id = allocate(row, row.time);
    complete_frees();
    if (row.action == kAlloc) {
      auto [block, added] = blocks_.try_emplace(row.address, id);
      if (Model::Id stale = added ? Model::kNone : std::exchange(block->second, id); stale != Model::kNone)
        model_.complete_free(stale);
      if (!added) pending_.erase(row.address);
    } else if (id != Model::kNone) {
      model_.complete_free(id);  // The request failed, so the program never used this block.
    }
    new_segment_.requested = 0;
  }

  Model::Id allocate(const Event& row, int64_t time) {
    int64_t size = model_.rounded(std::clamp<int64_t>(row.requested, 1, int64_t{1} << 52));
    Model::Id id = model_.take_cached(lane(row), size);
    if (id == Model::kNone) {
      int64_t rank = next_rank(size);
      model_.collect_garbage();
      id = model_.take_new(lane(row), size, rank);
      if (id == Model::kNone && model_.release_oversize(lane(row), size)) id = model_.take_new(lane(row), size, rank);
      if (id == Model::kNone) {
        ++retries;
        synchronise();
        model_.empty_cache();
        id = model_.take_new(lane(row), size, rank);
      }
      if (id == Model::kNone) ++ooms, last_oom_at = time;
      note(time);
    }
    peak_allocated = std::max(peak_allocated, model_.allocated);
    return id;
  }

  // Uses the recorded address if the recorded allocator made the same segment, or else the next address in sequence.
  int64_t next_rank(int64_t size) {
    if (original_.ties != kLowestAddress) return ++segments_made_;
    if (new_segment_.requested != model_.segment_for(size)) return last_rank_ += rises_ >= 0 ? 1 : -1;
    if (last_rank_) rises_ += int64_t(new_segment_.address) > last_rank_ ? 1 : -1;
    return last_rank_ = new_segment_.address;
  }

  void request_free(uint64_t address) {
    auto block = blocks_.find(address);
    if (block == blocks_.end() || block->second == Model::kNone) return;
    model_.request_free(block->second);
    pending_.insert(address);
  }

  Blocks::iterator forget(Blocks::iterator block) {
    if (block->second != Model::kNone) model_.complete_free(block->second);
    if (!pending_.empty()) pending_.erase(block->first);
    return blocks_.erase(block);
  }

  void complete_free(uint64_t address) {
    if (auto block = blocks_.find(address); block != blocks_.end()) forget(block);
  }

  void complete_frees() {
    for (uint64_t address : completed_) complete_free(address);
    completed_.clear();
  }

  void synchronise() {
    for (uint64_t address : pending_) model_.complete_free(std::exchange(blocks_[address], Model::kNone));
    pending_.clear();
  }

  void note(int64_t time) {
    if (!levels.empty() && levels.back().reserved == model_.reserved) return;
    if (levels.size() == kMostLevels) {
      for (size_t i = 0; i < kMostLevels / 2; ++i)
        levels[i] = {levels[2 * i].time, 0, std::max(levels[2 * i].reserved, levels[2 * i + 1].reserved)};
      levels.resize(kMostLevels / 2);
    }
    levels.push_back({time, model_.allocated, model_.reserved});
  }

  // A checkpoint lists segments, then blocks, each in address order.
  void adopt(const Event* rows, const Event* end) {
    const Event* block = std::find_if_not(rows, end, is_segment);
    for (const Event* segment = rows; segment != end && is_segment(*segment); ++segment) {
      const Event* first = block;
      while (block != end && (block->action != kAlloc || block->address < segment->address + segment->size)) ++block;
      bool expandable = segment->action == kSegmentMap, small = segment->size == 2 * policy::kMiB;
      if (expandable)
        small = first != block ? first->size <= policy::kLargestSmall
                               : segment->size % model_.segment_for(2 * policy::kMiB);
      last_rank_ = original_.ties == kLowestAddress ? segment->address : ++segments_made_;
      Model::Id rest =
          model_.adopt_segment(lane(*segment), small, expandable, segment->address, segment->size, last_rank_);
      for (; first != block; ++first)
        if (first->action == kAlloc && !blocks_.count(first->address))
          blocks_[first->address] = model_.adopt_block(rest, first->address, first->size);
      model_.adopt_rest(rest);
    }
    for (const Event* row = rows; row != end; ++row)
      if (row->action == kFreeRequested) request_free(row->address);
    peak_allocated = model_.allocated;
  }
};

}  // namespace gpuviz
