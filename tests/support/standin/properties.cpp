// The functions that need CUDA's own header, which names them and lays out their structs to match the installed
// version.
#include <cuda_runtime_api.h>

#include <climits>
#include <cstdlib>
#include <cstring>

extern "C" {

size_t standin_total_bytes();

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, "Stand-in GPU");
  properties->uuid.bytes[15] = device + 1;
  properties->totalGlobalMem = standin_total_bytes();
  properties->major = 9;
  properties->integrated = getenv("STANDIN_SHARES_HOST_MEMORY") != nullptr;
  // torch divides by these as it plans a kernel's launch.
  properties->multiProcessorCount = 8;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  properties->sharedMemPerBlock = properties->sharedMemPerBlockOptin = properties->sharedMemPerMultiprocessor = 227
                                                                                                                << 10;
  for (int axis = 0; axis < 3; ++axis) properties->maxGridSize[axis] = INT_MAX, properties->maxThreadsDim[axis] = 1024;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp properties;
  cudaGetDeviceProperties(&properties, device);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = properties.major;
      break;
    case cudaDevAttrMultiProcessorCount:
      *value = properties.multiProcessorCount;
      break;
    case cudaDevAttrWarpSize:
      *value = properties.warpSize;
      break;
    case cudaDevAttrMaxGridDimX:
      *value = properties.maxGridSize[0];
      break;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      *value = properties.maxThreadsPerBlock;
      break;
    default:
      *value = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->binaryVersion = attributes->ptxVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}

}  // extern "C"
