// Reads the calling thread's own Python frames and the immutable parts of their code objects.
// A thread inside the allocator cannot change them, so none of this needs the GIL.
#pragma once
#include <Python.h>
#if PY_VERSION_HEX < 0x030B0000 || PY_VERSION_HEX >= 0x030F0000
#error "gpuviz knows the frame layout of Python 3.11 to 3.14 only"
#endif
#include <cstdint>

// Internal headers are C that need not be valid C++, so frames.c reads the layout for us.
extern "C" {
struct GpuvizFrame {
  PyCodeObject* code;
  int offset;
  PyObject* first_argument;
};
struct GpuvizCall {
  PyObject *self, *positional, *named;
};
struct GpuvizLastStack;
GpuvizLastStack* gpuviz_new_last_stack(void);  // Release it with free().
uint64_t gpuviz_hash_frames(GpuvizLastStack* last, const PyCodeObject* call_impl, PyObject** module);
int gpuviz_read_outermost_call(const PyCodeObject* call_impl, GpuvizCall* out);
PyObject* gpuviz_iterator_that_yields(void);
void* gpuviz_top_frame(void);
void* gpuviz_top_frame_of(PyThreadState* thread);  // Another thread's needs the GIL.
void* gpuviz_read_frame(void* frame, GpuvizFrame* out);
}

namespace gpuviz::python {

using Frame = GpuvizFrame;
using Call = GpuvizCall;

// Innermost first.
template <class Visit>
void for_each_frame(Visit visit, void* top = gpuviz_top_frame()) {
  Frame frame;
  for (void* next = top; next;) {
    next = gpuviz_read_frame(next, &frame);
    if (frame.code) visit(frame);
  }
}

// Decodes co_linetable here, since PyCode_Addr2Line reads caches that a tracing thread may be filling.
inline int line_at(const PyCodeObject* code, int offset) {
  auto* byte = reinterpret_cast<const uint8_t*>(PyBytes_AS_STRING(code->co_linetable));
  auto* end = byte + Py_SIZE(code->co_linetable);
  int line = code->co_firstlineno;
  for (int covered = 0; byte < end && covered <= offset;) {
    int kind = *byte >> 3 & 15;
    covered += (*byte & 7) + 1;
    ++byte;
    if (kind == 13 || kind == 14) {  // the line's change follows as a signed varint
      unsigned value = 0;
      for (int shift = 0; byte < end; shift += 6) {
        value |= unsigned(*byte & 63) << shift;
        bool goes_on = *byte & 64;
        ++byte;
        if (!goes_on) break;
      }
      line += value & 1 ? -int(value >> 1) : int(value >> 1);
    } else if (kind >= 10 && kind <= 12) {
      line += kind - 10;
    }
    while (byte < end && !(*byte & 128)) ++byte;
  }
  return line;
}

// Calls `forget` with the GIL held just before any code object is freed, since its address will be reused.
// `start` returns whether it is watching, and `stop` whether it took a watcher away.
template <void (*forget)(PyCodeObject*)>
class CodeDeaths {
#if PY_VERSION_HEX >= 0x030C0000
 public:
  static bool start() {
    if (watcher_ < 0) watcher_ = PyCode_AddWatcher(on_event);
    if (watcher_ < 0) PyErr_Clear();  // Python has room for only a few watchers.
    return watcher_ >= 0;
  }

  static bool stop() {
    if (watcher_ < 0) return false;
    if (PyCode_ClearWatcher(watcher_) < 0) PyErr_Clear();
    watcher_ = -1;
    return true;
  }

 private:
  static inline int watcher_ = -1;

  static int on_event(PyCodeEvent event, PyCodeObject* code) {
    if (event == PY_CODE_EVENT_DESTROY) forget(code);
    return 0;
  }
#else
 public:
  static bool start() {
    if (is_installed_) return true;
    original_ = PyCode_Type.tp_dealloc;
    PyCode_Type.tp_dealloc = dealloc;
    is_installed_ = true;
    return true;
  }

  // Another tool may since have wrapped our function, which must then stay.
  static bool stop() {
    if (PyCode_Type.tp_dealloc != dealloc) return false;
    PyCode_Type.tp_dealloc = original_;
    is_installed_ = false;
    return true;
  }

 private:
  static inline destructor original_ = nullptr;
  static inline bool is_installed_ = false;

  static void dealloc(PyObject* code) {
    forget(reinterpret_cast<PyCodeObject*>(code));
    original_(code);
  }
#endif
};

}  // namespace gpuviz::python
