// The only code that knows CPython's frame layout. See python_frames.h.
#define Py_BUILD_CORE_MODULE
#include <Python.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#define CODE(frame) ((PyCodeObject*)PyStackRef_AsPyObjectBorrow((frame)->f_executable))
#define LOCAL(frame, index) \
  (PyStackRef_IsNull((frame)->localsplus[index]) ? NULL : PyStackRef_AsPyObjectBorrow((frame)->localsplus[index]))
#else
#include <internal/pycore_frame.h>
#define LOCAL(frame, index) ((frame)->localsplus[index])
#endif

#if PY_VERSION_HEX >= 0x030D0000
#ifndef CODE
#define CODE(frame) ((PyCodeObject*)(frame)->f_executable)
#endif
#define TOP(thread) ((thread)->current_frame)
#define INSTRUCTION(frame) ((frame)->instr_ptr)
#else
#define CODE(frame) ((frame)->f_code)
#define TOP(thread) ((thread)->cframe->current_frame)
#define INSTRUCTION(frame) ((frame)->prev_instr)
#endif

#define IS_PYTHON(frame) ((frame)->owner < 3)  // From 3.12, the interpreter links in frames of its own.

struct GpuvizFrame {
  PyCodeObject* code;
  int offset;
  PyObject* first_argument;
};

struct GpuvizCall {
  PyObject *self, *positional, *named;
};

static PyObject* local(_PyInterpreterFrame* frame, int index) {
  PyObject* value = LOCAL(frame, index);
  return value && PyCell_Check(value) ? PyCell_GET(value) : value;
}

static PyObject* first_argument(_PyInterpreterFrame* frame) {
  return CODE(frame)->co_argcount ? local(frame, 0) : NULL;
}

void* gpuviz_top_frame(void) {
  PyThreadState* thread = PyGILState_GetThisThreadState();
  return thread ? TOP(thread) : NULL;
}

void* gpuviz_top_frame_of(PyThreadState* thread) { return TOP(thread); }

static uint64_t with_frame(uint64_t hash, _PyInterpreterFrame* frame) {
#ifdef Py_GIL_DISABLED
  hash ^= (uintptr_t)CODE(frame);  // Each thread runs its own copy of the bytecode.
#endif
  return ((hash << 29 | hash >> 35) ^ (uintptr_t)INSTRUCTION(frame)) * 0x9E3779B97F4A7C15ull;
}

// Following a linked list waits for one cache miss after another. So each thread keeps the stack that it saw last, and
// checks that the outer frames are still the same. The CPU can load those all at once, since it knows their addresses.
enum { kDeepest = 255 };
struct SeenFrame {
  _PyInterpreterFrame* frame;
  const void* instruction;
};
struct GpuvizLastStack {
  int depth;
  uint8_t depth_by_address[256];  // A hint: where in `frames` a frame with such an address was put.
  // These are outermost first, from index 1. Index 0 holds no frame.
  struct SeenFrame frames[kDeepest + 1];
  struct {
    uint64_t hash;
    _PyInterpreterFrame* call;
  } so_far[kDeepest + 1];
};
#define HINT(last, frame) (last)->depth_by_address[(uintptr_t)(frame)*0x9E3779B97F4A7C15ull >> 56]

struct GpuvizLastStack* gpuviz_new_last_stack(void) {
  return calloc(1, sizeof(struct GpuvizLastStack));
}

// Checks outward from a frame that is on the stack now. Returns the depth of the first that has changed, or else 0.
static int first_changed(const struct GpuvizLastStack* last, int depth) {
  const struct SeenFrame* seen = &last->frames[depth];
  for (const _PyInterpreterFrame* frame = seen->frame; frame; --seen) {
    const _PyInterpreterFrame* caller = seen[-1].frame;
    if (INSTRUCTION(frame) != seen->instruction || frame->previous != caller) break;
    frame = caller;
  }
  return seen - last->frames;
}

// Brings `last` up to date. Returns false if the stack is too deep for it.
__attribute__((always_inline)) static inline int follow_stack(struct GpuvizLastStack* last, _PyInterpreterFrame* frame,
                                                              const PyCodeObject* call_impl) {
  _PyInterpreterFrame* fresh[2 * kDeepest];  // The frames that must be stored anew, innermost first.
  int count = 0, depth = 0;
  for (; frame && count < kDeepest; frame = frame->previous) {
    int at = HINT(last, frame);
    if (at <= last->depth && last->frames[at].frame == frame) {
      int changed = first_changed(last, at);
      if (!changed) {
        depth = at;
        break;
      }
      for (; at > changed; --at) fresh[count++] = last->frames[at].frame;
      frame = last->frames[changed].frame;
    }
    fresh[count++] = frame;
  }
  if (depth + count >= kDeepest) return 0;
  for (; count; --count) {
    frame = fresh[count - 1];
    ++depth;
    HINT(last, frame) = depth;
    last->frames[depth].frame = frame;
    last->frames[depth].instruction = INSTRUCTION(frame);
    last->so_far[depth].hash = with_frame(last->so_far[depth - 1].hash, frame);
    last->so_far[depth].call = CODE(frame) == call_impl ? frame : last->so_far[depth - 1].call;
  }
  last->depth = depth;
  return 1;
}

// Hashes where each frame is executing. It returns zero if there are no frames.
// `module` becomes `self` of the innermost Module._call_impl.
uint64_t gpuviz_hash_frames(struct GpuvizLastStack* last, const PyCodeObject* call_impl, PyObject** module) {
  uint64_t hash = 0;
  _PyInterpreterFrame *frame = gpuviz_top_frame(), *call = NULL;
  if (follow_stack(last, frame, call_impl)) {
    hash = last->so_far[last->depth].hash;
    call = last->so_far[last->depth].call;
  } else {
    for (; frame; frame = frame->previous) {
      hash = with_frame(hash, frame);
      if (CODE(frame) == call_impl && !call) call = frame;
    }
  }
  *module = call && !_PyFrame_IsIncomplete(call) ? first_argument(call) : NULL;
  return hash;
}

// Whether the running frame is a Module._call_impl that is inside no other. If so, it fills `out`.
int gpuviz_read_outermost_call(const PyCodeObject* call_impl, struct GpuvizCall* out) {
  _PyInterpreterFrame* frame = gpuviz_top_frame();
  if (!frame || CODE(frame) != call_impl) return 0;
  for (_PyInterpreterFrame* outer = frame->previous; outer; outer = outer->previous)
    if (CODE(outer) == call_impl) return 0;
  int has_both = (call_impl->co_flags & CO_VARARGS) && (call_impl->co_flags & CO_VARKEYWORDS);
  out->self = first_argument(frame);
  out->positional = has_both ? local(frame, 1) : NULL;
  out->named = has_both ? local(frame, 2) : NULL;
  return out->self != NULL;
}

static int is_method(_PyInterpreterFrame* frame, const char* name, int arguments) {
  return IS_PYTHON(frame) && !_PyFrame_IsIncomplete(frame) && CODE(frame)->co_argcount >= arguments &&
         !PyUnicode_CompareWithASCIIString(CODE(frame)->co_name, name);
}

// `self` of the innermost `__next__`, unless it is leaving a `with` block because of an error. It needs the GIL.
PyObject* gpuviz_iterator_that_yields(void) {
  for (_PyInterpreterFrame* frame = gpuviz_top_frame(); frame; frame = frame->previous) {
    if (is_method(frame, "__exit__", 2) && local(frame, 1) != Py_None) return NULL;
    if (is_method(frame, "__next__", 1)) return local(frame, 0);
  }
  return NULL;
}

// Returns the caller's frame. `out->code` is null for a frame that a traceback would not show.
void* gpuviz_read_frame(void* pointer, struct GpuvizFrame* out) {
  _PyInterpreterFrame* frame = pointer;
  out->code = NULL;
  if (IS_PYTHON(frame) && !_PyFrame_IsIncomplete(frame)) {
    out->code = CODE(frame);
    out->offset = _PyInterpreterFrame_LASTI(frame);
    // Only a frame that names it `self` is trusted to hold an object worth looking at.
    PyObject* names = out->code->co_localsplusnames;
    PyObject* name = Py_SIZE(names) ? ((PyTupleObject*)names)->ob_item[0] : NULL;
    int is_self = name && PyUnicode_IS_COMPACT_ASCII(name) && !strcmp(PyUnicode_DATA(name), "self");
    out->first_argument = is_self ? first_argument(frame) : NULL;
  }
  return frame->previous;
}
