// What is noted about every block, so that a shape that was learnt from one block is given only to others like it.
//
// An operator creates a tensor with some sizes and a dtype, and may reshape it before returning it: a linear layer
// makes [2048, 4] for a batch of [64, 32] and for one of [8, 256]. tensor_calls.h sees both moments.
#pragma once
#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include <utility>

#include "../memo.h"

namespace gpuviz {

// A hash of a tensor's sizes, which is odd, or else one of these.
using SizesHash = uint32_t;
constexpr SizesHash kNoSizesYet = 0, kNotReshaped = 2, kCreationUnseen = 4;

inline SizesHash hash_sizes(c10::IntArrayRef sizes) {
  uint64_t hash = 1;
  for (int64_t size : sizes) hash = mix(hash, size);
  return hash >> 32 | 1;
}

// While one of these exists, its thread is allocating for a tensor with these sizes and this dtype.
class Creating {
 public:
  Creating(c10::IntArrayRef sizes, c10::ScalarType dtype)
      : sizes_(sizes), dtype_(dtype), outer_(std::exchange(innermost_, this)) {}
  Creating(const Creating&) = delete;
  ~Creating() { innermost_ = outer_; }

  static std::pair<SizesHash, c10::ScalarType> now() {
    const Creating* creating = innermost_;
    if (!creating) return {kCreationUnseen, c10::ScalarType::Undefined};
    return {hash_sizes(creating->sizes_), creating->dtype_};
  }

 private:
  static inline thread_local const Creating* innermost_ = nullptr;
  const c10::IntArrayRef sizes_;
  const c10::ScalarType dtype_;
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
