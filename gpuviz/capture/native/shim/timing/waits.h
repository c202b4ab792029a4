// Sees where the default stream is made to wait, which is what leaves a collective exposed.
//
// DDP and FSDP wait from C++, and torch has no hook that runs before a wait. So torch's calls to these four functions
// of the CUDA runtime pass through here, and go on unchanged.
#pragma once
#include "imports.h"
#include "step_timer.h"

namespace gpuviz::waits {

enum Function { kStreamWaitEvent, kStreamSynchronize, kEventSynchronize, kDeviceSynchronize, kFunctions };
inline Import* imports[kFunctions];
inline std::atomic<bool> are_redirected{false};

template <class... Arguments>
cudaError_t forward(Function function, bool may_stall, Arguments... arguments) {
  Stamp start;
  if (may_stall) guarded([&] { start = step_timer->stall_begins(/*on_host=*/function != kStreamWaitEvent); });
  cudaError_t status = reinterpret_cast<cudaError_t (*)(Arguments...)>(imports[function]->original())(arguments...);
  if (start && status == cudaSuccess) guarded([&] { step_timer->stall_ends(std::move(start)); });
  return status;
}

inline cudaError_t stream_wait_event(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return forward(kStreamWaitEvent, !stream, stream, event, flags);
}
// While the host waits for the default stream itself, that stream has work.
inline cudaError_t stream_synchronize(cudaStream_t stream) { return forward(kStreamSynchronize, bool(stream), stream); }
inline cudaError_t event_synchronize(cudaEvent_t event) { return forward(kEventSynchronize, true, event); }
inline cudaError_t device_synchronize() { return forward(kDeviceSynchronize, true); }

inline void find() {
  imports[kStreamWaitEvent] = new Import("cudaStreamWaitEvent", reinterpret_cast<void*>(stream_wait_event));
  imports[kStreamSynchronize] = new Import("cudaStreamSynchronize", reinterpret_cast<void*>(stream_synchronize));
  imports[kEventSynchronize] = new Import("cudaEventSynchronize", reinterpret_cast<void*>(event_synchronize));
  imports[kDeviceSynchronize] = new Import("cudaDeviceSynchronize", reinterpret_cast<void*>(device_synchronize));
  for (Import* import : imports) import->find();
}

// Returns whether every wait since the last call was seen. A job with no overlapping collective is left untouched.
inline bool watch() {
  if (!allowed.import_tables || !allowed.cuda_waits || !step_timer->needs_waits()) return false;
  if (!are_redirected) tracker->debug_log.add("applied cuda_waits");
  are_redirected = true;
  return std::ranges::count_if(imports, &Import::redirect) == kFunctions;
}

inline void restore() {
  if (!are_redirected) return;
  for (Import* import : imports) import->restore();
  are_redirected = false;
  tracker->debug_log.add("undid cuda_waits");
}

}  // namespace gpuviz::waits
