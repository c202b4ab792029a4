// Gives each allocation its turn, checks its fingerprint, and watches operators while shapes.h has something to learn.
#pragma once
#include "../thread_callbacks.h"
#include "../tracker.h"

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

// These two tell the shared table only what is news to this thread, so a steady job takes no lock.
inline void note_creation(KnownKind& known, const Kind& kind, bool watched) {
  auto [sizes, dtype] = Creating::now();
  if (sizes == known.sizes && dtype == known.dtype && (watched || known.went_unwatched)) return;
  known.sizes = sizes;
  known.dtype = dtype;
  known.went_unwatched |= !watched;
  tracker->shapes.created(kind, sizes, dtype, watched);
}

inline void note_reshape(Thread& thread, const RecentBlocks::Block& block, SizesHash sizes) {
  if (sizes == block.expected) return;
  thread.kinds[memo_key(block.kind, block.origin)].reshape = sizes;
  tracker->shapes.reshaped(block.kind, sizes);
}

inline auto unreshaped(Thread& thread) {
  return [&thread](const RecentBlocks::Block& block) { note_reshape(thread, block, kNotReshaped); };
}

// Called between operators. A thread's last blocks would otherwise go unchecked until it allocates at another line.
inline void finish_line(Thread& thread) { thread.recent_blocks.close(unreshaped(thread)); }

// Only the first reshape counts, and only within the call that made the block. Later ones are the user's own views.
inline void reshaped(uint64_t address, c10::IntArrayRef sizes) {
  Thread& thread = Thread::current();
  RecentBlocks::Block* block = thread.recent_blocks.find(address);
  if (!block || block->is_noted) return;
  Walker walker(thread.is_main);
  if (!walker) return;
  note_reshape(thread, *block, thread.hash_stack() == block->stack_hash ? hash_sizes(sizes) : kNotReshaped);
  block->is_noted = true;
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
  bool watched = !thread.operators.empty() && !may_be_partly_seen(thread, kind, settled);
  note_creation(known, kind, watched);
  // From here on `known` is not valid, since both calls may look up other kinds.
  thread.recent_blocks.add({address, thread.caller_stack_hash, kind, origin, known.reshape}, unreshaped(thread));
  if (watched) thread.operators.allocated(kind, origin, address, reporter(thread));
  if (thread.operators.empty() && shapes.budget.watching() && begin()) thread.watched_since = {kind.owner};
}

}  // namespace gpuviz::shape_watch
