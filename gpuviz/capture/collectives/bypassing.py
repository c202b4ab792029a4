"""Finds the libraries in the process whose collectives bypass torch's dispatcher. None is imported."""

from __future__ import annotations

import sys

from gpuviz.capture import torch_internals

# Each is found by a module that its library loads only on the way to using it. The keys are those of
# session/tables/communicators.py.
_MODULES = {
    "vllm_nccl": ("vllm.distributed.device_communicators.pynccl",),
    "vllm_all_reduce": ("vllm.distributed.device_communicators.custom_all_reduce",),
    "sglang_nccl": ("sglang.srt.distributed.device_communicators.pynccl",),
    "sglang_all_reduce": ("sglang.srt.distributed.device_communicators.custom_all_reduce",),
    "torchcomms": ("torchcomms._comms_nccl", "torchcomms._comms_rccl"),
    "torchcomms_other": tuple(f"torchcomms._comms_{name}" for name in ("ncclx", "rcclx", "gloo", "xccl")),
    "deep_ep": ("deep_ep",),
    "flashinfer": ("flashinfer.comm",),
    "nvshmem": ("nvshmem.core",),
    "nccl4py": ("nccl.core",),
    "cupy": ("cupy_backends.cuda.libs.nccl",),
    "horovod": ("horovod.torch",),
}


def loaded() -> list[str]:
    found = [name for name, modules in _MODULES.items() if any(module in sys.modules for module in modules)]
    if found and torch_internals.routes_to_torchcomms():  # Its calls then come through the dispatcher.
        return [name for name in found if not name.startswith("torchcomms")]
    return found
