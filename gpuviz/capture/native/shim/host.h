// CPU and pinned tensors. Neither allocator takes a tracker, so each is wrapped: the wrapper delegates
// everything and swaps the deleter. Tensors keep pointers to it, so it lives as long as the process.
#pragma once
#include <c10/core/CPUAllocator.h>
#include <c10/util/flat_hash_map.h>
#ifdef GPUVIZ_PINNED
#include <ATen/core/CachingHostAllocator.h>
#endif

#include "facts/model_calls.h"
#include "owners.h"
#include "redirect.h"
#include "shapes/shape_watch.h"
#include "transport/snapshots.h"

namespace gpuviz::host {

// The live blocks of one allocator, which has no snapshot of its own to resynchronise from.
class Blocks {
 public:
  explicit Blocks(int8_t device) : device_(device) {}
  std::atomic<bool> watched{false};

  int64_t bytes() {
    std::lock_guard<std::mutex> guard(lock_);
    return bytes_;
  }

  // Whether this is the address of the last block that was allocated, and that block is still alive.
  bool is_newest(const void* address) const { return newest_.load(std::memory_order_relaxed) == uint64_t(address); }

  [[gnu::flatten]] void allocated(void* context, void* address, int64_t requested, int64_t size) {
    Thread& thread = Thread::current();
    Event event = new_event(kAlloc, device_, 0);
    event.address = uint64_t(address);
    event.requested = requested;
    event.size = size;
    if (thread.steps.call_is_due && device_ == kCpu) model_calls::note_call(thread, device_, ticks());
    event.owner = owners::current(thread);
    event.origin = thread.origin.on_host();
    shape_watch::note(thread, event, event.address);
    std::lock_guard<std::mutex> guard(lock_);
    event.time = ticks();
    live_[context] = event;
    bytes_ += size;
    newest_.store(event.address, std::memory_order_relaxed);
    tracker->ring.push(event);
  }

  [[gnu::flatten]] void freed(void* context) {
    uint32_t origin = Thread::current().origin.on_host();
    std::lock_guard<std::mutex> guard(lock_);
    auto block = live_.find(context);
    if (block == live_.end()) return;  // It is older than the recording, or oneDNN's.
    Event event = new_event(kFreeRequested, device_, ticks());
    event.address = block->second.address;
    event.origin = origin;
    bytes_ -= block->second.size;
    newest_.store(0, std::memory_order_relaxed);
    live_.erase(block);
    tracker->ring.request_free(event);
    event.action = kFreeCompleted;
    tracker->ring.complete_free(event);
  }

  void snapshot() {
    if (!watched) return;
    std::lock_guard<std::mutex> guard(lock_);
    snapshots->cut(device_);
    auto& rows = snapshots->rows[{snapshots->last, device_}];
    for (const auto& [context, block] : live_) rows.emplace_back(block).time = 0;
  }

  void stop_watching() {
    watched = false;
    std::lock_guard<std::mutex> guard(lock_);
    live_ = Table();
    bytes_ = 0;
    newest_ = 0;
  }

 private:
  // It is flat, since a node for each block would churn the job's heap. The key is the deleter's context.
  using Table = ska::flat_hash_map<void*, Event>;
  const int8_t device_;
  std::mutex lock_;
  int64_t bytes_ = 0;
  std::atomic<uint64_t> newest_{0};
  Table live_;
};
inline Blocks *cpu_blocks = nullptr, *pinned_blocks = nullptr;

template <Blocks*& blocks>
struct Deleter {
  static inline std::atomic<c10::DeleterFnPtr> original{nullptr};

  static void free(void* context) {
    if (blocks->watched) guarded([&] { blocks->freed(context); });  // before the address can be reused
    original.load()(context);
  }

  static void watch(c10::DataPtr& data, int64_t requested, int64_t size) {
    if (!blocks->watched || !data.get() || !data.compare_exchange_deleter(original, free)) return;
    guarded([&] { blocks->allocated(data.get_context(), data.get(), requested, size); });
  }
};

struct CpuAllocator final : c10::Allocator {
  c10::Allocator* inner = nullptr;

  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr data = inner->allocate(bytes);
    Deleter<cpu_blocks>::watch(data, bytes, bytes);
    return data;
  }
  c10::DeleterFnPtr raw_deleter() const override { return Deleter<cpu_blocks>::free; }
  bool is_simple_data_ptr(const c10::DataPtr& data) const override { return inner->is_simple_data_ptr(data); }
  void copy_data(void* to, const void* from, size_t bytes) const override { inner->copy_data(to, from, bytes); }
};

inline CpuAllocator* const cpu_wrapper = new CpuAllocator;

// A storage that is made with no tensor, as by deepcopy and pickle, asks for the default allocator by name.
inline c10::Allocator* default_cpu_allocator() {
  c10::Allocator* allocator = original<default_cpu_allocator>();
  return allocator == cpu_wrapper->inner ? cpu_wrapper : allocator;
}
inline const Redirect* bare_storages = nullptr;

inline void find_default_cpu_allocator() {
  bare_storages = new Redirect(Redirect::to<default_cpu_allocator>("_ZN3c1022GetDefaultCPUAllocatorEv"));
}

// Returns false where the program has an allocator of its own that cannot be wrapped.
inline bool watch_cpu(bool on) {
  CpuAllocator* wrapper = cpu_wrapper;
  c10::Allocator* current = c10::GetCPUAllocator();
  if (!on) {
    if (allowed.import_tables) bare_storages->set(false);
    if (current == wrapper) c10::SetCPUAllocator(wrapper->inner);
    cpu_blocks->stop_watching();
    return true;
  }
  if (current != wrapper) {
    if (!current->raw_deleter() || (wrapper->inner && wrapper->inner != current)) return false;
    wrapper->inner = current;
    Deleter<cpu_blocks>::original = current->raw_deleter();
    c10::SetCPUAllocator(wrapper);
  }
  cpu_blocks->watched = c10::GetCPUAllocator() == wrapper;
  if (cpu_blocks->watched && allowed.import_tables) bare_storages->set(true);
  return cpu_blocks->watched;
}

#ifdef GPUVIZ_PINNED
// The build defines GPUVIZ_PINNED only if it knows every virtual method, and GPUVIZ_HAS_* for those that vary.
struct PinnedAllocator final : at::HostAllocator {
  at::HostAllocator* inner = nullptr;

  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr data = inner->allocate(bytes);
    auto* block =
        static_cast<at::HostBlock<c10::Stream>*>(data.get_context());  // its stream type moves no field we read
    if (!block || block == data.get()) return data;
    c10::DeleterFnPtr none = nullptr;
    Deleter<pinned_blocks>::original.compare_exchange_strong(none, data.get_deleter());
    Deleter<pinned_blocks>::watch(data, bytes, block->size_);
    return data;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { inner->copy_data(to, from, bytes); }
  bool record_event(void* data, void* context, c10::Stream stream) override {
    return inner->record_event(data, context, stream);
  }
  void empty_cache() override { inner->empty_cache(); }
  at::HostStats get_stats() override { return inner->get_stats(); }
  void reset_accumulated_stats() override { inner->reset_accumulated_stats(); }
  void reset_peak_stats() override { inner->reset_peak_stats(); }
#ifdef GPUVIZ_HAS_begin_allocate_to_pool
  void begin_allocate_to_pool(c10::MempoolId_t pool, std::function<bool(c10::Stream)> filter) override {
    inner->begin_allocate_to_pool(pool, std::move(filter));
  }
  void end_allocate_to_pool(c10::MempoolId_t pool) override { inner->end_allocate_to_pool(pool); }
  void release_pool(c10::MempoolId_t pool) override { inner->release_pool(pool); }
#endif
#ifdef GPUVIZ_HAS_create_pool
  void create_pool(c10::MempoolId_t pool) override { inner->create_pool(pool); }
#endif
#ifdef GPUVIZ_HAS_begin_allocate_current_thread_to_pool
  void begin_allocate_current_thread_to_pool(c10::MempoolId_t pool) override {
    inner->begin_allocate_current_thread_to_pool(pool);
  }
  void end_allocate_current_thread_to_pool(c10::MempoolId_t pool) override {
    inner->end_allocate_current_thread_to_pool(pool);
  }
#endif
#ifdef GPUVIZ_HAS_get_pool_use_count
  int get_pool_use_count(c10::MempoolId_t pool) override { return inner->get_pool_use_count(pool); }
#endif
#ifdef GPUVIZ_HAS_retain_pool
  bool retain_pool(c10::MempoolId_t pool) override { return inner->retain_pool(pool); }
#endif
#ifdef GPUVIZ_HAS_is_host_mem_pool
  bool is_host_mem_pool(c10::MempoolId_t pool) override { return inner->is_host_mem_pool(pool); }
#endif
#ifdef GPUVIZ_HAS_record_history
  void record_history(bool on, c10::CachingDeviceAllocator::CreateContextFn recorder, size_t entries,
                      c10::CachingDeviceAllocator::RecordContext when, bool clear) override {
    inner->record_history(on, recorder, entries, when, clear);
  }
  bool is_history_enabled() const override { return inner->is_history_enabled(); }
  std::vector<at::HostSegmentInfo> get_segments() override { return inner->get_segments(); }
  std::vector<c10::CachingDeviceAllocator::TraceEntry> get_traces() override { return inner->get_traces(); }
#endif
#ifdef GPUVIZ_HAS_record_external_register
  void record_external_register(void* data, size_t bytes) override { inner->record_external_register(data, bytes); }
  void record_external_unregister(void* data) override { inner->record_external_unregister(data); }
#endif
};

inline bool watch_pinned(bool on) {
  static auto* wrapper = new PinnedAllocator;
  at::HostAllocator* current = at::getHostAllocator(at::kCUDA);
  if (!on) {
    if (current == wrapper) at::setHostAllocator(at::kCUDA, wrapper->inner);
    pinned_blocks->stop_watching();
    return true;
  }
  if (current != wrapper) {
    // Only torch's own allocator is known to hand out a HostBlock as the context.
    if (!current || !strstr(typeid(*current).name(), "CachingHostAllocator")) return false;
    wrapper->inner = current;
    at::setHostAllocator(at::kCUDA, wrapper);
  }
  pinned_blocks->watched = at::getHostAllocator(at::kCUDA) == wrapper;
  return pinned_blocks->watched;
}
#else
inline bool watch_pinned(bool) { return false; }
#endif

}  // namespace gpuviz::host
