// When a collective that runs on the device starts and ends.
//
// A blocking call runs on the caller's stream, between two events of ours. An asynchronous one runs on a stream of
// the backend's, which only private members reveal; they are read where the build found the backend's header.
#pragma once
#include "host_work.h"
#include "poller.h"
#ifdef GPUVIZ_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif
#ifdef GPUVIZ_NCCL2
#include <torch/csrc/distributed/c10d/nccl2/WorkNCCL.hpp>
#endif

namespace gpuviz {

inline bool capturing(cudaStream_t stream) {
  if (!stream) return false;  // The default stream cannot be captured.
  auto status = cudaStreamCaptureStatusNone;
  return cudaStreamIsCapturing(stream, &status) != cudaSuccess || status != cudaStreamCaptureStatusNone;
}

inline Stamp stamp(int device, cudaStream_t stream) {
  OnDevice guard(device);
  return poller->clock(device).record(stream);
}

// By name, since the backends' type information is not exported by every build.
inline bool is_a(const c10d::Work& work, const char* mangled) { return strstr(typeid(work).name(), mangled); }

// The stream of the new NCCL backend's work, which torch 2.16 keeps one level further in.
template <class Work>
cudaStream_t stream_of(Work& work) {
  if constexpr (requires { work.stream_; }) return work.stream_.stream();
  else return work.state_->stream.stream();
}

// Follows the watchdog's result, to learn of an error. With `ends`, that result is also taken as the call's end.
inline bool follow_result(const WorkPtr& work, const std::vector<CallPtr>& calls, bool ends, std::function<int()> nccl_error) {
  try {
    work->getFutureResult()->addCallback(
        [calls, ends, nccl_error = std::move(nccl_error)](c10::ivalue::Future& future) {
          static constexpr const char* kNames[] = {"communicator error", "ncclUnhandledCudaError", "ncclSystemError",
              "ncclInternalError", "ncclInvalidArgument", "ncclInvalidUsage", "ncclRemoteError", "ncclInProgress"};
          auto result = future.hasError() ? c10d::WorkResult::COMM_ERROR : c10d::WorkResult(future.value().toInt());
          unsigned code = result == c10d::WorkResult::COMM_ERROR && nccl_error ? nccl_error() : 0;
          for (auto& call : calls) {
            if (result == c10d::WorkResult::TIMEOUT) call->fail("timeout");
            else if (result != c10d::WorkResult::SUCCESS) call->fail(kNames[code < std::size(kNames) ? code : 0]);
            else if (ends) call->end_now(kEstimated);
          }
        },
        /*uses_future=*/false);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// `ready` was recorded on the caller's `stream` just before the launch, unless the backend was expected to time it.
// Returns whether the backend did.
inline bool time_on_device(std::vector<CallPtr> calls, int device, cudaStream_t stream, Stamp ready, const WorkPtr& work, bool async) {
  Timing timing{std::move(calls), device, std::move(ready)};
  uint64_t lane = uint64_t(stream);
  std::function<int()> nccl_error;
#ifdef GPUVIZ_NCCL
  if (work && is_a(*work, "16ProcessGroupNCCL8WorkNCCL")) {
    auto& nccl = static_cast<c10d::ProcessGroupNCCL::WorkNCCL&>(*work);
    if (nccl.timingEnabled_ && nccl.ncclStartEvent_ && nccl.ncclStartEvent_->event() && nccl.ncclEndEvent_->event()) {
      timing.start = Stamp(nccl.ncclStartEvent_, nccl.ncclStartEvent_->event());
      timing.end = Stamp(nccl.ncclEndEvent_, nccl.ncclEndEvent_->event());
      lane = uint64_t(nccl.ncclComm_.get());
    }
    nccl_error = [weak = std::weak_ptr(nccl.ncclComm_)] {
      auto communicator = weak.lock();
      return communicator ? int(communicator->ncclAsyncErr_) : 0;
    };
  }
#endif
  bool by_backend = bool(timing.end);
#ifdef GPUVIZ_NCCL2
  if (work && timing.start && is_a(*work, "5nccl28WorkNCCL")) {
    cudaStream_t own = stream_of(static_cast<c10d::nccl2::WorkNCCL&>(*work));
    timing.end = stamp(device, own);
    timing.after_previous = own != stream;
    lane = uint64_t(own);
  }
#endif
  if (!timing.end && timing.start && (!work || !async)) {
    timing.end = stamp(device, stream);
    timing.estimated = async;  // coalesced from C++: it is launched later, out of our sight
  }
  bool timed = timing.start && timing.end;
  bool followed = work && follow_result(work, timing.calls, !timed, std::move(nccl_error));
  if (timed) poller->watch(std::move(timing), lane);
  else if (!followed)
    for (auto& call : timing.calls) call->end_now(kEstimated);
  return by_backend;
}

}  // namespace gpuviz
