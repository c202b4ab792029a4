// Stands between PyTorch's caching allocator and the CUDA runtime. A segment that the device has no room for is made
// in pinned host memory, which kernels reach at the same address.
//
// These functions run under the allocator's lock, on any thread, so they never call Python.
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "import_tables.h"

namespace {

// The runtime's own numbers, which spare this file its headers.
enum Status { kOk = 0, kOutOfMemory = 2 };
constexpr unsigned kPortableAndMapped = 1 | 2;
constexpr int kRelaxedCapture = 2;

constexpr char kAllocatorLibrary[] = "libc10_cuda.so";
constexpr size_t kUnlimited = SIZE_MAX / 2;

// The function that torch's own call would reach: a preloaded library's, or else that of the runtime which it loaded.
void* find(const char* name) {
  if (void* function = dlsym(RTLD_DEFAULT, name)) return function;
  void* library = dlopen(kAllocatorLibrary, RTLD_LAZY | RTLD_NOLOAD);
  return library ? dlsym(library, name) : nullptr;
}

template <class... Arguments>
auto runtime_function(const char* name) {
  return reinterpret_cast<int (*)(Arguments...)>(find(name));
}

namespace cuda {
const auto malloc = runtime_function<void**, size_t>("cudaMalloc");
const auto free = runtime_function<void*>("cudaFree");
const auto host_alloc = runtime_function<void**, size_t, unsigned>("cudaHostAlloc");
const auto free_host = runtime_function<void*>("cudaFreeHost");
const auto memory_info = runtime_function<size_t*, size_t*>("cudaMemGetInfo");
const auto get_device = runtime_function<int*>("cudaGetDevice");
const auto set_device = runtime_function<int>("cudaSetDevice");
const auto synchronize = runtime_function<>("cudaDeviceSynchronize");
const auto take_error = runtime_function<>("cudaGetLastError");
const auto exchange_capture_mode = runtime_function<int*>("cudaThreadExchangeStreamCaptureMode");
}  // namespace cuda

int* const log_level = static_cast<int*>(find("FLAGS_caffe2_log_level"));

// Outside this mode, an allocation on any thread would ruin a graph that is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cuda::exchange_capture_mode(&mode_); }
  ~RelaxedCapture() { cuda::exchange_capture_mode(&mode_); }

 private:
  int mode_ = kRelaxedCapture;
};

class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    cuda::get_device(&previous_);
    if (previous_ != device_) cuda::set_device(device_);
  }
  ~OnDevice() {
    if (previous_ != device_) cuda::set_device(previous_);
  }

 private:
  int device_, previous_ = 0;
};

struct Segment {
  size_t size;
  int device;
  bool is_on_host;
};

struct Device {
  size_t held = 0, limit = kUnlimited;
};

// Python reads this as it is laid out here.
struct HostUse {
  uint64_t now = 0, most = 0;
  int64_t since = 0;
};

struct State {
  std::mutex lock;  // It is never held during a call of the runtime, which may wait for the device.
  std::map<void*, Segment> segments;
  std::map<int, Device> devices;
  HostUse host;
  size_t host_before_emptying = 0;  // Up to here the host's part grows with no emptying of the cache.
};
State& state = *new State;  // torch frees segments after static destructors have run.

std::atomic<size_t> host_limit{0}, headroom{0};
std::atomic<int> open_pools{0};
thread_local size_t refused_size = 0;
thread_local bool hides_total = false;

// torch logs each refusal as a failed allocation. One that only makes it empty its cache is none.
void silence_warnings(bool is_silent) {
  constexpr int kErrorsOnly = 2;
  static std::optional<int> own;
  std::lock_guard guard(state.lock);
  if (!log_level || is_silent == own.has_value()) return;
  if (is_silent)
    own = std::exchange(*log_level, std::max(*log_level, kErrorsOnly));
  else
    *log_level = *std::exchange(own, std::nullopt);
}

bool reserve_on_device(int device, size_t size) {
  size_t free = 0, total = 0;
  if (cuda::memory_info(&free, &total) == kOk && free < size + std::min<size_t>(headroom, total / 8)) return false;
  std::lock_guard guard(state.lock);
  Device& own = state.devices[device];
  if (own.held + size > own.limit) return false;
  own.held += size;
  return true;
}

// After a refusal, torch empties its cache and asks again, unless a graph's or a MemPool's pool is open. Pinning is
// slow, so once the job has spilled, the cache is emptied only when the host's part has grown by a quarter.
bool reserve_on_host(size_t size, bool is_second_request) {
  std::lock_guard guard(state.lock);
  size_t wanted = state.host.now + size;
  if (wanted > host_limit) return false;
  if (is_second_request)
    state.host_before_emptying = std::max(state.host_before_emptying, wanted + wanted / 4);
  else if (open_pools <= 0 && (!state.host.now || wanted > state.host_before_emptying))
    return false;
  state.host.now = wanted;
  return true;
}

int settle(int status, void* address, Segment segment) {
  std::lock_guard guard(state.lock);
  if (status != kOk) {
    (segment.is_on_host ? state.host.now : state.devices[segment.device].held) -= segment.size;
    return status;
  }
  state.segments[address] = segment;
  if (segment.is_on_host) {
    state.host.most = std::max(state.host.most, state.host.now);
    auto now = std::chrono::system_clock::now().time_since_epoch();
    if (!state.host.since) state.host.since = std::chrono::nanoseconds(now).count();
  }
  return kOk;
}

int allocate(void** address, size_t size) {
  RelaxedCapture relaxed;
  bool is_second_request = std::exchange(refused_size, 0) == size;
  silence_warnings(false);
  int device = 0;
  if (int status = cuda::get_device(&device)) return status;
  if (reserve_on_device(device, size)) {
    int status = cuda::malloc(address, size);
    if (settle(status, *address, {size, device, false}) != kOutOfMemory) return status;
    cuda::take_error();  // The job's next check would find it.
  }
  if (reserve_on_host(size, is_second_request)) {
    int status = cuda::host_alloc(address, size, kPortableAndMapped);
    if (settle(status, *address, {size, device, true}) == kOk) return kOk;
    cuda::take_error();
  }
  refused_size = is_second_request ? 0 : size;
  silence_warnings(!is_second_request);
  return kOutOfMemory;
}

int release(void* address) {
  std::unique_lock guard(state.lock);
  auto found = state.segments.extract(address);
  Segment segment = found ? found.mapped() : Segment{};
  if (found) (segment.is_on_host ? state.host.now : state.devices[segment.device].held) -= segment.size;
  guard.unlock();
  if (!segment.is_on_host) return cuda::free(address);
  // torch counts on cudaFree to wait for the kernels that still use the segment. cudaFreeHost does not promise that.
  RelaxedCapture relaxed;
  OnDevice on(segment.device);
  if (int status = cuda::synchronize()) return status;
  return cuda::free_host(address);
}

// Before 2.10, torch cannot be rid of a limit: a fraction of 1 leaves the device's size as one.
int memory_info(size_t* free, size_t* total) {
  int status = cuda::memory_info(free, total);
  if (hides_total) *total = size_t(1) << 50;
  return status;
}

bool point(const char* name, auto* function) {
  auto entries = gpuviz::ImportSearch::find(name, {kAllocatorLibrary});
  for (const gpuviz::ImportEntry& entry : entries) {
    void* page = reinterpret_cast<void*>(gpuviz::page_of(uintptr_t(entry.address)));
    if (entry.is_read_only && mprotect(page, getpagesize(), PROT_READ | PROT_WRITE)) return false;
    std::atomic_ref<void*>(*entry.address) = reinterpret_cast<void*>(function);
    if (entry.is_read_only) mprotect(page, getpagesize(), PROT_READ);
  }
  return !entries.empty();
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

bool gpuviz_start() {
  {
    std::lock_guard guard(state.lock);
    std::erase_if(state.segments, [](const auto& each) { return !each.second.is_on_host; });
    state.devices.clear();
    state.host = {.now = state.host.now};
    state.host_before_emptying = 0;
  }
  open_pools = 0;
  return cuda::host_alloc && point("cudaFree", release) && point("cudaMemGetInfo", memory_info) &&
         point("cudaMalloc", allocate);
}

// A segment that is still in host memory must never reach cudaFree, so its redirection then stays.
void gpuviz_stop() {
  if (!cuda::host_alloc) return;
  point("cudaMalloc", cuda::malloc);
  point("cudaMemGetInfo", cuda::memory_info);
  silence_warnings(false);
  std::unique_lock guard(state.lock);
  bool is_all_back = !state.host.now;
  guard.unlock();
  if (is_all_back) point("cudaFree", cuda::free);
}

// Counts a segment that was made before the start.
void gpuviz_adopt(void* address, size_t size, int device) {
  std::lock_guard guard(state.lock);
  if (state.segments.emplace(address, Segment{size, device, false}).second) state.devices[device].held += size;
}

void gpuviz_set_device_limit(int device, size_t bytes) {
  std::lock_guard guard(state.lock);
  state.devices[device].limit = bytes;
}

void gpuviz_set_host_limit(size_t bytes) { host_limit = bytes; }
void gpuviz_set_headroom(size_t bytes) { headroom = bytes; }
void gpuviz_count_open_pools(int change) { open_pools += change; }
void gpuviz_hide_total(bool hides) { hides_total = hides; }

void gpuviz_host_use(HostUse* out) {
  std::lock_guard guard(state.lock);
  *out = state.host;
}

bool gpuviz_is_on_host(void* address) {
  std::lock_guard guard(state.lock);
  auto after = state.segments.upper_bound(address);
  if (after == state.segments.begin()) return false;
  const auto& [start, segment] = *std::prev(after);
  return segment.is_on_host && uintptr_t(address) - uintptr_t(start) < segment.size;
}

// What PyTorch holds on the device and what is free there. It is 0 if that is unknown.
size_t gpuviz_room(int device) {
  auto held = [&] {
    std::lock_guard guard(state.lock);
    return state.devices[device].held;
  };
  RelaxedCapture relaxed;
  OnDevice on(device);
  size_t before = held(), free = 0, total = 0;
  return cuda::memory_info(&free, &total) == kOk && held() == before ? before + free : 0;
}

}  // extern "C"
#pragma GCC visibility pop
