// Reads the dtype and sizes of the tensors that a module is called with. It needs the GIL, and keeps no reference.
#pragma once
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/TensorImpl.h>
#include <c10/util/ScopeExit.h>

#include <span>

#include "../memo.h"
#include "forms.h"

namespace gpuviz::inputs {

// The descriptor of `TensorBase._cdata`. Unlike the layout of a tensor's Python object, it is the same in every torch.
inline PyObject* implementation_getter = nullptr;

inline bool is_tensor(PyObject* object) { return PyObject_TypeCheck(object, PyDescr_TYPE(implementation_getter)); }

inline const c10::TensorImpl* implementation_of(PyObject* tensor) {
  PyObject* address = Py_TYPE(implementation_getter)->tp_descr_get(implementation_getter, tensor, nullptr);
  if (!address) PyErr_Clear();
  void* found = address ? PyLong_AsVoidPtr(address) : nullptr;
  Py_XDECREF(address);
  return static_cast<const c10::TensorImpl*>(found);
}

inline void add_tensor(Inputs& inputs, PyObject* object) {
  const c10::TensorImpl* tensor = implementation_of(object);
  if (!tensor || tensor->is_nested() || tensor->has_symbolic_sizes_strides()) return;  // They have no plain sizes.
  c10::IntArrayRef sizes = tensor->sizes_default();  // `sizes` could run a subclass's code.
  inputs.elements += c10::multiply_integers(sizes);
  if (++inputs.tensors > Inputs::kMostDescribed) return;
  inputs.described.insert(inputs.described.end(), {int64_t(tensor->dtype().toScalarType()), int64_t(sizes.size())});
  inputs.described.insert(inputs.described.end(), sizes.begin(), sizes.end());
}

// Visits the items of a tuple or a list, or the values of a dict, until `visit` returns false.
template <class Visit>
void for_each_item(PyObject* container, Visit visit) {
  if (PyTuple_Check(container) || PyList_Check(container)) {
    for (PyObject* item : std::span(PySequence_Fast_ITEMS(container), Py_SIZE(container)))
      if (!visit(item)) return;
  } else if (PyDict_Check(container)) {
    PyObject* value;
    for (Py_ssize_t at = 0; PyDict_Next(container, &at, nullptr, &value);)
      if (!visit(value)) return;
  }
}

inline bool add_argument(Inputs& inputs, PyObject* argument) {
  constexpr int kMostOtherItems = 64;  // A long list of numbers or texts is not read to its end.
  int others = 0;
  auto add_item = [&](PyObject* item) {
    if (!is_tensor(item)) return ++others < kMostOtherItems;
    add_tensor(inputs, item);
    return true;
  };
  if (is_tensor(argument))
    add_tensor(inputs, argument);
  else
    for_each_item(argument, add_item);
  return true;
}

inline void read(Inputs& inputs, PyObject* positional, PyObject* named) {
  using TorchFunction = at::impl::PythonTorchFunctionTLS;
  auto restore = c10::make_scope_exit(
      [earlier = TorchFunction::get_disabled_state()] { TorchFunction::set_disabled_state(earlier); });
  TorchFunction::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  inputs.hash = inputs.elements = inputs.tensors = 0;
  inputs.described.clear();
  for (PyObject* arguments : {positional, named})
    if (arguments) for_each_item(arguments, [&](PyObject* argument) { return add_argument(inputs, argument); });
  for (int64_t number : inputs.described) inputs.hash = mix(inputs.hash, 2 * number);
}

}  // namespace gpuviz::inputs
