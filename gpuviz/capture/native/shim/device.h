// The tracker on PyTorch's caching device allocator.
#pragma once
#ifdef GPUVIZ_HIP
#include <c10/hip/HIPAllocatorConfig.h>
#include <c10/hip/HIPCachingAllocator.h>
#else
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#endif

#include "owners.h"
#include "shapes/shape_watch.h"
#include "transport/snapshots.h"

namespace gpuviz::device {

#ifdef GPUVIZ_HIP_NAMES
namespace caching = c10::hip::HIPCachingAllocator;
using Config = caching::HIPAllocatorConfig;
#else
namespace caching = c10::cuda::CUDACachingAllocator;
using Config = caching::CUDAAllocatorConfig;
#endif

inline std::atomic<bool> attached{false};

// Snapshot entries all claim device 0, but come from the calling thread in device order.
inline thread_local int next_cut_device = -1;

// Settings can change at any time with no event, so each allocation carries those that decided its size.
inline void note_policy(Event& event) {
  event.divisions = std::min<size_t>(Config::roundup_power2_divisions(event.requested), 128);
  if (event.requested <= 1 << 20) return;  // the others do not bear on the small pool
  size_t max_split = Config::max_split_size();
  event.max_split_mib = max_split == SIZE_MAX ? 0 : std::min<size_t>(max_split >> 20, UINT32_MAX);
  if (Config::expandable_segments()) event.flags |= kExpandable;
}

inline void note_private_pool(Event& event) {
  event.flags |= kPrivatePool;
  if (caching::getDeviceStats(event.device).inactive_split[0].current % 2) event.flags |= kOddHoles;
}

// Runs under the device's lock, where taking the GIL would deadlock.
template <class Entry>
void on_entry(const Entry& entry) {
  auto action = uint8_t(entry.action_);
  if (action == kSnapshot && next_cut_device >= 0) return snapshots->cut(next_cut_device++);
  if (action > kAnnotate) return;
  Thread& thread = Thread::current();
  auto [pool_high, pool_low] = entry.mempool_;
  Event event{int64_t(entry.time_.approx_t_), entry.addr_, int64_t(entry.size_), 0, 0,
              thread.origin(uint64_t(entry.stream_), pool_high, pool_low), 0, entry.device_, action};
  if (action == kAlloc) note_policy(event);
  if (action == kAlloc || (action >= kSegmentAlloc && action <= kSegmentUnmap) || action == kOom)
    event.owner = owners::current(thread);
  if (action == kAlloc || action == kOom) shape_watch::note(thread, event, action == kAlloc ? event.address : 0);
  if (action == kAlloc && (pool_high || pool_low)) note_private_pool(event);
  tracker->ring.push(event);
  if (action == kAlloc) step_timer->allocated(thread, event.device, pool_high || pool_low);
  else if (action == kFreeRequested) step_timer->freed(thread);
}

inline bool initialised() { return caching::get()->initialized(); }

// Attaching before CUDA is initialised would succeed and never fire.
inline void attach() {
  if (attached || !initialised()) return;
  caching::attachAllocatorTraceTracker([](const auto& entry) { guarded([&] { on_entry(entry); }); });
  attached = true;
}

template <class Allocator>
auto segments(Allocator* allocator, int) -> decltype(allocator->snapshot({0, 0}, false).segments) {
  return allocator->snapshot({0, 0}, /*include_traces=*/false).segments;
}
template <class Allocator>
auto segments(Allocator* allocator, long) { return allocator->snapshot().segments; }

inline void snapshot() {
  if (!attached) return;
  struct Cutting {
    Cutting() { next_cut_device = 0; }
    ~Cutting() { next_cut_device = -1; }
  } cutting;
  for (const auto& segment : segments(caching::get(), 0)) {
    auto& rows = snapshots->rows[{snapshots->last, segment.device}];
    auto [pool_high, pool_low] = segment.owner_private_pool_id;
    uint32_t origin = tracker->origin(0, uint64_t(segment.stream), pool_high, pool_low);
    auto add = [&](uint8_t action, uint64_t address, int64_t requested, int64_t size) {
      uint8_t flags = pool_high || pool_low ? kPrivatePool : 0;
      rows.push_back({0, address, requested, size, 0, origin, 0, segment.device, action, 0, flags});
    };
    uint64_t address = segment.address;
    add(segment.is_expandable ? kSegmentMap : kSegmentAlloc, address, segment.total_size, segment.total_size);
    for (const auto& block : segment.blocks) {
      if (block.active) add(kAlloc, address, block.requested_size, block.size);
      if (block.active && !block.allocated) add(kFreeRequested, address, 0, 0);
      address += block.size;
    }
  }
}

// Puts the allocator's counters in the ring at a point where they are known to hold.
inline void check(int8_t device) {
  for (int attempt = 0; attempt < 8; ++attempt) {
    uint64_t seen = tracker->ring.seen(device);
    auto stats = caching::getDeviceStats(device);
    Event counters{ticks(), 0, stats.allocated_bytes[0].current, stats.reserved_bytes[0].current, 0, 0, 0, device, kCheck};
    if (tracker->ring.push_check(counters, seen)) return;
  }
}

inline std::pair<int64_t, int64_t> reserved_and_retries(int device) {
  auto stats = caching::getDeviceStats(device);
  return {stats.reserved_bytes[0].current, stats.num_alloc_retries};
}

inline std::pair<int64_t, int64_t> allocated_and_reserved(int device) {
  auto stats = caching::getDeviceStats(device);
  return {stats.allocated_bytes[0].current, stats.reserved_bytes[0].current};
}

inline double memory_fraction(int device) { return caching::getMemoryFraction(device); }

// torch keeps only the last text that it was given, but expandable segments stay on after one that leaves them out.
inline std::string settings() {
  std::string text = Config::last_allocator_settings();
  if (!Config::expandable_segments() || text.find("expandable_segments") != text.npos) return text;
  return text + (text.empty() ? "" : ",") + "expandable_segments:True";
}

}  // namespace gpuviz::device
