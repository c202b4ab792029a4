// How PyTorch's caching allocator rounds a request and splits a free block.
#pragma once
#include <algorithm>
#include <cstdint>

namespace gpuviz::policy {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kMinBlock = 512;
constexpr int64_t kLargestSmall = kMiB;
constexpr int64_t kSmallSegment = 2 * kMiB;

inline int64_t round_up(int64_t size, int64_t step) { return (size + step - 1) / step * step; }

inline int64_t round_request(int64_t size, int divisions) {
  if (size < kMinBlock) return kMinBlock;
  if (divisions < 2 || size <= kMinBlock * divisions) return round_up(size, kMinBlock);
  int64_t power_below = int64_t{1} << (63 - __builtin_clzll(size));
  return round_up(size, std::max<int64_t>(power_below / divisions, 1));
}

// The size of the segment that the allocator asks the driver for when its cache cannot serve a request.
inline int64_t segment_size(int64_t size, int64_t large_segment) {
  if (size <= kLargestSmall) return kSmallSegment;
  return size < 10 * kMiB ? large_segment : round_up(size, 2 * kMiB);
}

// The bytes that a rounded request takes from a free block of `available` bytes.
inline int64_t bytes_taken(int64_t rounded, int64_t available, bool expandable, int64_t max_split) {
  int64_t rest = available - rounded;
  bool split = rounded <= kLargestSmall || expandable ? rest >= kMinBlock
                                                      : rest > kLargestSmall && (!max_split || rounded < max_split);
  return split ? rounded : available;
}

}  // namespace gpuviz::policy
