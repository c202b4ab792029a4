// What is noted about every block, so that a shape that was learnt from one block is given only to others like it.
//
// An operator creates a tensor with some sizes and a dtype, and may reshape it before returning it: a linear layer
// makes [2048, 4] for a batch of [64, 32] and for one of [8, 256]. ../tensor_calls.h sees both moments.
#pragma once
#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include <atomic>
#include <bit>
#include <utility>

namespace gpuviz {

// A hash of a tensor's sizes, which is odd, or else one of these.
using SizesHash = uint32_t;
constexpr SizesHash kNoSizesYet = 0, kNotReshaped = 2, kCreationUnseen = 4;

inline SizesHash hash_sizes(c10::IntArrayRef sizes) {
  uint64_t hash = 1;
  for (int64_t size : sizes) hash = (std::rotl(hash, 29) ^ size) * 0x9E3779B97F4A7C15ull;
  return hash >> 32 | 1;
}

// While one of these exists, its thread is allocating for a tensor with these sizes and this dtype.
class Creating {
 public:
  Creating(c10::IntArrayRef sizes, c10::ScalarType dtype)
      : sizes_(sizes), dtype_(dtype), innermost_(innermost_on_thread_), outer_(innermost_) {
    innermost_ = this;
  }
  Creating(const Creating&) = delete;
  ~Creating() { innermost_ = outer_; }

  // An unseen reshape would not show in a fingerprint. So unless all of those are seen, creations count as unseen too.
  static inline std::atomic<bool> sees_reshapes{false};

  static std::pair<SizesHash, c10::ScalarType> now() {
    const Creating* creating = innermost_on_thread_;
    if (!creating || !sees_reshapes.load(std::memory_order_relaxed))
      return {kCreationUnseen, c10::ScalarType::Undefined};
    return {hash_sizes(creating->sizes_), creating->dtype_};
  }

 private:
  static inline thread_local const Creating* innermost_on_thread_ = nullptr;
  const c10::IntArrayRef sizes_;
  const c10::ScalarType dtype_;
  const Creating*& innermost_;  // In a shared library, each lookup of a thread_local is a call.
  const Creating* const outer_;
};

// Whether all the values that were added are the same.
template <class Value>
class Agreement {
 public:
  void add(Value value) {
    differs_ |= has_value_ && value != value_;
    has_value_ = true;
    value_ = value;
  }
  bool holds() const { return !differs_; }

 private:
  Value value_{};
  bool has_value_ = false, differs_ = false;
};

// Whether what was learnt from the watched blocks of one kind is true of its other blocks too.
class Likeness {
 public:
  void created(SizesHash sizes, c10::ScalarType dtype, bool watched) {
    sizes_.add(sizes);
    dtype_.add(dtype);
    saw_every_creation_ &= sizes != kCreationUnseen;
    watched_all_ &= watched;
  }
  void reshaped(SizesHash sizes) { reshape_.add(sizes); }

  bool shares_shape() const { return watched_all_ || (saw_every_creation_ && sizes_.holds() && reshape_.holds()); }
  bool shares_dtype() const { return watched_all_ || (saw_every_creation_ && dtype_.holds()); }

 private:
  Agreement<SizesHash> sizes_, reshape_;
  Agreement<c10::ScalarType> dtype_;
  bool saw_every_creation_ = true, watched_all_ = true;
};

}  // namespace gpuviz
