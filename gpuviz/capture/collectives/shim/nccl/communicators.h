// NCCL's communicators, and the rows of calls that were made straight to one.
#pragma once
#include <cstring>
#include <string_view>

#include "../calls.h"
#include "launches.h"

namespace gpuviz::nccl {

// It is never freed, since NCCL's threads may report on it at any time.
struct Communicator {
  std::string name;  // "nccl:" and its hash, which is the same on every rank.
  std::string description;
  int size = 0, position = 0, device = -1;
  std::atomic<bool> is_closed{false};
  // Version 4 of the interface does not say who made a call, so this says whose communicator it is.
  std::atomic<bool> is_torchs{false}, has_launched{false};

  // Only the poller's thread uses these.
  int64_t host_ahead = 0, compared_at = 0;  // How far the host's clock is ahead of the GPU's timer.
  bool has_stale_times = false;

  void announce() const {
    note("[\"communicators\",\"" + name + "\"," + std::to_string(size) + "," + std::to_string(position) + ",\"" +
         json_safe(description) + "\"]");
  }
};

struct Meaning {
  std::string_view function;
  const char* operation;
  bool input_is_whole, output_is_whole;  // Whether that buffer holds `count` elements for each rank.
  bool has_peer;
};

inline Meaning meaning_of(const char* function) {
  static constexpr Meaning kMeanings[] = {{"AllReduce", "all_reduce", false, false, false},
                                          {"AllGather", "all_gather", false, true, false},
                                          {"ReduceScatter", "reduce_scatter", true, false, false},
                                          {"AlltoAll", "all_to_all", true, true, false},
                                          {"Broadcast", "broadcast", false, false, true},
                                          {"Reduce", "reduce", false, false, true},
                                          {"Gather", "gather", false, false, true},
                                          {"Scatter", "scatter", false, false, true},
                                          {"Send", "send", false, false, true},
                                          {"Recv", "recv", false, false, true}};
  function = function ? function : "unknown";
  for (const Meaning& meaning : kMeanings)
    if (meaning.function == function) return meaning;
  return {function, function, false, false, false};
}

inline bool is_message(const char* function) {
  return function && (!strcmp(function, "Send") || !strcmp(function, "Recv"));
}

struct Dtype {
  std::string_view nccl;
  const char* torch;
  int bytes;
};

inline Dtype dtype_of(const char* name) {
  static constexpr Dtype kDtypes[] = {{"ncclFloat32", "float32", 4},
                                      {"ncclBfloat16", "bfloat16", 2},
                                      {"ncclFloat16", "float16", 2},
                                      {"ncclFloat64", "float64", 8},
                                      {"ncclInt8", "int8", 1},
                                      {"ncclUint8", "uint8", 1},
                                      {"ncclInt32", "int32", 4},
                                      {"ncclUint32", "uint32", 4},
                                      {"ncclInt64", "int64", 8},
                                      {"ncclUint64", "uint64", 8},
                                      {"ncclFloat8e4m3", "float8_e4m3fn", 1},
                                      {"ncclFloat8e5m2", "float8_e5m2", 1}};
  for (const Dtype& dtype : kDtypes)
    if (name && dtype.nccl == name) return dtype;
  return {"", nullptr, 0};
}

// All of a row but its number, its owner and its times.
inline Fields describe(Registry& names, const Task& task) {
  const Communicator& communicator = *task.communicator;
  Meaning meaning = meaning_of(task.function);
  Dtype dtype = dtype_of(task.dtype);
  Fields fields;
  fields.operation = names.label(meaning.operation);
  fields.dtype = dtype.torch ? names.label(dtype.torch) : 0;
  fields.bytes = task.count * dtype.bytes * (meaning.input_is_whole ? communicator.size : 1);
  fields.output_bytes = task.count * dtype.bytes * (meaning.output_is_whole ? communicator.size : 1);
  fields.peer = meaning.has_peer ? task.peer : -1;
  fields.device = communicator.device;
  fields.flags = dtype.bytes ? 0 : kUnsized;
  return fields;
}

// The registry must be locked.
inline Group& group_of(Registry& names, const Communicator& communicator) {
  Group& group = names.groups[communicator.name];
  if (!group.label) group.label = names.label(communicator.name);
  group.is_torchs = false;
  group.collectives = std::max<int64_t>(group.collectives, 0);
  return group;
}

}  // namespace gpuviz::nccl
