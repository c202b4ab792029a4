// The few runtime calls that timing needs, under CUDA's names on either platform.
#pragma once
#ifdef GPUVIZ_HIP
#include <c10/hip/HIPStream.h>
#include <hip/hip_runtime_api.h>

#define CUevent_st ihipEvent_t
#define cudaError_t hipError_t
#define cudaErrorNotReady hipErrorNotReady
#define cudaEvent_t hipEvent_t
#define cudaEventCreateWithFlags hipEventCreateWithFlags
#define cudaEventDefault hipEventDefault
#define cudaEventElapsedTime hipEventElapsedTime
#define cudaEventQuery hipEventQuery
#define cudaEventRecord hipEventRecord
#define cudaGetDevice hipGetDevice
#define cudaGetErrorName hipGetErrorName
#define cudaSetDevice hipSetDevice
#define cudaStream_t hipStream_t
#define cudaStreamCaptureModeRelaxed hipStreamCaptureModeRelaxed
#define cudaStreamCaptureStatusNone hipStreamCaptureStatusNone
#define cudaStreamCreateWithFlags hipStreamCreateWithFlags
#define cudaStreamIsCapturing hipStreamIsCapturing
#define cudaStreamNonBlocking hipStreamNonBlocking
#define cudaSuccess hipSuccess
#define cudaThreadExchangeStreamCaptureMode hipThreadExchangeStreamCaptureMode
#else
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>
#endif

#include <c10/core/DeviceGuard.h>

namespace gpuviz {

// Makes a device the current one for as long as it lives.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    if (int current; cudaGetDevice(&current) != cudaSuccess || current != device)
      guard_.reset_device(c10::Device(c10::kCUDA, device));  // torch calls a HIP device CUDA too.
  }

 private:
  c10::OptionalDeviceGuard guard_;
};

inline cudaStream_t current_stream(int device) {
#ifdef GPUVIZ_HIP_NAMES
  return c10::hip::getCurrentHIPStream(device).stream();
#else
  return c10::cuda::getCurrentCUDAStream(device).stream();
#endif
}

}  // namespace gpuviz
