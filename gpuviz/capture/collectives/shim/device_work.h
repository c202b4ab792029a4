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
inline bool is_exactly(const c10d::Work& work, std::string_view mangled) { return typeid(work).name() == mangled; }

using NcclError = std::function<int()>;  // Gives a communicator's ncclResult_t, or 0 if that cannot be had.

#ifdef GPUVIZ_NCCL
// It does not wait for the communicator's lock, which is held for as long as an abort takes.
inline int error_of(const std::shared_ptr<c10d::NCCLComm>& communicator) {
  if (!communicator) return 0;
  std::unique_lock guard(communicator->mutex_, std::try_to_lock);
  return guard ? int(communicator->ncclAsyncErr_) : 0;
}
#endif

// The stream of the new NCCL backend's work, which torch 2.16 keeps one level further in.
template <class Work>
cudaStream_t stream_of(Work& work) {
  if constexpr (requires { work.stream_; })
    return work.stream_.stream();
  else
    return work.state_->stream.stream();
}

struct BackendFacts {
  Stamp start, end;  // The backend's own events, if it times the call.
  uint64_t communicator = 0;
  NcclError error;
  std::optional<cudaStream_t> stream;  // The new backend's, which has no such events.
};

// Reads private members. The launch has set them, on this thread, and they do not change afterwards.
inline BackendFacts facts_of([[maybe_unused]] c10d::Work& work) {
  BackendFacts facts;
#ifdef GPUVIZ_NCCL
  if (is_exactly(work, "N4c10d16ProcessGroupNCCL8WorkNCCLE")) {
    auto& nccl = static_cast<c10d::ProcessGroupNCCL::WorkNCCL&>(work);
    const auto &start = nccl.ncclStartEvent_, &end = nccl.ncclEndEvent_;
    if (nccl.timingEnabled_ && start && start->event() && end && end->event()) {
      facts.start = Stamp(start, start->event());
      facts.end = Stamp(end, end->event());
    }
    facts.communicator = uint64_t(nccl.ncclComm_.get());
    facts.error = [weak = std::weak_ptr(nccl.ncclComm_)] { return error_of(weak.lock()); };
  }
#endif
#ifdef GPUVIZ_NCCL2
  if (is_exactly(work, "N4c10d5nccl28WorkNCCLE")) facts.stream = stream_of(static_cast<c10d::nccl2::WorkNCCL&>(work));
#endif
  return facts;
}

// Follows the watchdog's result, to learn of an error. With `ends`, that result is also taken as the call's end.
inline bool follow_result(const WorkPtr& work, const std::vector<CallPtr>& calls, bool ends, NcclError nccl_error) {
  try {
    work->getFutureResult()->addCallback(
        [calls, ends, nccl_error = std::move(nccl_error)](c10::ivalue::Future& future) {
          static constexpr const char* kNames[] = {"communicator error", "ncclUnhandledCudaError", "ncclSystemError",
                                                   "ncclInternalError",  "ncclInvalidArgument",    "ncclInvalidUsage",
                                                   "ncclRemoteError",    "ncclInProgress"};
          auto result = future.hasError() ? c10d::WorkResult::COMM_ERROR : c10d::WorkResult(future.value().toInt());
          unsigned code = result == c10d::WorkResult::COMM_ERROR && nccl_error ? nccl_error() : 0;
          for (auto& call : calls) {
            if (result == c10d::WorkResult::TIMEOUT)
              call->fail("timeout");
            else if (result != c10d::WorkResult::SUCCESS)
              call->fail(kNames[code < std::size(kNames) ? code : 0]);
            else if (ends)
              call->end_now(kEstimated);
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
inline bool time_on_device(std::vector<CallPtr> calls, int device, cudaStream_t stream, Stamp ready,
                           const WorkPtr& work, bool async, bool is_composite = false) {
  const Allowed& allowed = calls.front()->allowed();
  BackendFacts backend = work && allowed.nccl_internals ? facts_of(*work) : BackendFacts();
  bool by_backend = allowed.cuda_events && backend.end;
  Timing timing{std::move(calls), device, std::move(ready), /*end=*/nullptr};
  uint64_t lane = uint64_t(stream);
  if (by_backend) {
    timing.start = std::move(backend.start);
    timing.end = std::move(backend.end);
    lane = backend.communicator;
  } else if (timing.start && backend.stream) {
    timing.end = stamp(device, *backend.stream);
    timing.after_previous = *backend.stream != stream;
    lane = uint64_t(*backend.stream);
  }
  if (!timing.end && timing.start && (!work || !async)) {
    timing.end = stamp(device, stream);
    timing.estimated = async || is_composite;  // One that was coalesced from C++ is launched later, out of our sight.
  }
  bool timed = timing.start && timing.end;
  bool followed = work && follow_result(work, timing.calls, !timed, std::move(backend.error));
  if (timed)
    poller->watch(std::move(timing), lane);
  else if (!followed)
    for (auto& call : timing.calls) call->end_now(kEstimated);
  return by_backend;
}

}  // namespace gpuviz
