// What model_calls.h remembers of the last outermost call on one thread.
#pragma once
#include "../../../../core/event.h"
#include "forms.h"

namespace gpuviz {

struct ThreadCall {
  int inner_calls_to_check = 0;  // Autocast may yet be turned on inside the call.
  PyObject* module = nullptr;    // It may have been freed, so it is only compared.
  uint8_t grad = kUnknown, training = kUnknown, gpu_autocast = 0, cpu_autocast = 0;
  bool on_gpu = false;
  Inputs inputs;
  Event event{};  // As it was last pushed.

  uint8_t autocast() const { return on_gpu ? gpu_autocast : cpu_autocast; }
};

}  // namespace gpuviz
