// A kernel on every c10d and symm_mem operator, just above the backends: it sees all groups and threads, C++ callers
// included.
#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/library.h>

#include "host_work.h"
#include "operators.h"
#ifdef GPUVIZ_DEVICE
#include "nccl/plugin.h"
#endif

using namespace gpuviz;

namespace {

// An operator of symmetric memory may call other collectives, which its own row stands for.
thread_local bool inside_symmetric = false;
std::atomic<bool> has_called_nccl{false};  // Whether NCCL must have looked for a plugin by now.

// Between _start_coalescing and _end_coalescing nothing is launched.
struct Coalesced {
  int depth = 0, device = 0;
  std::vector<CallPtr> calls;
};
thread_local Coalesced coalesced;

class Observation {
 public:
  CallPtr call;

  void before(const Operator& op, const c10::IValue* arguments) {
    Registry* names = registry;
    if (!names) return;
    Payload input(arguments[op.input]);
    Payload output = op.output == op.input || op.output < 0 ? input : Payload(arguments[op.output]);
    const Payload& own = op.is_scatter || !input.device ? output : input;
    if (!own.device || own.device->is_meta()) return;
    const c10::IValue& given = arguments[op.group];
    auto group =
        given.isString() ? c10d::resolve_process_group(given.toStringRef()) : given.toCustomClass<c10d::ProcessGroup>();
    auto backend = group->getBackend(own.device->type());
    std::string backend_name = backend->getBackendName();
    if (backend_name == "fake") return;
    on_device_ = own.device->is_cuda() && (backend_name != "gloo" || op.is_symmetric);
    async_ = !op.is_symmetric && (op.async < 0 || arguments[op.async].toBool());
    is_composite_ = op.is_composite;
    calls_nccl_ = !op.is_symmetric && backend_name.starts_with("nccl") && group->getSize() > 1;
    // Asking gloo for a future that it does not have costs an exception.
    has_future_ = !(backend_name == "gloo" && op.point_to_point);

    Fields fields{.issued_at = services.now()};
    fields.started_at = fields.issued_at;
    fields.owner = services.owner();
    fields.operation = names->label(names->operation_labels[op.number], [&] { return op.name; });
    if (!op.is_barrier) {
      fields.bytes = own.bytes;
      fields.output_bytes = output.bytes;
      fields.input = input.address;
      fields.output = output.address;
      fields.dtype = names->label(names->dtype_labels[uint8_t(own.dtype)], [&] { return own.dtype_name(); });
    }
    if (op.output < 0) size_result(op, group->getSize(), fields);
    if (op.peer >= 0) fields.peer = arguments[op.peer].toInt();
    if (own.device->is_cuda()) fields.device = own.device->index();
    if (async_ && !op.point_to_point) fields.flags |= kAsync;
#ifdef GPUVIZ_DEVICE
    if (on_device_) find_stream(fields);
#endif
    number(*names, op, *group, *backend, fields);
    call = std::make_shared<Call>(names, fields);
    call->update([](Fields&) {});
#ifdef GPUVIZ_DEVICE
    if (on_device_) prepare_device(op);
#endif
  }

  void after(torch::jit::Stack& stack, bool returns) {
    c10::IValue* result = returns ? &stack.back() : nullptr;
    WorkPtr work = result && result->isCustomClass() ? result->toCustomClass<c10d::Work>() : WorkPtr();
    if (calls_nccl_ && !coalesced.depth) has_called_nccl = true;
    if (call->issued().flags & kCaptured) return;
#ifdef GPUVIZ_DEVICE
    if (on_device_ && coalesced.depth) {
      coalesced.device = call->issued().device;
      coalesced.calls.push_back(call);
      return;
    }
    if (on_device_) {
      bool by_backend = time_on_device({call}, call->issued().device, stream_, ready_, work, async_, is_composite_);
      if (async_) group_->timed_by_backend = by_backend;
      return;
    }
#endif
    if (!work) return call->end_now();
    if (!has_future_ || !end_with_future(work, call)) *result = end_when_awaited(std::move(work), call);
  }

 private:
  bool on_device_ = false, async_ = false, has_future_ = true, backend_times_it_ = false;
  bool is_composite_ = false, calls_nccl_ = false;
  Group* group_ = nullptr;

  // For an operator that allocates its own result, or works in place.
  static void size_result(const Operator& op, int ranks, Fields& fields) {
    fields.output = 0;
    if (op.name == "all_gather") fields.output_bytes *= ranks;
    if (op.name == "reduce_scatter") fields.output_bytes /= std::max(ranks, 1);
    if (op.is_unsized) fields.bytes = fields.output_bytes = 0, fields.flags |= kUnsized;
  }

  void number(Registry& names, const Operator& op, c10d::ProcessGroup& process_group, c10d::Backend& backend,
              Fields& fields) {
    const std::string& name = process_group.getGroupName();
    std::lock_guard<std::mutex> guard(names.lock);
    Group& group = names.groups[name];
    if (!group.label) group.label = names.label(name);
    if (group.collectives < 0) group.collectives = calls_so_far(backend);
    // A blocking call needs no help from the backend, whose timing would cost it one more event.
    if (on_device_ && (async_ || coalesced.depth) && names.allowed.nccl_timing && !group.timing_enabled) {
      group.timing_enabled = true;
      enable_timing(backend);
    }
    backend_times_it_ = async_ && group.timed_by_backend && !op.point_to_point;
    group_ = &group;
    names.number(group, op.point_to_point, fields);
    if (!group.seen_created) fields.flags |= kLateGroup;
  }

  static int64_t calls_so_far(c10d::Backend& backend) try {
    return backend.getSequenceNumberForGroup();
  } catch (const std::exception&) {  // Not every backend counts them.
    return 0;
  }

  // It is never turned off, since the job may have asked for it too by then, and would fail without it.
  static void enable_timing([[maybe_unused]] c10d::Backend& backend) try {
#ifdef GPUVIZ_NCCL  // Otherwise its events cannot be read.
    backend.enableCollectivesTiming();
#endif
  } catch (const std::exception&) {  // Not every backend has timing.
  }

#ifdef GPUVIZ_DEVICE
  cudaStream_t stream_ = nullptr;
  Stamp ready_;

  void find_stream(Fields& fields) {
    stream_ = current_stream(fields.device);
    fields.stream = int64_t(stream_);
    if (capturing(stream_)) {
      fields.flags |= kCaptured;
      fields.started_at = 0;
    } else {
      fields.flags |= kEstimated;  // until the call returns: it may block while a communicator is set up
    }
  }

  void prepare_device(const Operator& op) {
    if (async_ || stream_ || coalesced.depth) services.call_may_overlap([] { return poller->catch_up(); });
    if (call->issued().flags & kCaptured)
      captures->add(stream_, {call, group_, op.point_to_point});
    else if (call->allowed().cuda_events && !coalesced.depth && !backend_times_it_ && poller->captures <= 0)
      ready_ = stamp(call->issued().device, stream_);
  }
#endif
};

void observe(const Operator& op, const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
             torch::jit::Stack* stack) {
  Observation observation;
  if (services.recording() && !inside_symmetric) {
    try {
      observation.before(op, &*(stack->end() - op.count));
    } catch (const std::exception&) {  // bad arguments are for the backend to refuse
    }
  }
  try {
#ifdef GPUVIZ_DEVICE
    nccl::InsideTorch inside(observation.call.get());
#endif
    bool was_inside = std::exchange(inside_symmetric, inside_symmetric || (op.is_symmetric && observation.call));
    auto leave = c10::make_scope_exit([&] { inside_symmetric = was_inside; });
    handle.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect),
                           stack);
  } catch (const std::exception& error) {
    if (observation.call) observation.call->fail(error.what());
    throw;
  }
  if (!observation.call) return;
  try {
    observation.after(*stack, !handle.schema().returns().empty());
  } catch (const std::exception&) {
    observation.call->end_now(kEstimated);
  }
}

#ifdef GPUVIZ_DEVICE
thread_local Stamp coalesced_ready;
thread_local Replay replay;

void coalescing_ended(std::optional<WorkPtr> work) {
  auto calls = std::exchange(coalesced.calls, {});
  if (calls.empty()) return;
  auto stream = current_stream(coalesced.device);
  time_on_device(calls, coalesced.device, stream, std::move(coalesced_ready), work.value_or(WorkPtr()),
                 work.has_value());
}
#else
void coalescing_ended(std::optional<WorkPtr>) {}
#endif

struct Kernel final : c10::OperatorKernel {
  explicit Kernel(Operator observed) : op(std::move(observed)) {}
  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    observe(op, handle, keys, stack);
  }
  const Operator op;
};

// Adds a kernel to each of a namespace's collectives that has none yet. The kernels are never removed, since that is
// not safe while another thread is in the dispatcher.
void register_kernels(const std::string& space) {
  static std::atomic<uint8_t> count{0};
  auto& kernels = *new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto handle = name.getNamespace() == space ? dispatcher.findSchema(name) : std::nullopt;
    if (!handle || handle->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect)) continue;
    std::optional<Operator> op = Operator::from(handle->schema());
    if (!op) continue;
    op->number = count++;
    kernels.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(*op)));
  }
}

void create_state() {
  registry = nullptr;
#ifdef GPUVIZ_DEVICE
  poller = new Poller;
  captures = new Captures;
  nccl::plugin = new nccl::Plugin;
#endif
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Null, or the error's text.
const char* gpuviz_collectives_start(const Services* from_tracker, bool cuda_events, bool nccl_internals,
                                     bool nccl_timing, bool work_wrapper) try {
  if (!services.now) {
    services = *from_tracker;
    create_state();
    pthread_atfork(nullptr, nullptr, create_state);
    register_kernels("c10d");
    (new torch::Library(torch::Library::FRAGMENT, "_gpuviz", std::nullopt, __FILE__, __LINE__))
        ->def("coalescing_ended", &coalescing_ended);
  }
  registry = new Registry({cuda_events, nccl_internals, nccl_timing, work_wrapper});
  return nullptr;
} catch (const std::exception& error) {
  return strdup(error.what());
}

// Python defines some of these operators, so this is called again once it has.
const char* gpuviz_watch_symmetric_memory() try {
  register_kernels("symm_mem");
  return nullptr;
} catch (const std::exception& error) {
  return strdup(error.what());
}

// `label` tells it from an earlier group of the same name.
void gpuviz_group_created(const char* name, const char* label) {
  Registry* names = registry;
  if (!names) return;
  std::lock_guard<std::mutex> guard(names->lock);
  Group& group = names->groups[name];
  group.seen_created = true;
  group.timing_enabled = false;
  group.timed_by_backend = false;
  group.label = names->label(label);
  group.collectives = 0;
  group.messages.clear();
}

// 0 as coalescing starts, 1 just before it ends.
void gpuviz_coalescing(int ending) {
  coalesced.depth = !ending;
#ifdef GPUVIZ_DEVICE
  if (ending && !coalesced.calls.empty() && coalesced.calls.front()->allowed().cuda_events)
    coalesced_ready = stamp(coalesced.device, current_stream(coalesced.device));
#endif
}

#ifdef GPUVIZ_DEVICE
void gpuviz_collectives_stop() {
  registry = nullptr;
  nccl::plugin->listen(false);
  captures->missed_a_graph = false;
  poller->stop();
}
void gpuviz_collectives_catch_up() { poller->catch_up(); }
void gpuviz_count_capture(int change) { poller->count_capture(change); }
void gpuviz_group_aborted(const char* label) {
  Registry* names = registry;
  if (names) poller->fail_group(names->label(label));
}

Graph* gpuviz_graph_begins() try {
  auto graph = std::make_unique<Graph>();
  captures->begin(*graph, current_stream(/*device=*/-1));
  return graph.release();
} catch (const std::exception&) {
  return nullptr;
}
// Returns how many collectives it holds.
int gpuviz_graph_ends(Graph* graph) { return captures->end(*graph), graph->calls.size(); }
void gpuviz_graph_freed(Graph* graph) { captures->end(*graph), delete graph; }
bool gpuviz_missed_a_graph() { return captures->missed_a_graph; }
void gpuviz_replay_begins(const Graph* graph) {
  nccl::safely([&] { replay.begin(*graph); });
}
void gpuviz_replay_ends(bool launched) {
  nccl::safely([&] { replay.end(launched); });
}

bool gpuviz_plugin_listen(bool on) {
  nccl::python_thread = reinterpret_cast<void* (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState"));
  has_called_nccl = false;
  return nccl::plugin->listen(on);
}
bool gpuviz_plugin_was_passed_over() { return has_called_nccl && !nccl::plugin->was_loaded; }
void gpuviz_inside_torch(int change) { nccl::InsideTorch::count(change); }

nccl::ProfilerV4 ncclProfiler_v4{"gpuviz",         nccl::init_v4,      nccl::start_event<nccl::EventV4>,
                                 nccl::stop_event, nccl::record_state, nccl::finalize};
nccl::ProfilerV5 ncclProfiler_v5{"gpuviz",         nccl::init_v5,      nccl::start_event<nccl::EventV5>,
                                 nccl::stop_event, nccl::record_state, nccl::finalize};
#else
void gpuviz_inside_torch(int) {}
void gpuviz_collectives_stop() { registry = nullptr; }
void gpuviz_collectives_catch_up() {}
void gpuviz_count_capture(int) {}
void gpuviz_group_aborted(const char*) {}
#endif

}  // extern "C"
#pragma GCC visibility pop
