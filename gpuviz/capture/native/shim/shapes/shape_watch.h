// Gives each allocation its turn, checks its fingerprint, and watches operators while shapes.h has something to learn.
//
// A steady job runs only the comparisons here. Whatever else there is to do is marked cold, to keep it out of the
// instruction cache.
#pragma once
#include "../thread.h"
#include "../thread_callbacks.h"

namespace gpuviz::shape_watch {

// A kind is settled once it has been seen this often. One sighting cannot show that its shape varies.
constexpr uint8_t kSightingsToSettle = 2;
// Some kinds are never seen, because no operator makes them. Each may ask for operators to be watched this often.
constexpr uint8_t kMostRequests = 4;

inline auto reporter(ThreadShapes& own) {
  return [&own](const OperatorStack::Block& block) {
    KnownKind& known = own.known(block.kind, block.origin);
    if (known.sightings < kSightingsToSettle) ++known.sightings;
    uint32_t digest = block.seen.digest() >> 32 | 1;
    if (digest == known.digest) return;
    known.digest = digest;
    tracker->shapes.learn(block.kind, block.seen);
  };
}

// It removes itself when it is no longer needed, since no other thread can. An operator is always watched whole.
inline std::unique_ptr<at::ObserverContext> operator_starts(const at::RecordFunction& function) {
  bool needed = false;
  guarded([&] {
    OperatorStack& operators = Thread::current().shapes.operators;
    needed = !operators.empty() || tracker->shapes.budget.watching();
    if (!needed) return;
    tracker->shapes.budget.count_operator();
    operators.enter(function);
  });
  if (!needed) thread_callbacks::remove(operator_starts);
  return nullptr;
}

inline void operator_ends(const at::RecordFunction& function, at::ObserverContext*) {
  guarded([&] {
    ThreadShapes& own = Thread::current().shapes;
    own.operators.leave(function, reporter(own));
  });
}

// Returns false if this thread's operators were being watched already.
[[gnu::noinline]] inline bool begin() {
  return !thread_callbacks::find(operator_starts) &&
         thread_callbacks::add(at::RecordScope::FUNCTION, operator_starts, operator_ends, /*with_tensors=*/true);
}

// Watching begins in the middle of an operator. The rest of that one would be seen without its outer part.
// Most operators make a few blocks, but a foreach operator makes hundreds. So blocks whose shape is already learnt are
// skipped until another owner allocates. A job may have only one owner, so the skipping also ends at kLastTurn.
[[gnu::cold, gnu::noinline]] inline bool may_be_partly_seen(ThreadShapes& own, const Kind& kind, bool settled) {
  constexpr uint32_t kMostBlocksOfAUsualOperator = 8;
  Kind& since = own.watched_since;
  if (kind.owner != since.owner) since.owner = 0;
  if (!since.owner) return false;
  ++since.turn;
  return since.turn <= kMostBlocksOfAUsualOperator || (settled && kind.turn < Kind::kLastTurn);
}

// A thread that allocates at only one line, such as a loader's, reaches a new turn in every step. So the later turns of
// one size share their requests, or else such a job would be watched for a thousand steps.
[[gnu::cold, gnu::noinline]] inline void ask_to_watch(ThreadShapes& own, KnownKind& known, const Kind& kind) {
  ++known.requests;
  if (kind.turn > 1) {
    uint32_t& requests = own.later_turn_requests[mix(kind.owner, kind.requested)];
    if (requests == kMostRequests) return;
    ++requests;
  }
  tracker->shapes.budget.watch_for_a_while();
}

[[gnu::cold, gnu::noinline]] inline void meet(Thread& thread, KnownKind& known, const Kind& kind) {
  known.origin = thread.origin.last_with_turn(kind.turn);
  known.admitted = tracker->shapes.admits(kind);
}

[[gnu::cold, gnu::noinline]] inline void follow(ThreadShapes& own, const Kind& kind, uint32_t origin,
                                                uint64_t address) {
  own.operators.allocated(kind, origin, address, reporter(own));
}

// The shared table is told only what is news to this thread, so a steady job takes no lock.
inline void note_creation(KnownKind& known, const Kind& kind, bool watched) {
  auto [sizes, dtype] = Creating::now();
  if (sizes == known.sizes && dtype == known.dtype && (watched || known.went_unwatched)) [[likely]]
    return;
  known.sizes = sizes;
  known.dtype = dtype;
  known.went_unwatched |= !watched;
  tracker->shapes.created(kind, sizes, dtype, watched);
}

[[gnu::cold, gnu::noinline]] inline void note_new_reshape(ThreadShapes& own, const RecentBlocks::Block& block,
                                                          SizesHash sizes) {
  own.known(block.kind, block.origin).reshape = sizes;
  tracker->shapes.reshaped(block.kind, sizes);
}

inline void note_reshape(ThreadShapes& own, const RecentBlocks::Block& block, SizesHash sizes) {
  if (sizes != block.expected) note_new_reshape(own, block, sizes);
}

inline auto unreshaped(ThreadShapes& own) {
  return [&own](const RecentBlocks::Block& block) { note_reshape(own, block, kNotReshaped); };
}

// Called between operators. A thread's last blocks would otherwise go unchecked until it allocates at another line.
inline void finish_line(Thread& thread) { thread.shapes.recent_blocks.close(unreshaped(thread.shapes)); }

// Only the first reshape counts, and only within the call that made the block. Later ones are the user's own views.
inline void reshaped(uint64_t address, c10::IntArrayRef sizes) {
  Thread& thread = Thread::current();
  RecentBlocks::Block* block = thread.shapes.recent_blocks.find(address);
  if (!block || block->is_noted) return;
  Callers::Walk walk(thread.callers);
  if (!walk) return;
  bool in_same_call = thread.callers.hash_now() == block->stack_hash;
  note_reshape(thread.shapes, *block, in_same_call ? hash_sizes(sizes) : kNotReshaped);
  block->is_noted = true;
}

// Replaces the event's origin by one that holds its turn. `address` is 0 for a request that ran out of memory.
inline void note(Thread& thread, Event& event, uint64_t address) {
  const WatchBudget& budget = tracker->shapes.budget;
  if (budget.mode.load(std::memory_order_relaxed) == kNoShapes || !event.owner) return;
  ThreadShapes& own = thread.shapes;
  Kind kind{event.owner, own.turns[event.device >= 0].next(event.owner), event.requested};
  uint32_t origin = event.origin;
  KnownKind& known = own.known(kind, origin);
  if (!known.origin) meet(thread, known, kind);
  event.origin = known.origin;
  if (!known.admitted) return;
  bool settled = known.sightings == kSightingsToSettle;
  if (!settled && known.requests < kMostRequests) ask_to_watch(own, known, kind);
  bool in_watched_operator = !own.operators.empty();
  bool watched = in_watched_operator && !may_be_partly_seen(own, kind, settled);
  note_creation(known, kind, watched);
  // From here on `known` is not valid, since both calls may look up other kinds.
  own.recent_blocks.add({address, thread.callers.hash_of_last_caller(), kind, origin, known.reshape}, unreshaped(own));
  if (watched) follow(own, kind, origin, address);
  if (!in_watched_operator && budget.watching()) [[unlikely]] {
    if (begin()) own.watched_since = {kind.owner, 0, 0};
  }
}

}  // namespace gpuviz::shape_watch
