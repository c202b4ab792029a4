// Remembers the operator, dtype and shape of each kind of allocation, and decides when operators are worth watching.
//
// A kind is an owner, a turn and a size. The turn counts an owner's allocations in a row, and so tells apart the
// tensors that one line makes. Watching every operator is too slow to leave on, so operators are watched while kinds
// are new, and afterwards only for a small share of the time, to check that what was learnt still holds.
// Every block's fingerprint is noted all the same, and a kind whose blocks differ in it has no shape.
#pragma once
#include <c10/core/ScalarType.h>

#include <algorithm>
#include <array>
#include <memory_resource>
#include <optional>
#include <unordered_map>

#include "fingerprints.h"
#include "../transport/journal.h"
#include "../memo.h"

namespace gpuviz {

enum ShapeMode : int { kNoShapes, kLearnShapes, kAllShapes };

struct Kind {
  static constexpr uint32_t kLastTurn = 1023;  // Later allocations share it. The first turn is 1.
  uint32_t owner, turn;
  int64_t requested;

  uint64_t place() const { return uint64_t(owner) << 32 | turn; }
  uint64_t key() const { return mix(place(), requested); }
};

// A tensor's dtype and shape. It has a fixed size, so that watching takes nothing from the job's heap.
struct Form {
  static constexpr size_t kMaxDimensions = 12;
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  int dimensions = -1;  // It is -1 if the shape is unknown.
  std::array<int64_t, kMaxDimensions> sizes{};

  bool has_shape_of(const Form& other) const { return dimensions == other.dimensions && sizes == other.sizes; }

  void forget_shape() {
    dimensions = -1;
    sizes = {};
  }

  int64_t bytes() const {
    if (dimensions < 0 || dtype == c10::ScalarType::Undefined) return -1;
    uint64_t product = c10::elementSize(dtype);
    for (int i = 0; i < dimensions; ++i) product *= sizes[i];
    return product;
  }
};

using OperatorName = std::array<char, 72>;  // It is empty if it is unknown.

struct Observation {
  OperatorName operator_name{};
  Form form;

  uint64_t digest() const {
    uint64_t hash = mix(std::hash<std::string_view>()(operator_name.data()), uint64_t(form.dtype));
    for (int i = 0; i < form.dimensions; ++i) hash = mix(hash, form.sizes[i]);
    return mix(hash, form.dimensions);
  }
};

// How many more operators to watch. The counts include nested operators, of which a GPT-2 step has about 10,000.
class WatchBudget {
 public:
  std::atomic<int> mode{kNoShapes};

  void reset() {
    to_watch_ = kAtStart;
    for_learning_ = kMostForLearning;
    for_checking_ = 0;
  }

  bool watching() const {
    int now = mode.load(std::memory_order_relaxed);
    return now == kAllShapes || (now == kLearnShapes && to_watch_.load(std::memory_order_relaxed) > 0);
  }

  void count_operator() {
    if (to_watch_.load(std::memory_order_relaxed) > 0) --to_watch_;
  }

  // Called when there is something to learn. A job whose sizes never repeat soon uses up the allowance for that.
  void watch_for_a_while() {
    int64_t granted = std::min(kAfterNews - to_watch_, for_learning_.load());
    if (granted <= 0 || (granted < kShortestWatch && to_watch_ <= 0)) return;
    to_watch_ += granted;
    for_learning_ -= granted;
  }

  // Called by the controller as time passes. A job that runs fewer than kPerSecond operators is watched throughout.
  void top_up(double seconds) {
    int64_t earned = seconds * kPerSecond;
    for_learning_ = std::min(for_learning_ + earned, kMostForLearning);
    for_checking_ += earned;
    if (to_watch_ <= 0 && for_checking_ < kShortestWatch) return;
    to_watch_ += std::min(for_checking_, std::max<int64_t>(kAtStart - to_watch_, 0));
    for_checking_ = 0;
  }

 private:
  static constexpr int64_t kAtStart = 100'000, kAfterNews = 50'000, kShortestWatch = 20'000;
  static constexpr int64_t kMostForLearning = 1'000'000, kPerSecond = 2'000;
  std::atomic<int64_t> to_watch_{0}, for_learning_{0};
  int64_t for_checking_ = 0;
};

class Shapes {
 public:
  explicit Shapes(Journal& journal) : journal_(journal) {}
  WatchBudget budget;

  // Whether there is room for this kind. As the table fills, it takes only the largest size that a place has had.
  bool admits(const Kind& kind) {
    std::lock_guard<std::mutex> guard(lock_);
    if (entries_.size() >= kMaxEntries || largest_.size() >= kMaxEntries) return entries_.count(kind.key());
    int64_t& largest = largest_[kind.place()];
    largest = std::max(largest, kind.requested);
    return entries_.size() < kMaxEntries / 2 || largest == kind.requested || entries_.count(kind.key());
  }

  // Whatever differs from an earlier observation of the same kind becomes unknown, for good.
  void learn(const Kind& kind, const Observation& seen) {
    update(kind, [&](Entry& entry) {
      if (!entry.known) entry.known = seen;
      Observation& known = *entry.known;
      if (known.operator_name != seen.operator_name) known.operator_name = {};
      if (known.form.dtype != seen.form.dtype) known.form.dtype = c10::ScalarType::Undefined;
      if (!known.form.has_shape_of(seen.form)) known.form.forget_shape();
    });
  }

  [[gnu::cold, gnu::noinline]] void created(const Kind& kind, SizesHash sizes, c10::ScalarType dtype, bool watched) {
    update(kind, [&](Entry& entry) { entry.likeness.created(sizes, dtype, watched); });
  }

  void reshaped(const Kind& kind, SizesHash sizes) {
    update(kind, [&](Entry& entry) { entry.likeness.reshaped(sizes); });
  }

  void clear() {
    std::lock_guard<std::mutex> guard(lock_);
    entries_.clear();
    largest_.clear();
    budget.reset();
  }

 private:
  static constexpr size_t kMaxEntries = 1 << 16;
  struct Entry {
    uint32_t number;
    Likeness likeness{};
    std::optional<Observation> known{};  // It is empty until a block of this kind has been watched.
  };

  Journal& journal_;
  std::mutex lock_;
  std::pmr::unsynchronized_pool_resource pool_;  // stacks.h says why the tables have their own pool.
  std::pmr::unordered_map<uint64_t, Entry> entries_{&pool_};
  std::pmr::unordered_map<uint64_t, int64_t> largest_{&pool_};

  template <class Change>
  void update(const Kind& kind, Change change) {
    std::lock_guard<std::mutex> guard(lock_);
    if (entries_.size() >= kMaxEntries && !entries_.count(kind.key())) return;
    Entry& entry = entries_.try_emplace(kind.key(), Entry{uint32_t(entries_.size() + 1)}).first->second;
    uint64_t before = entry.known ? entry.known->digest() : 0;
    change(entry);
    if (!entry.known) return;
    if (!entry.likeness.shares_shape()) entry.known->form.forget_shape();
    if (!entry.likeness.shares_dtype()) entry.known->form.dtype = c10::ScalarType::Undefined;
    if (entry.known->digest() == before) return;
    if (before) budget.watch_for_a_while();  // Other kinds may have changed too, in ways that no fingerprint shows.
    write(entry.number, kind, *entry.known);
  }

  void write(uint32_t number, const Kind& kind, const Observation& known) {
    Json name{"null"}, dtype{"null"}, shape{"null"};
    if (known.operator_name[0]) name = json_string(escaped(known.operator_name.data()));
    if (known.form.dtype != c10::ScalarType::Undefined)
      dtype = json_string(std::string(c10::getDtypeNames(known.form.dtype).first));
    if (known.form.dimensions >= 0) {
      shape.text = "[";
      for (int i = 0; i < known.form.dimensions; ++i)
        shape.text += (i ? "," : "") + std::to_string(known.form.sizes[i]);
      shape.text += ']';
    }
    journal_.add("shapes", number, kind.owner, kind.turn, kind.requested, name, dtype, shape);
  }
};

}  // namespace gpuviz
