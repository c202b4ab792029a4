"""Builds the stand-in CUDA runtime, and gives the environment that makes a process use it. For tests only."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path


def build(folder):
    import torch

    from gpuviz.capture.native.build import cuda_includes

    library = Path(folder) / "libcuda.so.1"
    sources = sorted(Path(__file__).parent.glob("*.cpp"))
    flags = ["-O2", "-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *cuda_includes(torch)]
    subprocess.run(["g++", *flags, *sources, "-o", library, "-ldl"], check=True)
    (library.parent / "libnvidia-ml.so.1").symlink_to(library.name)
    return library


def environment(library, *, devices=1, mib=16384):
    return {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(library.parent), os.environ.get("LD_LIBRARY_PATH")])),
        "STANDIN_DEVICES": str(devices),
        "STANDIN_MIB": str(mib),
    }


def set_busy(busy):
    """While busy, no event completes, so frees after `record_stream` stay pending."""
    ctypes.CDLL(None).standin_set_busy(busy)


@contextlib.contextmanager
def before_each_record(callback):
    """Calls it as each CUDA event is recorded. It returns that call's status, which is 0 for success."""
    native = ctypes.CFUNCTYPE(ctypes.c_int)(callback)
    ctypes.CDLL(None).standin_before_record(native)
    yield
    ctypes.CDLL(None).standin_before_record(None)


def launch(milliseconds):
    """Keeps the current stream busy for that long, on the stand-in or, roughly, on a real GPU."""
    import torch

    if fake := getattr(ctypes.CDLL(None), "standin_launch_on", None):
        return fake(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), int(milliseconds * 1000))
    return torch.cuda._sleep(int(milliseconds * 1.5e6))


def operator_taking(forward_ms, backward_ms):
    """A differentiable function of 256 floats, whose kernels take that long."""
    import torch

    def kernel(milliseconds):
        result = torch.empty(256, device="cuda")
        launch(milliseconds)
        return result

    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda context, x: kernel(forward_ms))
        backward = staticmethod(lambda context, gradient: kernel(backward_ms))

    return Slow.apply


def join_nccl_group(collective_ms):
    """Makes this process rank 0 of two. The other rank does not exist, and each collective takes that long."""
    import torch.distributed as dist

    ctypes.CDLL(None).standin_set_collective_time(int(collective_ms * 1000))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=2)


def set_utilisation(percent, *, is_shared=False):
    """What NVML reports from now on. Until this is called, it reports nothing."""
    ctypes.CDLL(None).standin_set_utilisation(percent, is_shared)


def devices_touched():
    mask = ctypes.CDLL(None).standin_devices_touched()
    return [device for device in range(16) if mask >> device & 1]


def is_in_use():
    return hasattr(ctypes.CDLL(None), "standin_launch_on")


def count(name):
    """One of host_bytes, host_grants and early_host_frees."""
    function = getattr(ctypes.CDLL(None), f"standin_{name}")
    function.restype = ctypes.c_size_t
    return function()


def is_on_host(tensor):
    """Whether a CUDA tensor really lies in pinned host memory, on the stand-in or on a real GPU."""
    address = ctypes.c_void_p(tensor.data_ptr())
    if is_in_use():
        return bool(ctypes.CDLL(None).standin_is_on_host(address) & 1)
    memory_type, attribute, host = ctypes.c_uint(), 2, 1  # CU_POINTER_ATTRIBUTE_MEMORY_TYPE and CU_MEMORYTYPE_HOST
    assert ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute(ctypes.byref(memory_type), attribute, address) == 0
    return memory_type.value == host
