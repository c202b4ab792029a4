// A Python with one more built-in module, `probe`, which compares what frames.c reads with what CPython's public
// interface says. frames_stress.py drives it.
#include "capture/native/shim/stacks/python_frames.h"  // Python.h must come first

#include <map>
#include <memory>
#include <set>
#include <tuple>
#include <vector>

#include "expect.h"

using namespace gpuviz;

namespace {

using Stack = std::vector<std::tuple<PyCodeObject*, int, int>>;  // Each frame's code, offset and line, innermost first.
using LastStack = std::unique_ptr<GpuvizLastStack, void (*)(void*)>;

// The GIL guards these.
PyCodeObject* call_impl;
std::map<uint64_t, Stack> stacks_by_hash;
std::set<PyCodeObject*> codes_seen;
long checks, deaths;

// As in the tracker, a code object's death makes every hash stale.
void forget(PyCodeObject* code) {
  if (!codes_seen.erase(code)) return;
  stacks_by_hash.clear();
  ++deaths;
}

struct Reading {
  Stack stack;
  uint64_t hash = 0;
  PyObject* module = nullptr;
};

Reading read_without_the_gil() {
  thread_local LastStack last(gpuviz_new_last_stack(), free);
  Reading reading;
  PyObject* call_impls_self = nullptr;
  python::for_each_frame([&](const python::Frame& frame) {
    reading.stack.emplace_back(frame.code, frame.offset, python::line_at(frame.code, frame.offset));
    if (frame.first_argument) EXPECT(Py_REFCNT(frame.first_argument) > 0 && !PyCell_Check(frame.first_argument));
    if (frame.code == call_impl && !call_impls_self) call_impls_self = frame.first_argument;
  });
  reading.hash = gpuviz_hash_frames(last.get(), call_impl, &reading.module);
  LastStack empty(gpuviz_new_last_stack(), free);
  PyObject* module = nullptr;
  EXPECT(gpuviz_hash_frames(empty.get(), call_impl, &module) == reading.hash && module == reading.module);
  EXPECT(!module || module == call_impls_self);  // There is none while the innermost call is being set up.
  return reading;
}

void compare_with_cpython(const Stack& stack) {
  PyFrameObject* frame = PyThreadState_GetFrame(PyThreadState_Get());
  for (auto [code, offset, line] : stack) {
    EXPECT(frame);
    PyCodeObject* its_code = PyFrame_GetCode(frame);
    EXPECT(its_code == code && PyFrame_GetLasti(frame) == 2 * offset);
    int its_line = PyCode_Addr2Line(code, 2 * offset);
    EXPECT(its_line < 0 || its_line == line);
    Py_DECREF(its_code);
    Py_SETREF(frame, PyFrame_GetBack(frame));
  }
  EXPECT(!frame);
}

// Returns the module that is running. It takes any arguments, so that it can serve as any kind of callback.
PyObject* check(PyObject*, PyObject*) {
  PyThreadState* thread = PyEval_SaveThread();
  Reading reading = read_without_the_gil();
  PyEval_RestoreThread(thread);
  EXPECT(stacks_by_hash.try_emplace(reading.hash, reading.stack).first->second == reading.stack);
  for (auto [code, offset, line] : reading.stack) codes_seen.insert(code);
  compare_with_cpython(reading.stack);
  ++checks;
  return Py_NewRef(reading.module ? reading.module : Py_None);
}

PyObject* line_at(PyObject*, PyObject* arguments) {
  PyCodeObject* code;
  int offset;
  if (!PyArg_ParseTuple(arguments, "O!i", &PyCode_Type, &code, &offset)) return nullptr;
  return PyLong_FromLong(python::line_at(code, offset));
}

PyObject* start(PyObject*, PyObject* code) {
  call_impl = reinterpret_cast<PyCodeObject*>(Py_NewRef(code));
  EXPECT(python::CodeDeaths<forget>::start());
  Py_RETURN_NONE;
}

PyObject* stop(PyObject*, PyObject*) { return PyBool_FromLong(python::CodeDeaths<forget>::stop()); }

PyObject* counts(PyObject*, PyObject*) { return Py_BuildValue("ll", checks, deaths); }

PyObject* make_probe() {
  static PyMethodDef functions[] = {
      {"check", check, METH_VARARGS, nullptr},  {"line_at", line_at, METH_VARARGS, nullptr},
      {"start", start, METH_O, nullptr},        {"stop", stop, METH_NOARGS, nullptr},
      {"counts", counts, METH_NOARGS, nullptr}, {}};
  static PyModuleDef module{PyModuleDef_HEAD_INIT, "probe", nullptr, -1, functions, nullptr, nullptr, nullptr, nullptr};
  return PyModule_Create(&module);
}

}  // namespace

int main(int count, char** arguments) {
  // A thread that Python does not know has no frames.
  Reading nothing = read_without_the_gil();
  EXPECT(nothing.stack.empty() && !nothing.hash && !nothing.module);
  // Frames live in arenas, which must come from malloc for AddressSanitizer to know when they are freed.
  PyObjectArenaAllocator arenas{nullptr, [](void*, size_t size) { return calloc(1, size); },
                                [](void*, void* arena, size_t) { free(arena); }};
  PyObject_SetArenaAllocator(&arenas);
  PyImport_AppendInittab("probe", make_probe);
  return Py_BytesMain(count, arguments);
}
