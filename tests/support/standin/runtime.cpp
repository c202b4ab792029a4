// Just enough of the CUDA runtime, driver and NVML for PyTorch's real allocators to run with no GPU.
// Device addresses are made up and kernels do nothing, so tensors have no values.
// standin_launch_on keeps a stream busy for a while, and events and waits show that in their times.
// The interfaces are declared here as plain C, so that one source serves CUDA 12 and 13; the few
// that need the real header are in properties.cpp.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <unordered_map>

namespace {

enum Status { kOk = 0, kInvalid = 1, kOutOfMemory = 2, kNotReady = 600, kUnsupported = 801, kCapturing = 900 };
constexpr size_t kMiB = 1 << 20, kGranule = 2 * kMiB;
// What the driver reports beside PyTorch's segments.
constexpr size_t kContextBytes = 300 * kMiB, kNeighbourBytes = 100 * kMiB;

size_t setting(const char* name, size_t otherwise) { return getenv(name) ? atoll(getenv(name)) : otherwise; }
int device_count() { return setting("STANDIN_DEVICES", 1); }

class Memory {
 public:
  // Returns 0 if the device is full. The address doubles as the handle.
  uintptr_t take(int device, size_t bytes) {
    bytes = (bytes + kGranule - 1) / kGranule * kGranule;
    std::lock_guard<std::mutex> guard(lock_);
    if (taken_[device] + bytes > setting("STANDIN_MIB", 16384) * kMiB) return 0;
    taken_[device] += bytes;
    uintptr_t address = addresses(bytes);
    grants_[address] = {device, bytes};
    return address;
  }
  void give_back(uintptr_t address) {
    std::lock_guard<std::mutex> guard(lock_);
    if (auto grant = grants_.extract(address)) taken_[grant.mapped().first] -= grant.mapped().second;
  }
  // Back to back, the hardest case for replay. When they fall, the lowest is not also the oldest.
  uintptr_t addresses(size_t bytes) { return setting("STANDIN_FALLING", 0) ? next_ -= bytes : next_.fetch_add(bytes); }
  size_t taken(int device) { return taken_[device]; }

 private:
  std::mutex lock_;
  std::atomic<uintptr_t> next_{0x500000000000};
  std::atomic<size_t> taken_[16]{};
  std::unordered_map<uintptr_t, std::pair<int, size_t>> grants_;
};

// Pinned memory, up to STANDIN_HOST_MIB. A page that is never touched takes none of the real host's.
class HostMemory {
 public:
  void* take(size_t bytes) {
    std::lock_guard<std::mutex> guard(lock_);
    void* address = nullptr;
    if (taken + bytes > setting("STANDIN_HOST_MIB", 1 << 20) * kMiB || posix_memalign(&address, 512, bytes)) return 0;
    return taken += bytes, ++grants, sizes_[address] = bytes, address;
  }
  bool give_back(void* address) {
    std::lock_guard<std::mutex> guard(lock_);
    auto grant = sizes_.extract(address);
    if (grant) taken -= grant.mapped(), free(address);
    return bool(grant);
  }
  bool holds(const void* address) {
    std::lock_guard<std::mutex> guard(lock_);
    auto after = sizes_.upper_bound(const_cast<void*>(address));
    if (after == sizes_.begin()) return false;
    return uintptr_t(address) - uintptr_t(std::prev(after)->first) < std::prev(after)->second;
  }
  std::atomic<size_t> taken{0}, grants{0};

 private:
  std::mutex lock_;
  std::map<void*, size_t> sizes_;
};

int64_t now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

// Each stream is only the time at which its work is done.
class Streams {
 public:
  int64_t free_at(void* stream, int64_t not_before = 0, int64_t more_work = 0) {
    std::lock_guard<std::mutex> guard(lock_);
    int64_t time = free_at_[stream] = std::max({free_at_[stream], now(), not_before}) + more_work;
    all_free_at = std::max(all_free_at.load(), time);
    return time;
  }
  std::atomic<int64_t> all_free_at{0};

 private:
  std::mutex lock_;
  std::unordered_map<void*, int64_t> free_at_;
};

Memory& memory = *new Memory;  // torch frees after static destructors have run
HostMemory& host_memory = *new HostMemory;
Streams& streams = *new Streams;
std::atomic<uintptr_t> handles{0x10000};
std::atomic<bool> streams_busy{false};
std::atomic<unsigned> devices_touched{0};
std::atomic<int (*)()> before_record{nullptr};
std::atomic<size_t> early_host_frees{0};
std::atomic<int> pointer_error{kOk}, pageable_bytes_per_ns{0}, utilisation{-1}, computing_neighbours{1};
std::atomic<void*> capturing_stream{nullptr};  // The default stream cannot be captured.
std::atomic<uintptr_t> captured_us{0};
constexpr int kGraphTimeShift = 32;  // A graph's handle holds its length in microseconds, above this bit.
constexpr int kRelaxedCapture = 2;
thread_local int current_device = 0, last_error = kOk, capture_mode = 0;

int fail(int error) { return last_error = error; }
bool is_barred_by_capture() { return capturing_stream && capture_mode != kRelaxedCapture; }
bool is_capturing(void* stream) { return stream && stream == capturing_stream; }

template <class Value, class Given>
int put(Value* out, Given value) {
  return *out = Value(value), kOk;
}
int new_handle(uintptr_t* out) { return put(out, handles += 64); }
size_t used(int device) { return memory.taken(device) + kContextBytes + kNeighbourBytes; }
int wait_until(int64_t time) { return time > now() && usleep(std::max<int64_t>(time - now(), 0) / 1000), kOk; }
int unsupported() { return kUnsupported; }

}  // namespace

#define SUCCEEDS(name) \
  int name() { return kOk; }

extern "C" {

// For tests: while busy, no recorded event completes.
void standin_set_busy(bool busy) { streams_busy = busy; }
// It is called as each event is recorded, and returns that call's status.
void standin_before_record(int (*callback)()) { before_record = callback; }
void standin_set_last_error(int error) { last_error = error; }
void standin_fail_pointer_queries(int error) { pointer_error = error; }
void standin_set_pageable_rate(int bytes_per_ns) { pageable_bytes_per_ns = bytes_per_ns; }
// NVML reports this percentage, or none if it is negative. It lists the neighbour that computes only if `is_shared`.
void standin_set_utilisation(int percent, bool is_shared) { utilisation = percent, computing_neighbours = is_shared; }
void standin_launch_on(void* stream, int microseconds) {
  if (capturing_stream && stream == capturing_stream)
    captured_us += microseconds;
  else
    streams.free_at(stream, 0, microseconds * 1000ll);
}
// These are for nccl.cpp. During a capture, the time at which the work begins counts from the graph's start.
bool standin_is_capturing() { return capturing_stream; }
int64_t standin_launch_at(void* stream, int microseconds) {
  if (capturing_stream && stream) return captured_us.fetch_add(microseconds) * 1000;
  return streams.free_at(stream, 0, microseconds * 1000ll) - microseconds * 1000ll;
}
void standin_capture_ends(uintptr_t graph);
void standin_graph_begins(uintptr_t graph, int64_t time);
size_t standin_host_bytes() { return host_memory.taken; }
size_t standin_host_grants() { return host_memory.grants; }
bool standin_is_on_host(void* address) { return host_memory.holds(address); }
// How often pinned memory was freed while a stream was still at work.
size_t standin_early_host_frees() { return early_host_frees; }
unsigned standin_devices_touched() { return devices_touched; }
size_t standin_total_bytes() { return setting("STANDIN_MIB", 16384) * kMiB + kContextBytes + kNeighbourBytes; }

int cudaGetDeviceCount(int* count) { return put(count, device_count()); }
int cudaGetDevice(int* device) { return put(device, current_device); }
int cudaSetDevice(int device) { return devices_touched |= 1 << device, put(&current_device, device); }
int cudaGetLastError() {
  int error = last_error;
  return last_error = kOk, error;
}
int cudaPeekAtLastError() { return last_error; }
int cudaDriverGetVersion(int* version) { return put(version, 13000); }
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return put(least, 0), put(greatest, -3); }
int cudaMemGetInfo(size_t* free, size_t* total) {
  return put(total, standin_total_bytes()), put(free, *total - used(current_device));
}
int cudaMalloc(uintptr_t* address, size_t bytes) {
  devices_touched |= 1 << current_device;
  if (is_barred_by_capture()) return fail(kCapturing);
  return (*address = memory.take(current_device, bytes)) ? kOk : last_error = kOutOfMemory;
}
int cudaFree(void* address) {
  return host_memory.holds(address) ? fail(kInvalid) : (memory.give_back(uintptr_t(address)), kOk);
}
int cudaHostAlloc(void** address, size_t bytes) {
  if (is_barred_by_capture()) return fail(kCapturing);
  return usleep(50), (*address = host_memory.take(bytes)) ? kOk : fail(kOutOfMemory);
}
int cudaFreeHost(void* address) {
  early_host_frees += streams.all_free_at > now();
  return !address || host_memory.give_back(address) ? kOk : fail(kInvalid);
}
int cudaPointerGetAttributes(int* type, const void* address) {
  if (int error = pointer_error) return fail(error);
  return put(type, host_memory.holds(address) ? 1 : 0);
}
int cudaStreamCreateWithPriority(uintptr_t* stream) { return new_handle(stream); }
int cudaStreamCreateWithFlags(uintptr_t* stream) { return new_handle(stream); }
// An event is the time at which it completes.
int cudaEventCreateWithFlags(int64_t** event) { return put(event, new int64_t()); }
int cudaEventRecord(int64_t* event, void* stream) {
  auto callback = before_record.load();
  int status = callback ? callback() : kOk;
  if (status == kOk) return put(event, streams.free_at(stream));
  last_error = status;
  return status;
}
int cudaEventRecordWithFlags(int64_t* event, void* stream) { return cudaEventRecord(event, stream); }
int cudaEventQuery(int64_t* event) { return streams_busy || *event > now() ? kNotReady : kOk; }
int cudaEventElapsedTime(float* milliseconds, int64_t* start, int64_t* end) {
  return put(milliseconds, (*end - *start) / 1e6);
}
int cudaDeviceSynchronize() { return capturing_stream ? fail(kCapturing) : wait_until(streams.all_free_at); }
int cudaStreamSynchronize(void* stream) { return wait_until(streams.free_at(stream)); }
int cudaEventSynchronize(int64_t* event) { return wait_until(*event); }
int cudaStreamWaitEvent(void* stream, int64_t* event) { return streams.free_at(stream, *event), kOk; }
// A capture keeps only the length of its work. It bars what CUDA bars meanwhile.
int cudaStreamBeginCapture(void* stream) { return captured_us = 0, capturing_stream = stream, kOk; }
int cudaStreamEndCapture(void*, uintptr_t* graph) {
  capturing_stream = nullptr;
  *graph = (handles += 64) | captured_us << kGraphTimeShift;
  return standin_capture_ends(*graph), kOk;
}
int cudaThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), kOk; }
int cudaStreamIsCapturing(void* stream, int* status) { return put(status, is_capturing(stream)); }
int cudaStreamGetCaptureInfo(void* stream, int* status, uint64_t* id) {
  if (id && is_capturing(stream)) *id = 1;
  return cudaStreamIsCapturing(stream, status);
}
int cudaStreamGetCaptureInfo_v2(void* stream, int* status, uint64_t* id) {
  return cudaStreamGetCaptureInfo(stream, status, id);
}
int cudaGraphGetNodes(void*, void*, size_t* count) { return put(count, 1); }
int cudaGraphInstantiateWithFlags(uintptr_t* executable, uintptr_t graph) { return put(executable, graph + 1); }
int cudaGraphLaunch(uintptr_t graph, void* stream) {
  return standin_graph_begins(graph - 1, standin_launch_at(stream, graph >> kGraphTimeShift)), kOk;
}
SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaUserObjectCreate)
SUCCEEDS(cudaGraphRetainUserObject)
SUCCEEDS(cudaGraphExecDestroy)
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return put(blocks, 1); }
SUCCEEDS(cudaEventDestroy)
// Nothing is copied. A large copy of pageable memory waits for its stream, and then takes the host's time.
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int kind, void* stream) {
  constexpr int kToDevice = 1, kToHost = 2;
  if (!pageable_bytes_per_ns || bytes < kMiB || (kind != kToDevice && kind != kToHost)) return kOk;
  if (host_memory.holds(kind == kToDevice ? from : to)) return kOk;
  return wait_until(streams.free_at(stream) + bytes / pageable_bytes_per_ns);
}
SUCCEEDS(cudaMemsetAsync)
SUCCEEDS(cudaLaunchKernel)
SUCCEEDS(cudaFuncSetAttribute)

// A pluggable allocator.
uintptr_t standin_plug_in(size_t bytes, int device) {
  return devices_touched |= 1 << device, memory.take(device, bytes);
}
void standin_plug_out(uintptr_t address) { memory.give_back(address); }

// The driver, for expandable segments.
int cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long, int* found) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(unsupported);
  return found ? put(found, 0) : kOk;
}
int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long flags,
                                     int* found) {
  return cudaGetDriverEntryPoint(name, function, flags, found);
}
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return put(flags, 0), put(active, devices_touched >> device & 1);
}
int cuCtxGetCurrent(uintptr_t* context) { return put(context, 1); }
int cuDeviceGet(int* device, int index) { return put(device, index); }
int cuDeviceGetAttribute(int* value) { return put(value, 0); }
int cuMemAddressReserve(uintptr_t* address, size_t bytes) { return put(address, memory.addresses(bytes)); }
int cuMemCreate(uintptr_t* handle, size_t bytes, const int* properties) {
  int device = properties[3];  // CUmemAllocationProp.location.id
  devices_touched |= 1 << device;
  return (*handle = memory.take(device, bytes)) ? kOk : kOutOfMemory;
}
int cuMemRelease(uintptr_t handle) { return memory.give_back(handle), kOk; }
SUCCEEDS(cuMemAddressFree)
SUCCEEDS(cuMemMap)
SUCCEEDS(cuMemUnmap)
SUCCEEDS(cuMemSetAccess)
SUCCEEDS(cuGetErrorString)

// NVML. A handle is the device's index plus one, and so is the last digit of its UUID.
struct MemoryInfo {
  unsigned version;
  size_t total, reserved, free, used;
};
struct Process {
  unsigned pid;
  size_t bytes;
  unsigned gpu_instance, compute_instance;
};
struct TwoProcesses {
  Process first, second;
};

static int list(TwoProcesses found, unsigned* count, Process* processes) {
  constexpr int kInsufficientSize = 7;
  bool fits = *count >= 2;
  *count = 2;
  if (!fits) return kInsufficientSize;
  processes[0] = found.first, processes[1] = found.second;
  return kOk;
}

SUCCEEDS(nvmlInit)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlInitWithFlags)
SUCCEEDS(nvmlShutdown)
SUCCEEDS(nvmlDeviceGetGpuFabricInfoV)
int nvmlDeviceGetCount_v2(int* count) { return put(count, device_count()); }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, uintptr_t* handle) { return put(handle, 1); }
int nvmlDeviceGetHandleByUUID(const char* uuid, uintptr_t* handle) { return put(handle, uuid[strlen(uuid) - 1] - '0'); }
int nvmlSystemGetDriverVersion(char* version) { return strcpy(version, "0.0"), kOk; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cudaDriverGetVersion(version); }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kInvalid; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kInvalid; }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count) { return put(count, 0); }
int nvmlDeviceGetMemoryInfo_v2(uintptr_t handle, MemoryInfo* info) {
  constexpr int kNotSupported = 3;
  if (setting("STANDIN_SHARES_HOST_MEMORY", 0)) return kNotSupported;  // GB10 answers so.
  size_t firmware = 64 * kMiB, total = standin_total_bytes(), in_use = used(handle - 1);
  return *info = {info->version, total + firmware, firmware, total - in_use, in_use}, kOk;
}
int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t handle, unsigned* count, Process* processes) {
  int status = list({{unsigned(getpid()), memory.taken(handle - 1) + kContextBytes}, {1, kNeighbourBytes / 2}}, count,
                    processes);
  return *count = 1 + computing_neighbours, status;
}
struct Sample {
  uint64_t microseconds, percent;
};
// A reading ends at each multiple of 20 ms, and the last 100 are kept.
int nvmlDeviceGetSamples(uintptr_t, int, uint64_t since, int* type, unsigned* count, Sample* samples) {
  constexpr int kNotSupported = 3, kNotFound = 6;
  constexpr uint64_t kPeriod = 20'000, kKept = 100;
  if (utilisation < 0) return kNotSupported;
  uint64_t last = std::chrono::system_clock::now().time_since_epoch().count() / 1000 / kPeriod;
  uint64_t first = std::max(since / kPeriod + 1, last + 1 - kKept);
  if (first > last) return kNotFound;
  *count = samples ? last + 1 - first : kKept;
  for (uint64_t i = 0; samples && i < *count; ++i) samples[i] = {(first + i) * kPeriod, uint64_t(utilisation)};
  return put(type, 1);
}
// One neighbour computes and draws, so it is in both lists. The other only draws, as a desktop does.
int nvmlDeviceGetGraphicsRunningProcesses_v3(uintptr_t, unsigned* count, Process* processes) {
  return list({{1, kNeighbourBytes / 2}, {2, kNeighbourBytes / 2}}, count, processes);
}

}  // extern "C"
