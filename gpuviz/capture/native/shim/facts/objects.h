// Reads the job's objects straight from their dictionaries, since attribute access could run the job's code.
// All of it needs the GIL. Results are borrowed, and a null object gives a null result.
#pragma once
#include <Python.h>

#include <cstdint>

namespace gpuviz::objects {

// A key that is made once, on first use.
class Name {
 public:
  explicit constexpr Name(const char* text) : text_(text) {}
  PyObject* get() { return interned_ ? interned_ : interned_ = PyUnicode_InternFromString(text_); }

 private:
  const char* const text_;
  PyObject* interned_ = nullptr;
};

inline PyObject* item(PyObject* dict, Name& name) {
  return dict && PyDict_Check(dict) && name.get() ? PyDict_GetItem(dict, name.get()) : nullptr;
}

inline PyObject* attribute(PyObject* object, Name& name) {
  PyObject* attributes = object ? PyObject_GenericGetDict(object, nullptr) : nullptr;
  if (!attributes) PyErr_Clear();
  PyObject* found = item(attributes, name);
  Py_XDECREF(attributes);
  return found;
}

inline PyObject* class_attribute(PyObject* object, Name& name) {
  return object && name.get() ? _PyType_Lookup(Py_TYPE(object), name.get()) : nullptr;
}

// It is -1 for anything but a whole number that fits.
inline int64_t count(PyObject* number) {
  int overflow = 0;
  return number && PyLong_Check(number) ? PyLong_AsLongLongAndOverflow(number, &overflow) : -1;
}

}  // namespace gpuviz::objects
