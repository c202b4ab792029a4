// A device's segments at one moment, tiled by their blocks and holes.
#pragma once
#include "replay.h"

namespace gpuviz {

// `segments` are in address order. A hole is a block with only an address and a size.
inline std::vector<Block> tiles(const std::vector<Block>& blocks, const Span* segments, size_t count, int64_t time) {
  std::vector<std::pair<uint64_t, const Block*>> held;
  for (const Block& block : blocks)
    if (block.allocated_at <= time && block.freed_at > time) held.emplace_back(block.address, &block);
  auto unsorted =
      std::is_sorted_until(held.begin(), held.end());  // The checkpoint's blocks come first, and are already in order.
  std::sort(unsorted, held.end());
  std::inplace_merge(held.begin(), unsorted, held.end());

  std::vector<Block> tiles;
  tiles.reserve(2 * held.size() + count);
  auto next = held.begin();
  for (const Span* segment = segments; segment != segments + count; ++segment) {
    uint64_t at = segment->address, end = at + segment->size;
    auto hole_until = [&](uint64_t address) {
      if (address > at) tiles.push_back({at, int64_t(address - at), 0, 0, 0, 0, 0, 0});
    };
    for (; next != held.end() && next->first < end; ++next) {
      if (next->first < segment->address) continue;
      hole_until(next->first);
      tiles.push_back(*next->second);
      at = std::max(at, next->first + next->second->size);
    }
    hole_until(end);
  }
  return tiles;
}

}  // namespace gpuviz
