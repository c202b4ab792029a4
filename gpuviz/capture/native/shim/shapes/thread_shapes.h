// What one thread keeps for shape_watch.h.
#pragma once
#include "../memo.h"
#include "operator_stack.h"
#include "recent_blocks.h"

namespace gpuviz {

// What one thread knows about a kind of allocation (shapes.h).
struct KnownKind {
  uint32_t origin = 0;                                   // With the kind's turn.
  uint32_t digest = 0;                                   // Of the last observation that was reported.
  SizesHash sizes = kNoSizesYet, reshape = kNoSizesYet;  // With `dtype`, the last block's fingerprint.
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  uint8_t sightings = 0, requests = 0;
  bool admitted : 1 = false, went_unwatched : 1 = false;
};

// Counts one owner's allocations in a row.
class Turns {
 public:
  uint32_t next(uint32_t owner) {
    turn_ = owner == owner_ ? std::min(turn_ + 1, Kind::kLastTurn) : 1;
    owner_ = owner;
    return turn_;
  }

 private:
  uint32_t owner_ = 0, turn_ = 0;
};

struct ThreadShapes {
  Turns turns[2];  // For the host and for GPUs, so that recording CPU tensors does not change a GPU's turns.
  Memo<KnownKind> kinds;
  OperatorStack operators;
  RecentBlocks recent_blocks;
  Memo<uint32_t> later_turn_requests;
  Kind watched_since{};  // The allocation during which this thread last began to watch operators.

  // It is valid until the next call. A kind's key is odd, so the sum is never 0.
  KnownKind& known(const Kind& kind, uint32_t origin) { return kinds[kind.key() + 2 * uint64_t(origin)]; }
};

}  // namespace gpuviz
