// The part of NCCL's profiler interface that gpuviz uses. NCCL's wheels ship no header for it, and RCCL's is the same.
//
// Version 4 came with NCCL 2.27, and version 5 with 2.28. Later releases still load both.
#pragma once
#include <cstddef>
#include <cstdint>

namespace gpuviz::nccl {

enum EventType : uint64_t {
  kCollective = 1 << 1,  // These two come as the work is handed to NCCL's proxy, on any thread, and at each replay.
  kMessage = 1 << 2,
  kChannel = 1 << 6,   // This comes on the proxy's thread, once the GPU has begun one channel's part.
  kGroupApi = 1 << 8,  // These three come on the caller's thread. Version 4 has none of them, and no kKernelLaunch.
  kCollectiveApi = 1 << 9,
  kMessageApi = 1 << 10,
  kKernelLaunch = 1 << 11,
};
constexpr int kChannelStopped = 22;  // A state. Its argument is the GPU's timer.

template <class Type>
struct Event {
  Type type;
  void* parent;
  int rank;
  union {
    struct {
      uint64_t sequence;
      const char* function;
      const void *input, *output;
      size_t count;
      int root;
      const char* dtype;
      uint8_t channels;
    } collective;
    struct {
      const char* function;
      void* buffer;
      const char* dtype;
      size_t count;
      int peer;
      uint8_t channels;
    } message;
    struct {
      uint8_t number;
      uint64_t timer;
    } channel;
    struct {
      const char* function;
      size_t count;
      const char* dtype;
      int root;
      void* stream;
      bool is_captured;
    } collective_api;
    struct {
      const char* function;
      size_t count;
      const char* dtype;
      void* stream;
      bool is_captured;
    } message_api;
    struct {
      void* stream;
    } kernel_launch;
  };
};
using EventV4 = Event<uint8_t>;
using EventV5 = Event<uint64_t>;

template <class Init, class Described>
struct Profiler {
  const char* name;
  Init* init;
  int (*start)(void* context, void** handle, Described* event);
  int (*stop)(void* handle);
  int (*record_state)(void* handle, int state, uint64_t* argument);
  int (*finalize)(void* context);
};
using InitV4 = int(void** context, int* mask, const char* name, uint64_t hash, int nodes, int size, int rank,
                   void* log);
using InitV5 = int(void** context, uint64_t hash, int* mask, const char* name, int nodes, int size, int rank,
                   void* log);
using ProfilerV4 = Profiler<InitV4, EventV4>;
using ProfilerV5 = Profiler<InitV5, EventV5>;

}  // namespace gpuviz::nccl
