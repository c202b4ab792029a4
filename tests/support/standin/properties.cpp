// The header renames this function, and lays out its struct, to match the installed CUDA version.
#include <cuda_runtime_api.h>

#include <cstring>

extern "C" size_t standin_total_bytes();

extern "C" cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, "Stand-in GPU");
  properties->uuid.bytes[15] = device + 1;
  properties->totalGlobalMem = standin_total_bytes();
  properties->major = 9;
  properties->multiProcessorCount = 8;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  for (int axis = 0; axis < 3; ++axis) properties->maxGridSize[axis] = properties->maxThreadsDim[axis] = 1024;
  return cudaSuccess;
}
