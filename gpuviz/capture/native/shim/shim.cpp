// The C interface that tracker.py loads. One translation unit, so that torch's headers are parsed once.
#include "stacks/python_frames.h"  // Python.h must come first

#include "facts/model_calls.h"
#include "host.h"
#include "services.h"
#include "tensor_calls.h"
#include "timing/backward_calls.h"
#include "timing/graphs.h"
#include "transport/outbox.h"
#include "transport/terminate_handler.h"
#ifdef GPUVIZ_DEVICE
#include "device.h"
#include "transfers/calls.h"
#endif

using namespace gpuviz;

namespace {

Outbox* outbox;
uint64_t ring_slots;
thread_local std::string text_result;

// A forked child may have inherited any lock in the held state, so it abandons them all.
void create_state() {
  recording = false;
  tracker = new Tracker(ring_slots);
  snapshots = new Snapshots;
  outbox = new Outbox;
  step_timer = new StepTimer;
  transfers::sums = new transfers::Sums;
  host::cpu_blocks = new host::Blocks(kCpu);
  host::pinned_blocks = new host::Blocks(kPinned);
  ++generation;
}

void after_fork() noexcept {
  recording = false;
  thread_callbacks::after_fork_in_child();
  try {
    create_state();
  } catch (...) {
  }
}

void thread_ends(Thread& thread) {
  shape_watch::finish_line(thread);
  if (thread.autograd.forward_lines.table) tracker->forward_tables.thread_ended(at::RecordFunction::currentThreadId());
}

void forget_code(PyCodeObject* code) {
  guarded([&] { tracker->stacks.forget(code); });
}

using CodeDeaths = python::CodeDeaths<forget_code>;

PyObject* module_died(PyObject*, PyObject* weak) {
  tracker->modules.died(weak);
  Py_RETURN_NONE;
}

// In gc.callbacks. As C it costs next to nothing, and torch.compile does not try to trace it.
PyObject* gc_phase(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  constexpr int64_t kShortestPauseNs = 1'000'000;
  static int64_t began;
  static uint64_t events_before;
  guarded([&] {
    int64_t now = outbox->now();
    uint64_t events = tracker->ring.head();
    if (count < 1 || !PyUnicode_CompareWithASCIIString(arguments[0], "start")) {
      began = now;
      events_before = events;
      return;
    }
    // A short collection matters too if it freed tensors.
    if (began && (now - began >= kShortestPauseNs || events != events_before))
      tracker->journal.add("pauses", now, began);
    began = 0;
  });
  Py_RETURN_NONE;
}

void write_out() {
  guarded([] { outbox->write_out(); });
}

using Terminate = TerminateHandler<write_out>;

// Shapes are learnt from operators, and a block's line is part of what they are remembered by.
ShapeMode possible_shape_mode(ShapeMode wanted) {
  bool can_learn = allowed.operator_callbacks && (allowed.code_dealloc || wanted == kAllShapes);
  return can_learn ? wanted : kNoShapes;
}

const Services kServices{
    [] { return recording.load(); },
    [] { return outbox->now(); },
    [] {
      uint32_t owner = 0;
      guarded([&] { owner = owners::current(Thread::current()); });
      return owner;
    },
    [](const char* row, size_t length) { guarded([&] {
                                           tracker->journal.add_row({row, length});
                                         }); },
    write_out,
    [](CatchUp catch_up) { step_timer->call_may_overlap(catch_up); },
    [](const EndedCall& call) { guarded([&] { step_timer->call_ended(call); }); },
};

// What the tracker needs from torch's Python side. tracker.py mirrors this layout.
struct TorchObjects {
  PyObject *module_class, *call_impl, *get_tracing_state, *implementation_getter;
  PyObject *iterate_batches, *default_collate, *default_convert;
};

// No exception may cross into ctypes. Returns null, or the error's text.
template <class Work>
const char* attempt(Work work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    text_result = error.what_without_backtrace();
  } catch (const std::exception& error) {
    text_result = error.what();
  }
  return text_result.c_str();
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Called with the GIL held.

const char* gpuviz_init(const TorchObjects* torch, uint64_t slots) {
  return attempt([&] {
    if (tracker) return;
    static PyMethodDef on_death{"gpuviz_module_died", module_died, METH_O, nullptr};
    Modules::base_class = reinterpret_cast<PyTypeObject*>(Py_NewRef(torch->module_class));
    Modules::call_impl = reinterpret_cast<PyCodeObject*>(Py_NewRef(torch->call_impl));
    inputs::implementation_getter = Py_NewRef(torch->implementation_getter);
    fetches::iterate_batches = Py_NewRef(torch->iterate_batches);
    fetches::default_collate = Py_NewRef(torch->default_collate);
    fetches::default_convert = Py_NewRef(torch->default_convert);
    Modules::on_death = PyCFunction_New(&on_death, nullptr);
    ring_slots = slots;
    services = kServices;
    create_state();
    waits::find();
#ifdef GPUVIZ_DEVICE
    transfers::find();
#endif
    tensor_calls::find();
    backward_calls::find();
    graphs::find();
    model_calls::find(torch->get_tracing_state);
    host::find_default_cpu_allocator();
    Thread::create_key<thread_ends>();
    pthread_atfork(thread_callbacks::before_fork, thread_callbacks::after_fork_in_parent, after_fork);
  });
}

const char* gpuviz_start(int64_t boot_to_unix, unsigned long main_thread, const Switches* switches) {
  return attempt([&] {
    allowed = *switches;
    tracker->stacks.clear();
    tracker->modules.clear();
    tracker->shapes.clear();
    tracker->forms.clear();
    tracker->forward_tables.clear();
    snapshots->rows.clear();
    outbox->start(boot_to_unix);
    tracker->origins.clear();
    tracker->main_thread = pthread_t(main_thread);
    tracker->failed = false;
    tracker->line_samples_left = 0;
    backward_calls::watch(allowed.import_tables && allowed.operator_callbacks);
    model_calls::watch(allowed.import_tables);
    ++generation;
    recording = true;
    // Other threads add their callbacks when they first allocate.
    owners::add_callbacks(Thread::current());
  });
}

const char* gpuviz_stop() {
  return attempt([] {
    recording = false;
    tracker->walkers.wait_for_all();
    waits::restore();
#ifdef GPUVIZ_DEVICE
    transfers::restore();  // The waits' replacements lead to these, so these go second.
#endif
    backward_calls::watch(false);
    graphs::watch(false);
    model_calls::watch(false);
    tensor_calls::watch_for_shapes(false);
    tensor_calls::watch_for_timing(false);
    host::watch_cpu(false);
    host::watch_pinned(false);
    tracker->modules.clear();
    tracker->forward_tables.clear();
  });
}

bool gpuviz_watch_code_deaths(bool on) { return on ? CodeDeaths::start() : CodeDeaths::stop(); }
void gpuviz_install_terminate_handler() { Terminate::install(); }
bool gpuviz_remove_terminate_handler() { return Terminate::remove(); }

// Returns null, or why steps cannot be timed.
const char* gpuviz_time_steps() {
  if (!kBuiltToTimeSteps) return "that needs a build of torch with a shared CUDA runtime";
  if (!backward_calls::sees_passes || !tensor_calls::watch_for_timing(true)) {
    tensor_calls::watch_for_timing(false);
    return "this torch's calls that create tensors and run backward passes cannot be redirected";
  }
  step_timer->start(/*sees_replays=*/graphs::watch(true));
  return nullptr;
}

const char* gpuviz_debug_lines() {
  text_result = tracker->debug_log.take();
  return text_result.c_str();
}

PyObject* gpuviz_gc_callback() {
  // Python's type for any method has fewer parameters. A cast through void (*)() says that this is intended.
  auto function = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(gc_phase));
  static PyMethodDef definition{"gpuviz_gc_phase", function, METH_FASTCALL, nullptr};
  return PyCFunction_New(&definition, nullptr);
}

const Services* gpuviz_services() { return &kServices; }

void gpuviz_note(const char* row) { kServices.note(row, strlen(row)); }
uint64_t gpuviz_dropped_notes() { return tracker->journal.dropped.exchange(0); }

void gpuviz_end_step() {
  guarded([] { steps::end_by_hand(Thread::current()); });
}

size_t gpuviz_take_transfers(transfers::Row* out, size_t most, bool all_are_wanted) {
  size_t count = 0;
  guarded([&] { count = transfers::sums->take(out, most, all_are_wanted); });
  return count;
}

void gpuviz_make_own_calls(bool on) {
  guarded([&] { Thread::current().makes_own_calls = on; });
}

void gpuviz_sample_line() { guarded(line_samples::take); }

void gpuviz_name_module(PyObject* module) {
  guarded([&] { tracker->modules.adopt(module); });
}

PyObject* gpuviz_models() { return tracker->modules.roots(); }
PyObject* gpuviz_numbered_modules() { return tracker->modules.adopted(); }
PyObject* gpuviz_modules_in_heap(PyObject* get_objects) { return Modules::in_heap(get_objects); }

void gpuviz_number_rest(PyObject* model) {
  guarded([&] { tracker->modules.adopt_rest(model); });
}

size_t gpuviz_unnamed_modules(Modules::Unnamed* out, size_t room) {
  size_t count = 0;
  guarded([&] {
    auto found = tracker->modules.unnamed();
    count = std::min(room, found.size());
    std::copy_n(found.begin(), count, out);
  });
  return count;
}

void gpuviz_forget_module(PyObject* address) {
  guarded([&] { tracker->modules.give_up_on(address); });
}

void gpuviz_set_shape_mode(ShapeMode wanted) {
  ShapeMode mode = possible_shape_mode(wanted);
  tensor_calls::watch_for_shapes(mode != kNoShapes && allowed.import_tables);
  tracker->shapes.budget.mode = mode;
}
void gpuviz_top_up_shape_budget(double seconds) { tracker->shapes.budget.top_up(seconds); }
void gpuviz_check_last_shapes() {
  guarded([] { shape_watch::finish_line(Thread::current()); });
}
const char* gpuviz_watch_operators() {
  return attempt([] {
    if (tracker->shapes.budget.watching()) shape_watch::begin();
  });
}

const char* gpuviz_in_use(int index, int64_t* allocated, int64_t* reserved) {
  return attempt([&] {
    *allocated = index < 0 ? host::cpu_blocks->bytes() : 0;
    *reserved = *allocated;
#ifdef GPUVIZ_DEVICE
    if (index >= 0) std::tie(*allocated, *reserved) = device::allocated_and_reserved(index);
#endif
  });
}

uint64_t gpuviz_backlog() {
  uint64_t released = tracker->ring.released();
  return tracker->ring.head() - released;
}
bool gpuviz_dropping() { return tracker->ring.broken(); }
bool gpuviz_failed() { return tracker->failed; }
bool gpuviz_watch_cpu(bool on) { return host::watch_cpu(on); }
bool gpuviz_watch_pinned(bool on) { return host::watch_pinned(on); }

// The rest are called without the GIL, since they wait for locks or for the disk.

const char* gpuviz_snapshot() {
  return attempt([] {
    std::lock_guard<std::mutex> guard(snapshots->lock);
    ++snapshots->last;
#ifdef GPUVIZ_DEVICE
    device::snapshot();
#endif
    host::cpu_blocks->snapshot();
    host::pinned_blocks->snapshot();
  });
}

// Returns the number of rows. If `out` is not null, the rows are moved there.
size_t gpuviz_snapshot_rows(uint64_t number, int device, Event* out) {
  std::lock_guard<std::mutex> guard(snapshots->lock);
  auto found = snapshots->rows.find({number, device});
  if (found == snapshots->rows.end()) return 0;
  size_t count = found->second.size();
  if (!out) return count;
  std::copy_n(found->second.begin(), count, out);
  snapshots->rows.erase(found);
  return count;
}

const char* gpuviz_take(Event* out, size_t room, size_t* count, uint64_t* position, const char** journal) {
  return attempt([&] { *count = outbox->take(out, room, position, journal); });
}
void gpuviz_release() { outbox->release(); }
const char* gpuviz_add_file(int descriptor) {
  return attempt([&] { outbox->add_file(descriptor); });
}
void gpuviz_remove_file(int descriptor) { outbox->remove_file(descriptor); }
void gpuviz_stop_heartbeat() { outbox->stop(); }
void gpuviz_catch_up_with_steps() { step_timer->catch_up(); }
void gpuviz_stop_timing_steps() { step_timer->stop(); }

#ifdef GPUVIZ_DEVICE
bool gpuviz_watch_transfers() { return transfers::watch(); }
bool gpuviz_device_initialised() { return device::initialised(); }
const char* gpuviz_attach_device() {
  return attempt([] {
    std::lock_guard<std::mutex> guard(snapshots->lock);
    device::attach();
  });
}
const char* gpuviz_check(int index) {
  return attempt([&] { device::check(index); });
}
const char* gpuviz_counters(int index, int64_t* reserved, int64_t* retries) {
  return attempt([&] { std::tie(*reserved, *retries) = device::reserved_and_retries(index); });
}
const char* gpuviz_memory_fraction(int index, double* out) {
  return attempt([&] { *out = device::memory_fraction(index); });
}
const char* gpuviz_settings() {
  text_result = device::settings();
  return text_result.c_str();
}
#endif

}  // extern "C"
#pragma GCC visibility pop
