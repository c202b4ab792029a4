"""The rows of GPUVIZ_OFF that the compiled tracker reads for itself."""

from __future__ import annotations

import ctypes

from gpuviz.capture import process_changes

# In the order of shim/switches.h.
_NAMES = ("operator_callbacks", "import_tables", "cuda_waits", "code_dealloc", "module_references", "heartbeat")


class Switches(ctypes.Structure):
    """Each field is true if that change is allowed."""

    _fields_ = tuple((name, ctypes.c_bool) for name in _NAMES)

    @classmethod
    def from_environment(cls) -> Switches:
        return cls(*(not process_changes.is_off(name) for name in _NAMES))
