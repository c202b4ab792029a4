// Counts and times torch's copies between host and device, and its waits. Each call goes on unchanged.
//
// Only torch's own libraries are redirected, so gpuviz's native calls to the runtime never come this way.
#pragma once
#ifdef GPUVIZ_HIP
#include <hip/hip_runtime_api.h>
#define GPUVIZ_RUNTIME(name) hip##name
#define GPUVIZ_RUNTIME_NAME(name) "hip" #name
#else
#include <cuda_runtime_api.h>
#define GPUVIZ_RUNTIME(name) cuda##name
#define GPUVIZ_RUNTIME_NAME(name) "cuda" #name
#endif

#include "../host.h"
#include "../owners.h"
#include "../redirect.h"
#include "sums.h"

namespace gpuviz::transfers {

using Status = GPUVIZ_RUNTIME(Error_t);
using Stream = GPUVIZ_RUNTIME(Stream_t);
using Direction = GPUVIZ_RUNTIME(MemcpyKind);
constexpr Status kSuccess = GPUVIZ_RUNTIME(Success);
#ifdef GPUVIZ_HIP
using PointerAttributes = hipPointerAttribute_t;
#else
using PointerAttributes = cudaPointerAttributes;
#endif

// These are looked up where torch finds them, since this library is not always linked against the runtime.
inline Status (*peek_at_error)();
inline Status (*clear_error)();
inline Status (*pointer_attributes)(PointerAttributes*, const void*);
inline Status (*is_capturing)(Stream, GPUVIZ_RUNTIME(StreamCaptureStatus) *);

// The runtime keeps one error for each thread, so a question of ours must neither replace the job's nor leave its own.
template <class Question>
bool is_answered(Question ask) {
  if (peek_at_error() != kSuccess) return false;
  if (ask() == kSuccess) return true;
  static_cast<void>(clear_error());
  return false;
}

enum class Place { kUnknown, kPageable, kPinned, kDevice };

inline Place place_of(const void* address) {
  // `.item()` pins a block for each value, and this spares it the question.
  if (host::pinned_blocks->is_newest(address)) return Place::kPinned;
  PointerAttributes attributes{};
  if (!is_answered([&] { return pointer_attributes(&attributes, address); })) return Place::kUnknown;
  if (attributes.type == GPUVIZ_RUNTIME(MemoryTypeUnregistered)) return Place::kPageable;
  return attributes.type == GPUVIZ_RUNTIME(MemoryTypeHost) ? Place::kPinned : Place::kDevice;
}

// A copy that a graph captures does not run now, and its replays make no call. The default stream cannot be captured.
inline bool is_captured(Stream stream) {
  auto status = GPUVIZ_RUNTIME(StreamCaptureStatusNone);
  return stream && is_answered([&] { return is_capturing(stream, &status); }) &&
         status != GPUVIZ_RUNTIME(StreamCaptureStatusNone);
}

inline void count(Kind kind, Memory memory, size_t bytes, int64_t began, int64_t ended) {
  Thread& thread = Thread::current();
  Callers::Walk walk(thread.callers);
  if (!walk || thread.makes_own_calls) return;
  const Caller& caller = thread.callers.of_operator();
  Key key{caller.site.stack, kind, memory, is_in_graph_task(), false};
  if (key.in_backward && !caller.module_is_innermost) {
    // The engine's own thread has a stack only inside a hook or an autograd.Function. Elsewhere the forward line tells.
    owners::follow_backward(thread.autograd);
    if (!key.stack) key.stack = thread.autograd.backward_site.stack;
  }
  sums->add(thread, key, bytes, began, ended);
}

inline void count_copy(const void* to, const void* from, size_t bytes, Direction direction, Stream stream,
                       int64_t began, int64_t ended) {
  bool to_device = direction == GPUVIZ_RUNTIME(MemcpyHostToDevice);
  if (direction == GPUVIZ_RUNTIME(MemcpyDefault)) {
    Place target = place_of(to), source = place_of(from);
    to_device = target == Place::kDevice;
    if (target == Place::kUnknown || source == Place::kUnknown || to_device == (source == Place::kDevice)) return;
  }
  if (!bytes || is_captured(stream)) return;
  Place host = place_of(to_device ? from : to);
  Memory memory = host == Place::kPinned ? kPinnedMemory : host == Place::kPageable ? kPageable : kUnknownMemory;
  count(to_device ? kToDevice : kToHost, memory, bytes, began, ended);
}

template <class Copy>
Status timed_copy(void* to, const void* from, size_t bytes, Direction direction, Stream stream, Copy copy) {
  if (direction == GPUVIZ_RUNTIME(MemcpyDeviceToDevice) || direction == GPUVIZ_RUNTIME(MemcpyHostToHost)) return copy();
  int64_t began = ticks();
  Status status = copy();
  int64_t ended = ticks();
  if (status == kSuccess && sums->is_on) guarded([&] { count_copy(to, from, bytes, direction, stream, began, ended); });
  return status;
}

template <class Wait>
Status timed_wait(Wait wait) {
  int64_t began = ticks();
  Status status = wait();
  int64_t ended = ticks();
  if (status == kSuccess && sums->is_on) guarded([&] { count(kWait, kUnknownMemory, 0, began, ended); });
  return status;
}

inline Status copy_async(void* to, const void* from, size_t bytes, Direction direction, Stream stream) {
  return timed_copy(to, from, bytes, direction, stream,
                    [&] { return original<copy_async>(to, from, bytes, direction, stream); });
}
inline Status copy(void* to, const void* from, size_t bytes, Direction direction) {
  return timed_copy(to, from, bytes, direction, nullptr, [&] { return original<copy>(to, from, bytes, direction); });
}
inline Status stream_synchronize(Stream stream) {
  return timed_wait([&] { return original<stream_synchronize>(stream); });
}
inline Status event_synchronize(GPUVIZ_RUNTIME(Event_t) event) {
  return timed_wait([&] { return original<event_synchronize>(event); });
}
inline Status device_synchronize() { return timed_wait(original<device_synchronize>); }

#ifdef GPUVIZ_HIP
// On ROCm torch copies and waits in this one call. It counts as both, as `.item()` does on CUDA.
inline Status copy_and_wait(void* to, const void* from, size_t bytes, Direction direction, Stream stream) {
  Status status = timed_copy(to, from, bytes, direction, stream,
                             [&] { return original<copy_and_wait>(to, from, bytes, direction, stream); });
  return timed_wait([&] { return status; });
}
#endif

inline std::vector<Redirect>* redirects = nullptr;

// This takes the loader's lock, so it is kept apart from `watch`, which runs inside the job's CUDA initialisation.
inline void find() {
  redirects = new std::vector<Redirect>{
      Redirect::to_runtime<copy_async>(GPUVIZ_RUNTIME_NAME(MemcpyAsync)),
      Redirect::to_runtime<stream_synchronize>(GPUVIZ_RUNTIME_NAME(StreamSynchronize)),
      Redirect::to_runtime<copy>(GPUVIZ_RUNTIME_NAME(Memcpy)),
      Redirect::to_runtime<event_synchronize>(GPUVIZ_RUNTIME_NAME(EventSynchronize)),
      Redirect::to_runtime<device_synchronize>(GPUVIZ_RUNTIME_NAME(DeviceSynchronize)),
#ifdef GPUVIZ_HIP
      Redirect::to_runtime<copy_and_wait>("hipMemcpyWithStream"),
#endif
  };
  const Redirect& first = redirects->front();
  first.find_beside(GPUVIZ_RUNTIME_NAME(PeekAtLastError), peek_at_error);
  first.find_beside(GPUVIZ_RUNTIME_NAME(GetLastError), clear_error);
  first.find_beside(GPUVIZ_RUNTIME_NAME(PointerGetAttributes), pointer_attributes);
  first.find_beside(GPUVIZ_RUNTIME_NAME(StreamIsCapturing), is_capturing);
}

inline void restore() {
  sums->is_on = false;
  for (const Redirect& redirect : *redirects) redirect.set(false);
}

// Returns false, with nothing changed, unless every call can be seen. Part of them would give wrong counts.
inline bool watch() {
  bool can_ask = peek_at_error && clear_error && pointer_attributes && is_capturing;
  auto is_set = [](const Redirect& redirect) { return !redirect.is_called() || redirect.set(true); };
  if (!can_ask || !std::ranges::all_of(*redirects, is_set)) return restore(), false;
  sums->start();
  return true;
}

}  // namespace gpuviz::transfers
