// Notes each call of a module from outside any other, with no module hook.
//
// `Module._call_impl` begins by asking torch whether it is tracing. That function is redirected, and so the call is
// seen with the GIL held, before its hooks and while grad mode is still the caller's. It is noted when it first
// allocates. A call that never does, such as that of a transform on the CPU, leaves no row.
#pragma once
#include <c10/core/AutogradState.h>

#include "../redirect.h"
#include "../thread.h"
#include "inputs.h"
#include "objects.h"

namespace at::autocast {  // Their header would add much to the build time.
TORCH_API bool is_autocast_enabled(c10::DeviceType device_type);
TORCH_API c10::ScalarType get_autocast_dtype(c10::DeviceType device_type);
}  // namespace at::autocast

namespace gpuviz::model_calls {

// accelerate turns autocast on inside the model's `forward`, which may be under a few wrappers.
constexpr int kInnerCallsChecked = 8;

inline uint8_t autocast_bits(c10::DeviceType device) {
  return at::autocast::is_autocast_enabled(device) ? 8 * c10::elementSize(at::autocast::get_autocast_dtype(device)) : 0;
}

inline void look_for_autocast(ThreadCall& call) {
  if (!call.gpu_autocast) call.gpu_autocast = autocast_bits(c10::kCUDA);
  if (!call.cpu_autocast) call.cpu_autocast = autocast_bits(c10::kCPU);
}

// An autograd.Function turns both kinds of grad mode off for its forward, and so hides its caller's.
inline uint8_t grad_mode() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  if (state.get_inference_mode()) return 0;
  return state.get_grad_mode() ? 1 : state.get_fw_grad_mode() ? 0 : kUnknown;
}

inline uint8_t training_mode(PyObject* module) {
  static objects::Name training("training"), children("_modules"), compiled("_orig_mod");
  if (PyObject* original = objects::item(objects::attribute(module, children), compiled)) module = original;
  PyObject* flag = objects::attribute(module, training);
  return flag == Py_True ? 1 : flag == Py_False ? 0 : kUnknown;
}

[[gnu::cold, gnu::noinline]] inline void begin(Thread& thread, const python::Call& arguments) {
  ThreadCall& call = thread.call;
  thread.steps.call_is_due = !is_in_graph_task();
  call.inner_calls_to_check = thread.steps.call_is_due ? kInnerCallsChecked : 0;
  if (!thread.steps.call_is_due) return;
  call.module = arguments.self;
  call.grad = grad_mode();
  call.training = training_mode(arguments.self);
  call.gpu_autocast = call.cpu_autocast = 0;
  look_for_autocast(call);
  inputs::read(call.inputs, arguments.positional, arguments.named);
}

[[gnu::cold, gnu::noinline]] inline void check_inner_call(Thread& thread) {
  ThreadCall& call = thread.call;
  --call.inner_calls_to_check;
  look_for_autocast(call);
  if (thread.steps.call_is_due || call.autocast() == call.event.divisions) return;
  call.event.action = kCallAutocast;
  call.event.divisions = call.autocast();
  tracker->ring.push(call.event);
}

[[gnu::noinline]] inline void module_called() {
  guarded([] {
    python::Call arguments;
    Thread& thread = Thread::current();
    if (gpuviz_read_outermost_call(Modules::call_impl, &arguments))
      begin(thread, arguments);
    else if (thread.call.inner_calls_to_check)
      check_inner_call(thread);
  });
}

// Some backends of torch.compile run their graph as a module. It is no model, and has the weights among its inputs.
inline bool is_compilers_graph(PyObject* module) {
  if (!strstr(Py_TYPE(module)->tp_name, "GraphModule")) return false;
  bool found = false;
  python::for_each_frame([&](const python::Frame& frame) {
    found = found || escaped(frame.code->co_filename).find("/torch/_dynamo/") != std::string::npos;
  });
  return found;
}

[[gnu::cold, gnu::noinline]] inline void note_call(Thread& thread, int8_t device, int64_t time) {
  ThreadCall& call = thread.call;
  thread.steps.call_is_due = false;
  Callers::Walk walk(thread.callers);
  PyObject* outermost = nullptr;
  if (walk)
    python::for_each_frame([&](const python::Frame& frame) {
      if (frame.code == Modules::call_impl) outermost = frame.first_argument;
    });
  bool has_returned = outermost != call.module;
  if (has_returned || is_compilers_graph(outermost)) {
    call.inner_calls_to_check = 0;
    return;
  }
  look_for_autocast(call);
  call.on_gpu = device >= 0;
  thread.steps.begins_call = call.on_gpu && !thread.fetch.depth;
  Event& event = call.event = new_event(kCall, kNoDevice, time);
  event.owner = allowed.module_references ? thread.callers.identify(outermost) : 0;
  event.origin = call.inputs.tensors ? tracker->forms.number(call.inputs, event.owner) : 0;
  event.requested = call.inputs.tensors ? call.inputs.elements : -1;
  event.size = call.grad;
  event.flags = call.training;
  event.divisions = call.autocast();
  tracker->ring.push(event);
}

// Call it before an allocation's own event is pushed, or that of an OOM.
inline void allocating(Thread& thread, int8_t device, int64_t time) {
  if (thread.steps.call_is_due) [[unlikely]]
    note_call(thread, device, time);
}

// torch has other callers of the function, which may not hold the GIL. Python's is known by where it returns to.
inline const void* python_caller = nullptr;
inline thread_local bool is_finding_python_caller = false;

inline const void* tracing_state() {
  if (__builtin_return_address(0) == python_caller)
    module_called();
  else if (!python_caller && is_finding_python_caller)
    python_caller = __builtin_return_address(0);
  return original<tracing_state>();
}

inline const Redirect* redirect = nullptr;
inline PyObject* get_tracing_state = nullptr;

inline void find(PyObject* python_function) {
  get_tracing_state = Py_NewRef(python_function);
  redirect =
      new Redirect(Redirect::to<tracing_state>("_ZN5torch3jit6tracer15getTracingStateEv", {"libtorch_python.so"}));
}

inline void watch(bool on) {
  if (!redirect->set(on) || !on || python_caller) return;
  is_finding_python_caller = true;
  Py_XDECREF(PyObject_CallNoArgs(get_tracing_state));
  PyErr_Clear();
  is_finding_python_caller = false;
}

}  // namespace gpuviz::model_calls
