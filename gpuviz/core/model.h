// A model of PyTorch's caching allocator. Replay repeats what the allocator did, while this predicts what it would do.
#pragma once
#include <array>
#include <limits>
#include <map>
#include <tuple>
#include <vector>

#include "policy.h"

namespace gpuviz {

constexpr int64_t kUnlimited = int64_t{1} << 60;

// Which of two equal holes is taken. It depends on the version of torch.
enum Ties { kLowestAddress, kOldestBlock, kOldestSegment };

struct Settings {
  bool expandable = false;
  int64_t max_split = kUnlimited, max_non_split_rounding = 20 * policy::kMiB, large_segment = 20 * policy::kMiB;
  std::array<int, 16> divisions{};  // for each power of two from 1 MiB
  double collect_above = 0;         // a share of process_limit
  int64_t process_limit = kUnlimited, device_limit = kUnlimited;
};

class Model {
 public:
  using Id = int32_t;
  static constexpr Id kNone = -1;

  Model(const Settings& settings, Ties ties) : settings_(settings), ties_(ties) {}

  int64_t allocated = 0, reserved = 0, peak_reserved = 0;

  // A lane is one stream in one pool; odd ones are in a private pool.
  static bool is_private(int lane) { return lane & 1; }

  int64_t rounded(int64_t requested) const {
    int power = 63 - __builtin_clzll(std::max<int64_t>(requested, 1));
    return policy::round_request(requested, settings_.divisions[std::clamp(power - 20, 0, 15)]);
  }

  int64_t segment_for(int64_t size) const { return policy::segment_size(size, settings_.large_segment); }

  Id take_cached(int lane, int64_t size) {
    int number = pool_of(lane, size);
    large_searches_ += size > policy::kLargestSmall && !is_private(lane);
    auto& free = pools_[number].free;
    auto fit = std::lower_bound(free.begin(), free.end(), Hole{size, INT64_MIN, 0, 0});
    if (fit == free.end()) return kNone;
    // A free block that can be expanded is saved for a request that fits nowhere else.
    if (settings_.expandable)
      while (fit + 1 != free.end() && reach(fit[1].id) < reach(fit->id)) ++fit;
    int64_t too_large = size < settings_.max_split ? settings_.max_split : size + settings_.max_non_split_rounding;
    if (fit->size >= too_large) return kNone;
    Id id = fit->id;
    free.erase(fit);
    return use(id, size);
  }

  // `rank` orders a new segment among others, for ties between equal holes.
  Id take_new(int lane, int64_t size, int64_t rank) {
    int64_t segment = segment_for(size);
    if (reserved + segment > settings_.process_limit) return kNone;
    if (settings_.expandable) return grow(pool_of(lane, size), size);
    if (!reserve(segment)) return kNone;
    return use(born(make({0, segment, rank, pool_of(lane, size), kFree, false})), size);
  }

  void request_free(Id id) {
    if (pieces_[id].state == kLive) allocated -= pieces_[id].size;
    pieces_[id].state = kPending;
  }

  void complete_free(Id id) {
    request_free(id);
    pieces_[id].state = kFree;
    list(coalesce(id));
  }

  // Releases unused segments that are older than average, until reserved memory is under the threshold.
  void collect_garbage() {
    int64_t threshold = settings_.collect_above * settings_.process_limit;
    if (!settings_.collect_above || settings_.process_limit == kUnlimited || reserved <= threshold) return;
    std::vector<Id> idle;
    double total_age = 0;
    auto age = [&](Id id) { return large_searches_ - pieces_[id].listed_at; };
    for (size_t number = 0; number < pools_.size(); number += 4)
      for (const Hole& hole : pools_[number].free)
        if (is_whole(hole.id)) idle.push_back(hole.id), total_age += age(hole.id);
    while (reserved > threshold && !idle.empty()) {
      double mean = total_age / idle.size();
      auto old = std::partition(idle.begin(), idle.end(), [&](Id id) { return age(id) < mean; });
      if (old == idle.end()) return;
      for (auto id = old; id != idle.end(); ++id) total_age -= age(*id), drop(*id);
      idle.erase(old, idle.end());
    }
  }

  // With max_split_size, a failed request first releases just enough oversize segments. Returns whether it could.
  bool release_oversize(int lane, int64_t size) {
    if (settings_.max_split == kUnlimited) return false;
    int64_t wanted = std::max(size, settings_.max_split);
    std::vector<Hole> holes = pools_[pool_of(lane, size)].free;
    auto fit = std::lower_bound(holes.begin(), holes.end(), Hole{wanted, INT64_MIN, 0, 0});
    if (fit != holes.end() && is_whole(fit->id)) return drop(fit->id), true;
    while (fit != holes.begin() && wanted > 0 && (--fit)->size >= settings_.max_split)
      if (is_whole(fit->id)) wanted -= fit->size, drop(fit->id);
    return wanted <= 0;
  }

  void empty_cache() {
    for (int lane = 0; size_t(lane) * 2 < pools_.size(); lane += 2) release(lane);
  }

  void release(int lane) {
    for (int64_t size : {policy::kMinBlock, kUnlimited})
      for (const Hole& hole : std::vector<Hole>(pools_[pool_of(lane, size)].free)) {
        if (pieces_[hole.id].expandable)
          unmap(hole.id);
        else if (is_whole(hole.id))
          drop(hole.id);
      }
  }

  // These set up the state at which a recording began. Add segments in address order, then each one's blocks.
  Id adopt_segment(int lane, bool small, bool expandable, int64_t address, int64_t size, int64_t rank) {
    int number = pool_of(lane, small ? policy::kMinBlock : kUnlimited);
    peak_reserved = reserved += size;
    if (!expandable) return make({address, size, rank, number, kFree, false});
    auto& unmapped = pools_[number].unmapped;
    Id id = unmapped.empty() ? make({address, kAddressSpace, 0, number, kUnmapped, true}) : unmapped.rbegin()->second;
    if (address < pieces_[id].address || address + size >= pieces_[id].address + pieces_[id].size)
      return make({address, size, rank, number, kFree, false});
    if (address > pieces_[id].address) id = split(id, address - pieces_[id].address);
    unmapped.erase(address);
    unmapped[address + size] = split(id, size);
    pieces_[id].state = kFree;
    return id;
  }

  // Cuts a block out of `rest`, which then refers to the free space after that block.
  Id adopt_block(Id& rest, int64_t address, int64_t size) {
    if (rest == kNone || size <= 0 || address < pieces_[rest].address ||
        address + size > pieces_[rest].address + pieces_[rest].size)
      return kNone;
    Id id = rest;
    if (address > pieces_[id].address) id = split(rest, address - pieces_[rest].address), list(born(rest));
    rest = size < pieces_[id].size ? split(id, size) : kNone;
    pieces_[id].state = kLive;
    allocated += size;
    return born(id);
  }

  void adopt_rest(Id rest) {
    if (rest != kNone) list(born(rest));
  }

 private:
  static constexpr int64_t kAddressSpace = int64_t{1} << 56;
  enum State : uint8_t { kFree, kLive, kPending, kUnmapped };

  struct Piece {
    int64_t address, size, rank;
    int pool;
    State state;
    bool expandable;
    Id before = kNone, after = kNone;
    int64_t listed_at = 0;
  };
  struct Hole {
    int64_t size, rank, address;
    Id id;
    bool operator<(const Hole& other) const {
      return std::tie(size, rank, address, id) < std::tie(other.size, other.rank, other.address, other.id);
    }
  };
  struct Pool {
    std::vector<Hole> free;  // It is sorted. With the usual few hundred holes, that is faster than a tree.
    std::map<int64_t, Id> unmapped;
  };

  Settings settings_;
  Ties ties_;
  std::vector<Piece> pieces_;
  std::vector<Id> unused_;
  std::vector<Pool> pools_;  // each lane's large pool, then its small one
  int64_t large_searches_ = 0, births_ = 0;

  int pool_of(int lane, int64_t size) {
    if (pools_.size() < size_t(lane) * 2 + 2) pools_.resize(lane * 2 + 2);
    return lane * 2 + (size <= policy::kLargestSmall);
  }
  int64_t page(const Piece& piece) const { return piece.pool & 1 ? policy::kSmallSegment : settings_.large_segment; }
  bool is(Id id, State state) const { return id != kNone && pieces_[id].state == state; }
  bool is_whole(Id id) const {
    return !pieces_[id].expandable && pieces_[id].before == kNone && pieces_[id].after == kNone;
  }
  int64_t reach(Id id) const {
    return pieces_[id].size + (is(pieces_[id].after, kUnmapped) ? pieces_[pieces_[id].after].size : 0);
  }

  bool reserve(int64_t bytes) {
    if (reserved + bytes > settings_.device_limit) return false;
    peak_reserved = std::max(peak_reserved, reserved += bytes);
    return true;
  }

  Id make(Piece piece) {
    if (unused_.empty()) return pieces_.push_back(piece), pieces_.size() - 1;
    Id id = unused_.back();
    unused_.pop_back();
    pieces_[id] = piece;
    return id;
  }

  // In a split, the allocator makes a new block for one part and keeps the old one for the other. This marks the new.
  Id born(Id id) {
    if (ties_ == kOldestBlock) pieces_[id].rank = ++births_;
    return id;
  }

  Hole hole(Id id) const { return {pieces_[id].size, pieces_[id].rank, pieces_[id].address, id}; }

  void list(Id id) {
    Pool& pool = pools_[pieces_[id].pool];
    pieces_[id].listed_at = large_searches_;
    if (is(id, kUnmapped))
      pool.unmapped[pieces_[id].address] = id;
    else
      pool.free.insert(std::lower_bound(pool.free.begin(), pool.free.end(), hole(id)), hole(id));
  }

  void unlist(Id id) {
    Pool& pool = pools_[pieces_[id].pool];
    if (is(id, kUnmapped))
      pool.unmapped.erase(pieces_[id].address);
    else
      pool.free.erase(std::lower_bound(pool.free.begin(), pool.free.end(), hole(id)));
  }

  // Returns the second part.
  Id split(Id id, int64_t size) {
    Piece rest = pieces_[id];
    rest.address += size, rest.size -= size, rest.before = id;
    Id second = make(rest);
    if (rest.after != kNone) pieces_[rest.after].before = second;
    pieces_[id].size = size, pieces_[id].after = second;
    return second;
  }

  // Merges a piece that is in no free list with its neighbours in the same state. The result keeps this piece's rank.
  Id coalesce(Id id) {
    int64_t rank = pieces_[id].rank;
    auto absorb_next = [&](Id first) {
      Id second = pieces_[first].after, next = pieces_[second].after;
      pieces_[first].size += pieces_[second].size, pieces_[first].after = next;
      if (next != kNone) pieces_[next].before = first;
      unused_.push_back(second);
    };
    if (Id after = pieces_[id].after; is(after, pieces_[id].state)) unlist(after), absorb_next(id);
    if (Id before = pieces_[id].before; is(before, pieces_[id].state)) unlist(before), absorb_next(id = before);
    pieces_[id].rank = rank;
    return id;
  }

  Id use(Id id, int64_t size) {
    int64_t taken = policy::bytes_taken(size, pieces_[id].size, settings_.expandable, settings_.max_split);
    if (taken < pieces_[id].size) list(split(id, taken)), born(id);
    pieces_[id].state = kLive;
    allocated += taken;
    return id;
  }

  void drop(Id id) {
    unlist(id);
    reserved -= pieces_[id].size;
    unused_.push_back(id);
  }

  void unmap(Id id) {
    Piece piece = pieces_[id];
    int64_t base = base_of(id), begin = base + policy::round_up(piece.address - base, page(piece));
    int64_t end = base + (piece.address + piece.size - base) / page(piece) * page(piece);
    if (begin >= end) return;
    unlist(id);
    if (Id first = id; begin > piece.address) id = split(first, begin - piece.address), list(born(first));
    if (end < piece.address + piece.size) list(born(split(id, end - begin)));
    pieces_[id].state = kUnmapped;
    reserved -= end - begin;
    list(coalesce(id));
  }

  // An address on a page boundary, below the piece.
  int64_t base_of(Id id) const { return pools_[pieces_[id].pool].unmapped.rbegin()->first % page(pieces_[id]); }

  // Maps pages at the lowest address where holes and unmapped pages together make room.
  Id grow(int number, int64_t size) {
    if (pools_[number].unmapped.empty()) list(born(make({0, kAddressSpace, 0, number, kUnmapped, true})));
    Id id = kNone;
    for (auto [address, gap] : pools_[number].unmapped) {
      Id first = is(pieces_[gap].before, kFree) ? pieces_[gap].before : gap;
      int64_t room = 0;
      for (Id next = first; room < size && (is(next, kFree) || is(next, kUnmapped)); next = pieces_[next].after)
        room += pieces_[next].size;
      if (room >= size) {
        id = first;
        break;
      }
    }
    while (id != kNone && (is(id, kUnmapped) || pieces_[id].size < size)) {
      Id gap = is(id, kUnmapped) ? id : pieces_[id].after;
      int64_t lacking = gap == id ? size : size - pieces_[id].size;
      int64_t bytes = std::min(policy::round_up(lacking, page(pieces_[gap])), pieces_[gap].size);
      if (bytes == pieces_[gap].size && pieces_[gap].after == kNone) return kNone;
      if (!reserve(bytes)) return kNone;
      unlist(gap);
      if (bytes < pieces_[gap].size) list(born(split(gap, bytes)));
      pieces_[gap].state = kFree;
      list(id = coalesce(gap));
    }
    return id == kNone ? kNone : (unlist(id), use(id, size));
  }
};

}  // namespace gpuviz
