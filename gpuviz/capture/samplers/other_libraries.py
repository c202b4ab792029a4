"""Finds the other libraries in the process that take GPU memory, and asks them how much. None is imported."""

from __future__ import annotations

import sys

from gpuviz.capture.referrers.objects import own_dict
from gpuviz.diagnostics import optional
from gpuviz.session.tables.facts import LibraryPool

# Each is found by a module that shows it to be in use.
_NAMES = {
    "cupy": "CuPy",
    "jaxlib": "JAX",
    "tensorflow": "TensorFlow",
    "numba.cuda": "Numba",
    "rmm": "RAPIDS",
    "tensorrt": "TensorRT",
    "onnxruntime": "ONNX Runtime",
    "pycuda": "PyCUDA",
}


def loaded() -> list[str]:
    return [name for module, name in _NAMES.items() if module in sys.modules]


def vllm() -> str | None:
    """Its memory is PyTorch's, but the pool of its sleep mode rules out one of the allocator's settings."""
    pool = own_dict(sys.modules.get("vllm.device_allocator.cumem")).get("CuMemAllocator")
    if isinstance(pool, type) and vars(pool).get("instance") is not None:
        return "sleeps"
    return "loaded" if "vllm" in sys.modules else None


def _cupy(device: int) -> tuple[int, int] | None:
    if not (cupy := sys.modules.get("cupy")):
        return None
    # The pool answers for this thread's device. That is not set back, since doing so could create a context on GPU 0.
    pool = cupy.get_default_memory_pool()
    cupy.cuda.runtime.setDevice(device)
    return pool.total_bytes(), pool.used_bytes()


def _jax(device: int) -> tuple[int, int] | None:
    """JAX's public functions would start its backends, which take most of each GPU. This reads only those that run."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    for backend in list(bridge._backends.values()) if bridge else ():
        for each in backend.local_devices():
            if each.platform == "gpu" and each.local_hardware_id == device and (stats := each.memory_stats()):
                return stats.get("pool_bytes", stats["bytes_in_use"]), stats["bytes_in_use"]
    return None


def pools(device: int) -> list[LibraryPool]:
    """Call it only on gpuviz's own thread, and for a device that torch already uses."""
    found = []
    for library, ask in (("CuPy", _cupy), ("JAX", _jax)):
        with optional(f"reading {library}'s memory pool"):
            if (sizes := ask(device)) and sizes[0]:
                found.append(LibraryPool(library=library, device=device, held=int(sizes[0]), in_use=int(sizes[1])))
    return found
