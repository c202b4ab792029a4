// The fixed-size record shared by the tracker, the replay and NumPy (see EVENT in __init__.py).
#pragma once
#include <cstdint>

namespace gpuviz {

enum Action : uint8_t {
  // PyTorch's own numbering.
  kAlloc,
  kFreeRequested,
  kFreeCompleted,
  kSegmentAlloc,
  kSegmentFree,
  kSegmentMap,
  kSegmentUnmap,
  kSnapshot,
  kOom,
  kAnnotate,
  // The tracker's own events, which only the controller reads.
  kCut =
      64,  // A snapshot was taken here. `address` is its number, and `requested` counts the events dropped before it.
  kCheck,  // The allocator's counters: `requested` holds allocated bytes, and `size` reserved bytes.
  kStep,   // An optimizer step ended. `requested` is its length in nanoseconds, and `size` its backward passes.
  // A model's call first allocated. `owner` is its module, `origin` its inputs and `requested` their elements. `size`
  // holds grad mode, `flags` training mode and `divisions` autocast's bits.
  kCall,
  kCallAutocast,  // The module's last kCall once more, since autocast was turned on inside it.
  kFetch,         // A wait for a DataLoader ended. `requested` is its length in nanoseconds, and `owner` the loader.
};
constexpr uint8_t kUnknown = 255;  // For a mode of a kCall.

enum Flag : uint8_t {
  kExpandable = 1,   // expandable_segments was on
  kPrivatePool = 2,  // a CUDA graph's pool or a MemPool
  kOddHoles = 4,     // in a private pool: the allocator's count of inactive split blocks is odd after this kAlloc
};

constexpr int8_t kCpu = -1, kPinned = -2, kNoDevice = -3;

struct Event {
  int64_t time;
  uint64_t address;  // for kOom, the driver's free bytes
  int64_t requested;
  int64_t size;            // the true size; 0 until replay has worked it out
  uint32_t owner;          // (stack, module, phase); 0 is unknown
  uint32_t origin;         // (thread, stream, pool); 0 is unknown
  uint32_t max_split_mib;  // the settings in force at a kAlloc; 0 is unset
  int8_t device;
  uint8_t action;
  uint8_t divisions;
  uint8_t flags;
};
static_assert(sizeof(Event) == 48);

}  // namespace gpuviz
