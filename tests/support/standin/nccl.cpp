// Just enough of NCCL for PyTorch's real backend to run as one rank of a group. No data moves: a collective only keeps
// its stream busy. A profiler plugin is loaded and told of each call as NCCL would do it, on the same kinds of thread.
// STANDIN_NCCL_INTERFACE=4 makes it behave as NCCL 2.27 does.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "../../../gpuviz/capture/collectives/shim/nccl/interface.h"

extern "C" {
int64_t standin_launch_at(void* stream, int microseconds);
bool standin_is_capturing();
}

namespace {
using namespace gpuviz::nccl;

constexpr int kChannels = 2;
constexpr int64_t kTimerAheadNs = 1'234'567'890'123;  // The GPU's timer is not the host's clock.
constexpr int64_t kKernelWaitsNs = 1'000'000;         // So that a kernel's times differ from those of events around it.

int64_t now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

struct Communicator {
  int size, rank;
  void* context = nullptr;
};

struct Task {
  Communicator* communicator;
  const char *function, *dtype;
  size_t count;
  int peer;
  void *stream, *parent = nullptr;
  bool is_message = false, is_reported = false;
  int64_t start = 0, length = 0;  // In a graph, `start` counts from the graph's own.
};

// Runs work at given times, as NCCL's proxy and CUDA's callbacks do.
class Agenda {
 public:
  void at(int64_t time, std::function<void()> work) {
    std::lock_guard<std::mutex> guard(lock_);
    if (!std::exchange(is_running_, true)) std::thread([this] { run(); }).detach();
    work_.emplace(time, std::move(work));
  }

 private:
  std::mutex lock_;
  bool is_running_ = false;
  std::multimap<int64_t, std::function<void()>> work_;

  void run() {
    for (;;) {
      std::unique_lock<std::mutex> guard(lock_);
      bool is_due = !work_.empty() && work_.begin()->first <= now();
      auto work = is_due ? std::move(work_.extract(work_.begin()).mapped()) : [] { usleep(100); };
      guard.unlock();
      work();
    }
  }
};

Agenda& agenda = *new Agenda;
auto& capture = *new std::vector<Task>;
auto& graphs = *new std::map<uintptr_t, std::vector<Task>>;
ProfilerV4* v4 = nullptr;
ProfilerV5* v5 = nullptr;
bool has_looked = false;
int mask = 0;
std::atomic<int> collective_microseconds{0}, async_error{0}, ids{0}, splits{0};
std::atomic<int64_t> stale_by{0};
thread_local int group_depth = 0;
thread_local void* group_handle = nullptr;
thread_local std::vector<Task> group;

void load_plugin() {
  const char *name = getenv("NCCL_PROFILER_PLUGIN"), *version = getenv("STANDIN_NCCL_INTERFACE");
  void* library = std::exchange(has_looked, true) || !name ? nullptr : dlopen(name, RTLD_NOW | RTLD_LOCAL);
  if (library && !(version && *version == '4')) v5 = static_cast<ProfilerV5*>(dlsym(library, "ncclProfiler_v5"));
  if (library && !v5) v4 = static_cast<ProfilerV4*>(dlsym(library, "ncclProfiler_v4"));
}

template <class Fill>
void* start(const Task& task, uint64_t type, void* parent, Fill fill) {
  void* handle = nullptr;
  EventV4 older{uint8_t(type), parent, 0, {}};
  EventV5 newer{type, parent, 0, {}};
  if (v5) fill(newer), v5->start(task.communicator->context, &handle, &newer);
  if (v4) fill(older), v4->start(task.communicator->context, &handle, &older);
  return handle;
}
void stop(void* handle) {
  if (handle) (v5 ? v5->stop : v4->stop)(handle);
}

void report(const Task& task, int64_t begins) {
  void* launch = start(task, task.is_message ? kMessage : kCollective, task.parent, [&](auto& event) {
    if (task.is_message)
      event.message = {task.function, nullptr, task.dtype, task.count, task.peer, kChannels};
    else
      event.collective = {0, task.function, nullptr, nullptr, task.count, task.peer, task.dtype, kChannels};
  });
  stop(launch);
  int64_t first = begins + std::min(kKernelWaitsNs, task.length), last = begins + task.length;
  uint64_t ahead = kTimerAheadNs - stale_by;
  for (uint8_t channel = 0; channel < kChannels; ++channel)
    agenda.at(first, [=] {
      void* handle = start(task, kChannel, launch, [&](auto& event) { event.channel = {channel, first + ahead}; });
      agenda.at(last, [=] {
        uint64_t timer = last + ahead;
        if (handle) (v5 ? v5->record_state : v4->record_state)(handle, kChannelStopped, &timer);
        stop(handle);
      });
    });
}

bool is_captured(void* stream) { return stream && standin_is_capturing(); }

int end_group() {
  if (--group_depth > 0 || group.empty()) return 0;
  const Task& head = group.front();
  auto name_stream = [&](auto& event) { event.kernel_launch = {head.stream}; };
  void* launching = v5 && head.is_reported ? start(head, kKernelLaunch, group_handle, name_stream) : nullptr;
  int microseconds = collective_microseconds;
  int64_t begins = standin_launch_at(head.stream, microseconds);
  stop(launching);
  for (Task& task : group) {
    task.start = begins, task.length = microseconds * 1000ll;
    if (task.is_reported) is_captured(task.stream) ? capture.push_back(task) : report(task, begins);
  }
  group.clear();
  return stop(std::exchange(group_handle, nullptr)), 0;
}

int call(const char* function, size_t count, int dtype, int peer, Communicator* communicator, void* stream) {
  static const char* kDtypes[] = {"ncclInt8",   "ncclUint8",   "ncclInt32",   "ncclUint32",  "ncclInt64",
                                  "ncclUint64", "ncclFloat16", "ncclFloat32", "ncclFloat64", "ncclBfloat16"};
  Task task{communicator, function, dtype < 10 ? kDtypes[dtype] : "Unknown", count, peer, stream};
  task.is_message = !strcmp(function, "Send") || !strcmp(function, "Recv");
  task.is_reported = __atomic_load_n(&mask, __ATOMIC_RELAXED);
  if (v5 && task.is_reported) {
    if (!group_handle) group_handle = start(task, kGroupApi, nullptr, [](auto&) {});
    task.parent = start(task, task.is_message ? kMessageApi : kCollectiveApi, group_handle, [&](auto& event) {
      if (task.is_message)
        event.message_api = {function, count, task.dtype, stream, is_captured(stream)};
      else
        event.collective_api = {function, count, task.dtype, peer, stream, is_captured(stream)};
    });
    stop(task.parent);
  }
  group.push_back(task);
  return ++group_depth, end_group();
}

struct Id {
  uint64_t hash, unused[15];
};

}  // namespace

extern "C" {

void standin_set_collective_time(int microseconds) { collective_microseconds = microseconds; }
void standin_set_nccl_error(int error) { async_error = error; }
// The times that NCCL reports from now on are those of kernels that ran that long ago.
void standin_set_stale_kernel_times(int microseconds) { stale_by = microseconds * 1000ll; }
int standin_nccl_mask() { return mask; }
void standin_capture_ends(uintptr_t graph) { graphs[graph] = std::exchange(capture, {}); }
void standin_graph_begins(uintptr_t graph, int64_t time) {
  // A real graph's kernel waits for its callback. This one cannot, so the callback comes at once, on another thread.
  if (auto& tasks = graphs[graph]; !tasks.empty())
    std::thread([&] {
      for (const Task& task : tasks) report(task, time + task.start);
    }).join();
}

using Comm = Communicator*;
int ncclAllReduce(void*, void*, size_t n, int type, int, Comm c, void* s) {
  return call("AllReduce", n, type, 0, c, s);
}
int ncclReduceScatter(void*, void*, size_t n, int type, int, Comm c, void* s) {
  return call("ReduceScatter", n, type, 0, c, s);
}
int ncclAllGather(void*, void*, size_t n, int type, Comm c, void* s) { return call("AllGather", n, type, 0, c, s); }
int ncclBroadcast(void*, void*, size_t n, int type, int root, Comm c, void* s) {
  return call("Broadcast", n, type, root, c, s);
}
int ncclBcast(void*, size_t n, int type, int root, Comm c, void* s) { return call("Broadcast", n, type, root, c, s); }
int ncclSend(void*, size_t n, int type, int peer, Comm c, void* s) { return call("Send", n, type, peer, c, s); }
int ncclRecv(void*, size_t n, int type, int peer, Comm c, void* s) { return call("Recv", n, type, peer, c, s); }
int ncclGroupStart() { return ++group_depth, 0; }
int ncclGroupEnd() { return end_group(); }

int ncclGetUniqueId(Id* id) { return *id = {0xc0de0000u + ++ids, {}}, 0; }
int ncclCommInitRank(Comm* made, int size, Id id, int rank) {
  *made = new Communicator{size, rank};
  load_plugin();
  if (v5) v5->init(&(*made)->context, id.hash, &mask, nullptr, 1, size, rank, nullptr);
  if (v4) v4->init(&(*made)->context, &mask, nullptr, id.hash, 1, size, rank, nullptr);
  return 0;
}
int ncclCommInitRankConfig(Comm* made, int size, Id id, int rank) { return ncclCommInitRank(made, size, id, rank); }
int ncclCommSplit(Comm c, int, int, Comm* made) {
  return ncclCommInitRank(made, c->size, {0x5b1170000u + ++splits, {}}, c->rank);
}
int ncclCommDestroy(Comm c) { return c->context ? (v5 ? v5->finalize : v4->finalize)(c->context) : 0; }
int ncclCommAbort(Comm c) { return ncclCommDestroy(c); }
int ncclCommGetAsyncError(void*, int* error) { return *error = async_error, 0; }
int ncclCommUserRank(Comm c, int* rank) { return *rank = c->rank, 0; }
int ncclCommCount(Comm c, int* ranks) { return *ranks = c->size, 0; }
int ncclCommRegister() { return 0; }
int ncclCommDeregister() { return 0; }
int ncclCommFinalize() { return 0; }

}  // extern "C"
