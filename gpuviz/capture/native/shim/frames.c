// The only code that knows CPython's frame layout. See python_frames.h.
#define Py_BUILD_CORE_MODULE
#include <Python.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#define CODE(frame) ((PyCodeObject*)PyStackRef_AsPyObjectBorrow((frame)->f_executable))
#define LOCAL(frame) (PyStackRef_IsNull((frame)->localsplus[0]) ? NULL : PyStackRef_AsPyObjectBorrow((frame)->localsplus[0]))
#else
#include <internal/pycore_frame.h>
#define LOCAL(frame) ((frame)->localsplus[0])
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

struct GpuvizFrame { PyCodeObject* code; int offset; PyObject* first_argument; };

static PyObject* first_argument(_PyInterpreterFrame* frame) {
  if (!CODE(frame)->co_argcount) return NULL;
  PyObject* value = LOCAL(frame);
  return value && PyCell_Check(value) ? PyCell_GET(value) : value;
}

void* gpuviz_top_frame(void) {
  PyThreadState* thread = PyGILState_GetThisThreadState();
  return thread ? TOP(thread) : NULL;
}

// Hashes where each frame is executing. It returns zero if there are no frames.
// `module` becomes `self` of the innermost Module._call_impl.
uint64_t gpuviz_hash_frames(const PyCodeObject* call_impl, PyObject** module) {
  uint64_t hash = 0;
  _PyInterpreterFrame* call = NULL;
  for (_PyInterpreterFrame* frame = gpuviz_top_frame(); frame; frame = frame->previous) {
    hash = ((hash << 29 | hash >> 35) ^ (uintptr_t)INSTRUCTION(frame)) * 0x9E3779B97F4A7C15ull;
    __builtin_prefetch((char*)frame - 512);  // Callers' frames lie just below this one.
#ifdef Py_GIL_DISABLED
    hash ^= (uintptr_t)CODE(frame);  // Each thread runs its own copy of the bytecode.
#endif
    if (__builtin_expect(CODE(frame) == call_impl, 0) && !call) call = frame;
  }
  *module = call && !_PyFrame_IsIncomplete(call) ? first_argument(call) : NULL;
  return hash;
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
