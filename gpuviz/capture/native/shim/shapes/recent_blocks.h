// The last few blocks of the line that a thread is running, which their operator may yet reshape (fingerprints.h).
#pragma once
#include <array>

#include "shapes.h"

namespace gpuviz {

class RecentBlocks {
 public:
  struct Block {
    uint64_t address;  // It is 0 for a request that ran out of memory.
    uint64_t stack_hash;
    Kind kind;
    uint32_t origin;
    SizesHash expected;  // How the last block of its kind was reshaped.
    bool is_noted = false;
  };

  // `unreshaped` is called with each block that leaves without having been reshaped.
  template <class Unreshaped>
  void add(const Block& block, Unreshaped unreshaped) {
    if (block.kind.owner != owner_) close(unreshaped);
    if (end_ - begin_ == kMost) drop_oldest(unreshaped);
    owner_ = block.kind.owner;
    blocks_[end_ % kMost] = block;
    ++end_;
  }

  template <class Unreshaped>
  void close(Unreshaped unreshaped) {
    while (begin_ != end_) drop_oldest(unreshaped);
    // The usual line has one block, which then stays in one cache line.
    begin_ = 0;
    end_ = 0;
  }

  // The newest is looked at first, since an address may have been freed and used again.
  Block* find(uint64_t address) {
    for (uint32_t after = end_; address && after != begin_; --after) {
      Block& block = blocks_[(after - 1) % kMost];
      if (block.address == address) return &block;
    }
    return nullptr;
  }

 private:
  static constexpr uint32_t kMost = 8;
  uint32_t begin_ = 0, end_ = 0, owner_ = 0;
  std::array<Block, kMost> blocks_;

  template <class Unreshaped>
  void drop_oldest(Unreshaped unreshaped) {
    const Block& oldest = blocks_[begin_ % kMost];
    ++begin_;
    if (oldest.address && !oldest.is_noted) unreshaped(oldest);
  }
};

}  // namespace gpuviz
