"""What a recording says of collectives that bypass torch's dispatcher."""

from __future__ import annotations

from typing import NamedTuple

COMMUNICATOR_PREFIX = "nccl:"


class CommunicatorRow(NamedTuple):
    """An NCCL communicator, as gpuviz's plugin sees it on one rank. NCCL does not say who its other members are."""

    name: str  # The prefix and its hash, which is the same on every rank.
    size: int
    position: int  # This process's rank within it.
    description: str  # The name that its creator gave it, if any.


class Bypass(NamedTuple):
    title: str
    calls_nccl: bool  # If so, the plugin sees its calls.


# The values of the fact `bypassing_libraries`.
BYPASSING_LIBRARIES = {
    "vllm_nccl": Bypass("vLLM's pynccl", True),
    "vllm_all_reduce": Bypass("vLLM's custom all-reduce", False),
    "sglang_nccl": Bypass("SGLang's pynccl", True),
    "sglang_all_reduce": Bypass("SGLang's custom all-reduce", False),
    "torchcomms": Bypass("torchcomms", True),
    "torchcomms_other": Bypass("a torchcomms backend other than NCCL", False),
    "deep_ep": Bypass("DeepEP", False),
    "flashinfer": Bypass("FlashInfer's communication kernels", False),
    "nvshmem": Bypass("NVSHMEM", False),
    "nccl4py": Bypass("nccl4py", True),
    "cupy": Bypass("CuPy's NCCL bindings", True),
    "horovod": Bypass("Horovod", True),
}

# The values of the fact `nccl_plugin`, other than "on".
PLUGIN_PROBLEMS = {
    "too_late": "NCCL had already created a communicator, and it looks for a plugin only once. "
    "Start the recording before `init_process_group`",
    "site_plugin": "another profiler plugin is set, and NCCL takes only one",
    "old_nccl": "the plugin needs NCCL 2.27 or later",
    "no_nccl": "this process has no GPU, or its torch has no NCCL",
    "no_hooks": "the plugin is a part of gpuviz's collective hooks, which are not running",
    "off": "GPUVIZ_OFF leaves out nccl_plugin",
}
