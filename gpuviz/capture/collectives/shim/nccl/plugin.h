// gpuviz's profiler plugin for NCCL and RCCL. It sees the calls that bypass torch's dispatcher, and times each kernel.
//
// Each call has one row. A call inside the dispatcher has a row already, and only gets a token, which comes back with
// its kernels' times. Those times refine what CUDA events say, and the events alone decide that a call has ended.
#pragma once
#include <dlfcn.h>

#include "../graphs.h"
#include "interface.h"

namespace gpuviz::nccl {

// Marks the time for which torch itself calls NCCL, or creates a communicator.
class InsideTorch {
 public:
  explicit InsideTorch(Call* call) : outer_(std::exchange(current, call)) { count(1); }
  ~InsideTorch() { count(-1), current = outer_; }
  static void count(int change) { depth += change, on_any_thread += change; }

  static inline thread_local Call* current = nullptr;
  static inline thread_local int depth = 0;
  static inline std::atomic<int> on_any_thread{0};

 private:
  Call* const outer_;
};

// The communicators that exist, and the masks that tell NCCL which events to report.
class Plugin {
 public:
  std::atomic<bool> is_listening{false}, was_loaded{false};

  Communicator* open(int* mask, int wanted, const char* description, uint64_t hash, int size, int position) {
    auto* made = new Communicator;
    char name[32];
    made->name = std::string(name, snprintf(name, sizeof name, "nccl:%016llx", static_cast<unsigned long long>(hash)));
    made->description = description ? description : "";
    made->size = size, made->position = position;
    made->is_torchs = InsideTorch::on_any_thread > 0;
    if (cudaGetDevice(&made->device) != cudaSuccess) made->device = -1;
    std::lock_guard<std::mutex> guard(lock_);
    // One process may be several of a communicator's ranks, and each has a sequence of its own.
    if (std::ranges::count(open_, made->name, [](Open& each) { return each.communicator->name; }))
      made->name += "/" + std::to_string(position);
    was_loaded = true;
    apply(open_.emplace_back(Open{made, mask, wanted}));
    return made;
  }

  void close(Communicator& communicator) {
    communicator.is_closed = true;
    std::lock_guard<std::mutex> guard(lock_);
    std::erase_if(open_, [&](Open& each) { return each.communicator == &communicator; });
    if (is_listening) note("[\"destroyed\",\"" + communicator.name + "\"," + std::to_string(services.now()) + "]");
  }

  // Returns whether NCCL has a communicator that reports to the plugin.
  bool listen(bool on) {
    std::lock_guard<std::mutex> guard(lock_);
    if (is_listening.exchange(on) != on)
      for (Open& each : open_) apply(each);
    if (!on) poller->follow_kernels(false);
    return was_loaded = !open_.empty();
  }

 private:
  struct Open {
    Communicator* communicator;
    int* mask;
    int wanted;
  };
  std::mutex lock_;  // NCCL's threads take it only to create or destroy a communicator.
  std::vector<Open> open_;

  void apply(Open& open) {
    std::atomic_ref<int>(*open.mask) = is_listening ? open.wanted : 0;
    if (!is_listening) return;
    open.communicator->announce();
    poller->follow_kernels(true);  // Its thread starts CUDA, so that must wait for a communicator.
  }
};
inline Plugin* plugin = nullptr;

// The calls that this thread has made straight to NCCL, until their kernel is launched.
class DirectCalls {
 public:
  // Returns the call's token.
  uint64_t add(Registry& names, const Task& task, bool is_part, cudaStream_t stream, bool is_captured) {
    // An all-to-all, a gather and a scatter are each reported as many sends and receives.
    bool continues = is_part && !calls_.empty() && calls_.back().task.function == task.function &&
                     calls_.back().task.communicator == task.communicator;
    if (continues) return calls_.back().call->add_task();
    bool awaits_peer = is_message(task.function);
    Fields fields = describe(names, task);
    fields.issued_at = services.now();
    fields.started_at = is_captured ? 0 : fields.issued_at;  // The launch can block, while NCCL connects to a peer.
    fields.flags |= is_captured ? kCaptured : kEstimated;
    fields.stream = int64_t(stream);
    fields.owner = services.owner();
    std::unique_lock<std::mutex> guard(names.lock);
    Group& group = group_of(names, *task.communicator);
    names.number(group, awaits_peer, fields);
    guard.unlock();
    auto call = std::make_shared<Call>(&names, fields);
    uint64_t token = call->add_task();
    call->update([](Fields&) {});
    if (is_captured) {
      captures->add(stream, {call, &group, awaits_peer, awaits_peer});
    } else {
      if (awaits_peer) poller->kernels.await_peer(call);
      if (stream) services.call_may_overlap([] { return poller->catch_up(); });
    }
    calls_.push_back({std::move(call), task, stream});
    return token;
  }

  void launch_begins(Communicator* communicator, cudaStream_t stream) {
    launching_ = communicator, stream_ = stream;
    auto first = std::ranges::find(calls_, communicator, [](Made& made) { return made.task.communicator; });
    start_ = first == calls_.end() ? nullptr : mark(*first->call, stream);
  }

  void launch_ends() { watch(launching_, stream_, std::move(start_), /*estimated=*/false); }

  // What is left runs with no kernel of NCCL's, or is launched later, by a communicator that does not block.
  void group_ends() {
    while (!calls_.empty()) {
      Made first = calls_.front();
      watch(first.task.communicator, first.stream, mark(*first.call, first.stream), /*estimated=*/true);
    }
  }

 private:
  struct Made {
    CallPtr call;
    Task task;
    cudaStream_t stream;
  };
  std::vector<Made> calls_;
  Communicator* launching_ = nullptr;
  cudaStream_t stream_ = nullptr;
  Stamp start_;

  static Stamp mark(const Call& call, cudaStream_t stream) {
    const Fields& fields = call.issued();
    bool may = call.allowed().cuda_events && poller->captures <= 0 && !(fields.flags & kCaptured) && fields.device >= 0;
    return may && call.is_recorded() ? stamp(fields.device, stream) : nullptr;
  }

  void watch(Communicator* communicator, cudaStream_t stream, Stamp start, bool estimated) {
    std::vector<CallPtr> calls;
    std::erase_if(calls_, [&](Made& made) {
      if (made.task.communicator != communicator) return false;
      if (!(made.call->issued().flags & kCaptured)) calls.push_back(made.call);
      return true;
    });
    if (calls.empty()) return;
    if (Stamp end = start ? mark(*calls.front(), stream) : nullptr)
      poller->watch({std::move(calls), communicator->device, std::move(start), std::move(end), estimated},
                    uint64_t(stream));
    else
      for (auto& call : calls) call->end_now(kEstimated);
  }
};
inline thread_local DirectCalls direct_calls;

// NCCL keeps a handle for as long as a graph lives, so a handle is a number and never a pointer.
enum HandleKind : uintptr_t { kToken, kSerial, kGroup, kLaunching, kHandleKinds };
inline void* as_handle(HandleKind kind, uint64_t number) {
  return number ? reinterpret_cast<void*>(number * kHandleKinds + kind) : nullptr;
}
inline uint64_t number_in(void* handle, HandleKind kind) {
  return uintptr_t(handle) % kHandleKinds == kind ? uintptr_t(handle) / kHandleKinds : 0;
}

// An error from a plugin would only be logged, and no exception may reach NCCL.
template <class Work>
int safely(Work work) noexcept {
  try {
    work();
  } catch (...) {
  }
  return 0;
}

inline uint64_t called(const Task& task, bool is_part, void* stream, bool is_captured) {
  Registry* names = registry;
  if (InsideTorch::depth) return InsideTorch::current ? InsideTorch::current->add_task() : 0;
  if (!names || !services.recording()) return 0;
  return direct_calls.add(*names, task, is_part, static_cast<cudaStream_t>(stream), is_captured);
}

inline void* (*python_thread)() = nullptr;  // PyGILState_GetThisThreadState, which needs no GIL.

// With version 4 a launch is all that is seen, and it can come on any thread. So it is torch's if it comes inside the
// dispatcher, or on a thread of CUDA's or NCCL's for a communicator that torch created or was the first to use.
inline void attribute(Launched& launched) {
  Communicator& communicator = *launched.task.communicator;
  if (!communicator.has_launched.exchange(true) && InsideTorch::on_any_thread > 0) communicator.is_torchs = true;
  bool is_on_callers_thread = InsideTorch::depth || (python_thread && python_thread());
  launched.precedes_kernel = !is_on_callers_thread;
  launched.needs_row = is_on_callers_thread ? !InsideTorch::depth : !communicator.is_torchs;
  if (launched.needs_row && is_on_callers_thread && services.recording()) launched.owner = services.owner();
}

template <class Described>
void* launched(const Described& event, const Task& task, int channels) {
  Launched made{.task = task, .time = services.now(), .channels = channels};
  if constexpr (std::is_same_v<Described, EventV4>) {
    attribute(made);
  } else {
    made.token = number_in(event.parent, kToken);
    made.precedes_kernel = Call::is_captured(made.token);
  }
  return as_handle(kSerial, poller->launches.add(made));
}

template <class Described>
void* handle_for(Communicator* communicator, const Described& event) {
  switch (uint64_t(event.type)) {
    case kChannel: {
      uint64_t serial = number_in(event.parent, kSerial);
      poller->launches.channel_starts(serial, event.channel.timer, services.now());
      return as_handle(kSerial, serial);
    }
    case kCollective: {
      const auto& e = event.collective;
      return launched(event, {communicator, e.function, e.dtype, int64_t(e.count), e.root}, e.channels);
    }
    case kMessage: {
      const auto& e = event.message;
      return launched(event, {communicator, e.function, e.dtype, int64_t(e.count), e.peer}, e.channels);
    }
    case kCollectiveApi: {
      const auto& e = event.collective_api;
      Task task{communicator, e.function, e.dtype, int64_t(e.count), e.root};
      return as_handle(kToken, called(task, /*is_part=*/false, e.stream, e.is_captured));
    }
    case kMessageApi: {
      const auto& e = event.message_api;
      Task task{communicator, e.function, e.dtype, int64_t(e.count)};
      return as_handle(kToken, called(task, /*is_part=*/!is_message(e.function), e.stream, e.is_captured));
    }
    case kKernelLaunch:
      if (InsideTorch::depth) return nullptr;
      direct_calls.launch_begins(communicator, static_cast<cudaStream_t>(event.kernel_launch.stream));
      return as_handle(kLaunching, 1);
    case kGroupApi:
      return as_handle(kGroup, 1);
  }
  return nullptr;
}

template <class Described>
int start_event(void* context, void** handle, Described* event) {
  *handle = nullptr;
  if (!context || !plugin->is_listening) return 0;
  return safely([&] { *handle = handle_for(static_cast<Communicator*>(context), *event); });
}

inline int stop_event(void* handle) {
  return safely([&] {
    if (number_in(handle, kLaunching)) direct_calls.launch_ends();
    if (number_in(handle, kGroup)) direct_calls.group_ends();
  });
}

inline int record_state(void* handle, int state, uint64_t* timer) {
  if (state == kChannelStopped && timer && plugin->is_listening)
    poller->launches.channel_stops(number_in(handle, kSerial), *timer, services.now());
  return 0;
}

inline int finalize(void* context) {
  return safely([&] {
    if (context && plugin) plugin->close(*static_cast<Communicator*>(context));
  });
}

constexpr int kEventsV4 = kCollective | kMessage | kChannel;
constexpr int kEventsV5 = kEventsV4 | kGroupApi | kCollectiveApi | kMessageApi | kKernelLaunch;

inline int init(void** context, int* mask, int wanted, const char* name, uint64_t hash, int size, int rank) {
  *context = nullptr;
  return safely([&] {
    if (plugin) *context = plugin->open(mask, wanted, name, hash, size, rank);
  });
}
inline int init_v4(void** context, int* mask, const char* name, uint64_t hash, int, int size, int rank, void*) {
  return init(context, mask, kEventsV4, name, hash, size, rank);
}
inline int init_v5(void** context, uint64_t hash, int* mask, const char* name, int, int size, int rank, void*) {
  return init(context, mask, kEventsV5, name, hash, size, rank);
}

}  // namespace gpuviz::nccl
