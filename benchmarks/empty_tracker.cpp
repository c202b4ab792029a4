// A tracker that does nothing. What it costs is torch's own work, which no tool that sees each allocation can avoid.
#include <c10/cuda/CUDACachingAllocator.h>

extern "C" __attribute__((visibility("default"))) void attach() {
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const auto&) {});
}
