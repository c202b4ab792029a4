// The tracker on PyTorch's caching device allocator.
#pragma once
#ifdef GPUVIZ_HIP
#include <c10/hip/HIPAllocatorConfig.h>
#include <c10/hip/HIPCachingAllocator.h>
#else
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#endif

#include "facts/model_calls.h"
#include "owners.h"
#include "shapes/shape_watch.h"
#include "transport/snapshots.h"

// Newer versions of torch deprecate the CUDA allocator's settings, but they are the only ones that every version obeys.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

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

[[gnu::cold, gnu::noinline]] inline void cut_next_device() {
  snapshots->cut(next_cut_device);
  ++next_cut_device;
}

// Settings can change at any time with no event, so each allocation carries those that decided its size.
inline void note_policy(Event& event) {
  event.divisions = std::min<size_t>(Config::roundup_power2_divisions(event.requested), 128);
  if (event.requested <= 1 << 20) return;  // the others do not bear on the small pool
  size_t max_split = Config::max_split_size();
  event.max_split_mib = max_split == SIZE_MAX ? 0 : std::min<size_t>(max_split >> 20, UINT32_MAX);
  if (Config::expandable_segments()) event.flags |= kExpandable;
}

// Tells, from an address alone, that a block cannot be the first of a private pool's segment.
class PrivateSegments {
 public:
  void add(uint64_t address) { bits_ |= address; }
  void snapshot_added() { complete_in_ = generation.load(); }
  bool may_start_at(uint64_t address) const { return complete_in_ != generation || !(address & ~bits_); }

 private:
  std::atomic<uint64_t> bits_{0};  // Every bit that is set in the address of some segment. They are highly aligned.
  std::atomic<uint32_t> complete_in_{0};  // The generation in which older segments were added too.
};
inline PrivateSegments private_segments;

// No event says that a MemPool has no_split. Replay tells it from the count of split blocks after an allocation in an
// empty segment. That count is slow to get, so the blocks further into a segment go without it.
[[gnu::cold, gnu::noinline]] inline void note_private_pool(Event& event) {
  event.flags |= kPrivatePool;
  if (!private_segments.may_start_at(event.address)) return;
  if (caching::getDeviceStats(event.device).inactive_split[0].current % 2) event.flags |= kOddHoles;
}

// One straight run of code takes fewer cache lines than many small functions do.
[[gnu::flatten]] inline void on_allocation(Thread& thread, Event& event, bool in_private_pool) {
  note_policy(event);
  model_calls::allocating(thread, event.device, event.time);
  event.owner = owners::current(thread);
  shape_watch::note(thread, event, event.address);
  if (in_private_pool) note_private_pool(event);
  tracker->ring.push(event);
  step_timer->allocated(thread, event.device, in_private_pool);
}

[[gnu::cold, gnu::noinline]] inline void on_rare_event(Thread& thread, Event& event, bool in_private_pool) {
  uint8_t action = event.action;
  if (action > kAnnotate) return;
  if (action == kOom || action == kSegmentAlloc || action == kSegmentMap)
    model_calls::allocating(thread, event.device, event.time);
  if (action != kSnapshot && action != kAnnotate) event.owner = owners::current(thread);
  if (action == kOom) shape_watch::note(thread, event, /*address=*/0);
  if (action == kSegmentAlloc && in_private_pool) private_segments.add(event.address);
  tracker->ring.push(event);
}

// Runs under the device's lock, where taking the GIL would deadlock.
template <class Entry>
void on_entry(const Entry& entry) {
  if (uint8_t(entry.action_) == kSnapshot && next_cut_device >= 0) return cut_next_device();
  Thread& thread = Thread::current();
  PoolId pool = entry.mempool_;
  Event event = new_event(uint8_t(entry.action_), entry.device_, entry.time_.approx_t_);
  event.address = entry.addr_;
  event.requested = entry.size_;
  event.origin = thread.origin.on(uint64_t(entry.stream_), pool);
  if (event.action == kFreeRequested)
    tracker->ring.request_free(event);
  else if (event.action == kFreeCompleted)
    tracker->ring.complete_free(event);
  else if (event.action == kAlloc)
    on_allocation(thread, event, pool != kDefaultPool);
  else
    on_rare_event(thread, event, pool != kDefaultPool);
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
auto segments(Allocator* allocator, long) {
  return allocator->snapshot().segments;
}

inline void snapshot() {
  if (!attached) return;
  struct Cutting {
    Cutting() { next_cut_device = 0; }
    ~Cutting() { next_cut_device = -1; }
  } cutting;
  for (const auto& segment : segments(caching::get(), 0)) {
    auto& rows = snapshots->rows[{snapshots->last, segment.device}];
    PoolId pool = segment.owner_private_pool_id;
    uint32_t origin = tracker->origins.id(0, uint64_t(segment.stream), pool);
    if (pool != kDefaultPool) private_segments.add(segment.address);
    auto add = [&](uint8_t action, uint64_t address, int64_t requested, int64_t size) {
      Event& row = rows.emplace_back(new_event(action, segment.device, 0));
      row.address = address;
      row.requested = requested;
      row.size = size;
      row.origin = origin;
      if (pool != kDefaultPool) row.flags = kPrivatePool;
    };
    uint64_t address = segment.address;
    add(segment.is_expandable ? kSegmentMap : kSegmentAlloc, address, segment.total_size, segment.total_size);
    for (const auto& block : segment.blocks) {
      if (block.active) add(kAlloc, address, block.requested_size, block.size);
      if (block.active && !block.allocated) add(kFreeRequested, address, 0, 0);
      address += block.size;
    }
  }
  private_segments.snapshot_added();
}

// Puts the allocator's counters in the ring at a point where they are known to hold.
inline void check(int8_t device) {
  for (int attempt = 0; attempt < 8; ++attempt) {
    uint64_t seen = tracker->ring.seen(device);
    auto stats = caching::getDeviceStats(device);
    Event counters = new_event(kCheck, device, ticks());
    counters.requested = stats.allocated_bytes[0].current;
    counters.size = stats.reserved_bytes[0].current;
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

#pragma GCC diagnostic pop
