// Gives each allocation its turn, and watches operators while shapes.h has something to learn.
#pragma once
#include "thread_callbacks.h"
#include "tracker.h"

namespace gpuviz::shape_watch {

// A kind is settled once it has been seen this often. One sighting cannot show that its shape varies.
constexpr uint8_t kSightingsToSettle = 2;
// Some kinds are never seen, because no operator makes them. Each may ask for operators to be watched this often.
constexpr uint8_t kMostRequests = 4;

inline uint64_t memo_key(const Kind& kind, uint32_t origin) { return mix(kind.key(), origin); }

inline auto reporter(Thread& thread) {
  return [&thread](const OperatorStack::Block& block) {
    KnownKind& known = thread.kinds[memo_key(block.kind, block.origin)];
    known.sightings += known.sightings < kSightingsToSettle;
    if (uint32_t digest = block.seen.digest() >> 32 | 1; std::exchange(known.digest, digest) != digest)
      tracker->shapes.learn(block.kind, block.seen);
  };
}

// It removes itself when it is no longer needed, since no other thread can. An operator is always watched whole.
inline std::unique_ptr<at::ObserverContext> operator_starts(const at::RecordFunction& function) {
  bool needed = false;
  guarded([&] {
    OperatorStack& operators = Thread::current().operators;
    if (!(needed = !operators.empty() || tracker->shapes.budget.watching())) return;
    tracker->shapes.budget.count_operator();
    operators.enter(function);
  });
  if (!needed) thread_callbacks::remove(operator_starts);
  return nullptr;
}

inline void operator_ends(const at::RecordFunction& function, at::ObserverContext*) {
  guarded([&] {
    Thread& thread = Thread::current();
    thread.operators.leave(function, reporter(thread));
  });
}

// Returns false if this thread's operators were being watched already.
inline bool begin() {
  return !thread_callbacks::find(operator_starts) &&
         thread_callbacks::add(at::RecordScope::FUNCTION, operator_starts, operator_ends, /*with_tensors=*/true);
}

// Watching begins in the middle of an operator. The rest of that one would be seen without its outer part.
// Most operators make a few blocks, but a foreach operator makes hundreds. So blocks whose shape is already learnt are
// skipped until another owner allocates. A job may have only one owner, so the skipping also ends at kLastTurn.
inline bool may_be_partly_seen(Thread& thread, const Kind& kind, bool settled) {
  constexpr uint32_t kMostBlocksOfAUsualOperator = 8;
  Kind& since = thread.watched_since;
  if (kind.owner != since.owner) since.owner = 0;
  return since.owner && (++since.turn <= kMostBlocksOfAUsualOperator || (settled && kind.turn < Kind::kLastTurn));
}

// A thread that allocates at only one line, such as a loader's, reaches a new turn in every step. So the later turns of
// one size share their requests, or else such a job would be watched for a thousand steps.
inline void ask_to_watch(Thread& thread, const Kind& kind) {
  if (kind.turn == 1 || thread.later_turn_requests[mix(kind.owner, kind.requested)]++ < kMostRequests)
    tracker->shapes.budget.watch_for_a_while();
}

// Replaces the event's origin by one that holds its turn. `address` is 0 for a request that was refused.
inline void note(Thread& thread, Event& event, uint64_t address) {
  Shapes& shapes = tracker->shapes;
  if (shapes.budget.mode.load(std::memory_order_relaxed) == kNoShapes || !event.owner) return;
  Kind kind{event.owner, thread.turns[event.device >= 0].next(event.owner), event.requested};
  uint32_t origin = event.origin;
  KnownKind& known = thread.kinds[memo_key(kind, origin)];
  if (!known.origin) known.origin = thread.origin_with_turn(kind.turn), known.admitted = shapes.admits(kind);
  event.origin = known.origin;
  if (!known.admitted) return;
  bool settled = known.sightings == kSightingsToSettle;
  if (!settled && known.requests < kMostRequests) ++known.requests, ask_to_watch(thread, kind);
  if (thread.operators.empty()) {
    if (shapes.budget.watching() && begin()) thread.watched_since = {kind.owner};
  } else if (!may_be_partly_seen(thread, kind, settled)) {
    thread.operators.allocated(kind, origin, address, reporter(thread));
  }
}

}  // namespace gpuviz::shape_watch
