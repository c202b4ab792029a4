"""Every private name of torch that gpuviz's Python code relies on. A test uses each, and fails when one moves."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

# Functions that gpuviz wraps, in torch.distributed.distributed_c10d and on its ProcessGroup.
CREATE_GROUP = "_new_process_group_helper"
SYMMETRIC_MEMORY = "torch.distributed._symmetric_memory"  # Importing it defines some `symm_mem::` operators.
UNREGISTER_GROUPS = ("_unregister_process_group", "_unregister_all_process_groups")
START_COALESCING, END_COALESCING = "_start_coalescing", "_end_coalescing"
# The static method of Optimizer that wraps each subclass's `step`.
WRAP_STEP = "profile_hook_step"

# The entries of a module's `__dict__` that hold its children and its tensors.
SUBMODULES, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
COMPILED_MODULE = "_orig_mod"  # The child of torch.compile's wrapper.
FLAT_PARAMETER = "_flat_param"  # The one parameter that FSDP1 puts in the place of a module's.
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
}


class Method(NamedTuple):
    module: str
    owner: str
    name: str


# torch.compile makes one of these each time that it is called.
COMPILE_WRAPPERS = ("_TorchCompileWrapper", "_TorchCompileInductorWrapper")
# Methods that gpuviz wraps to see the graphs that torch.compile makes.
DYNAMO_GRAPH = Method("torch._dynamo.output_graph", "OutputGraph", "call_user_compiler")
INDUCTOR_GRAPH = Method("torch._inductor.graph", "GraphLowering", "run")


def _asks_about_tracing(torch: ModuleType) -> Any:
    """The function that each call of a module begins with. By torch 2.16 it is `_is_tracing`."""
    return torch._C._is_tracing if "_is_tracing" in module_call_code(torch).co_names else torch._C._get_tracing_state


def module_call_code(torch: ModuleType) -> CodeType:
    """The function that every call of a module passes through."""
    return torch.nn.Module._call_impl.__code__


class TrackedObjects(NamedTuple):
    """What the native tracker needs from torch's Python side, in the order of `TorchObjects` in shim.cpp."""

    module_class: type
    call_impl: CodeType
    get_tracing_state: object  # `call_impl` begins by calling it.
    implementation_getter: object  # It gives the address of a tensor's TensorImpl.
    iterate_batches: object
    default_collate: object
    default_convert: object


def tracked_objects(torch: ModuleType) -> TrackedObjects:
    data = torch.utils.data
    return TrackedObjects(
        torch.nn.Module,
        module_call_code(torch),
        _asks_about_tracing(torch),
        vars(torch._C.TensorBase)["_cdata"],
        data.BatchSampler.__iter__,
        data.default_collate,
        data.default_convert,
    )


def is_initialising_cuda(torch: ModuleType) -> bool:
    """Whether this thread is inside torch's CUDA initialisation, and so holds its lock."""
    return hasattr(torch.cuda._tls, "is_initializing")


def call_when_cuda_is_up(torch: ModuleType, function: Callable[[], None]) -> None:
    """Call `function` now if CUDA is initialised, or else during initialisation, before the first allocation."""
    torch.cuda._lazy_call(function)


def queue_for_cuda_start(torch: ModuleType, function: Callable[[], None]) -> None:
    """Like `call_when_cuda_is_up`, but without torch's lock, which a forked child may have inherited locked."""
    if not torch.cuda._is_in_bad_fork():
        torch.cuda._queued_calls.append((function, []))


def devices_with_context(torch: ModuleType) -> list[int]:
    return [device for device in range(torch._C._cuda_getDeviceCount()) if torch._C._cuda_hasPrimaryContext(device)]


def memory_statistics(torch: ModuleType, device: int) -> dict[str, Any]:
    """`memory_stats()` as nested dicts. It is empty under an allocator that keeps no statistics."""
    with contextlib.suppress(RuntimeError):
        return torch._C._cuda_memoryStats(device)
    return {}


def memory_fraction(torch: ModuleType, device: int) -> float:
    return torch._C._cuda_getMemoryFraction(device)


def allocator_settings(torch: ModuleType) -> str | None:
    """The settings in force, or None for a torch that cannot be asked."""
    current = getattr(torch._C, "_accelerator_getAllocatorSettings", None)
    return current() if current else None


def is_recording_history(torch: ModuleType) -> bool:
    return torch._C._cuda_isHistoryEnabled()


def start_history(torch: ModuleType, entries: int) -> None:
    torch.cuda.memory._record_memory_history(stacks="python", context="alloc", max_entries=entries)


def stop_history(torch: ModuleType) -> None:
    torch.cuda.memory._record_memory_history(None)


def memory_snapshot(torch: ModuleType) -> dict[str, Any]:
    return torch.cuda.memory._snapshot()


def c10d_of(torch: ModuleType) -> Any:
    """The module that keeps process groups, or None if torch was built without torch.distributed."""
    return torch.distributed.distributed_c10d if torch.distributed.is_available() else None


class ExistingGroup(NamedTuple):
    group: Any
    members: list[int]
    backend: str


def existing_groups(c10d: Any) -> list[ExistingGroup]:
    return [
        ExistingGroup(group, sorted(ranks, key=ranks.get), str(entry[0]))
        for group, ranks in list(c10d._world.pg_group_ranks.items())
        if isinstance(group, c10d.ProcessGroup) and (entry := c10d._world.pg_map.get(group))
    ]


def store_of(c10d: Any, group: Any) -> Any:
    """torch 2.8 has no `ProcessGroup.get_group_store`."""
    return c10d._world.pg_map[group][1]


def has_nccl_communicator(torch: ModuleType) -> bool:
    """Whether one of torch's groups has created its communicator. The old backend does that at its first call."""
    for group, _, _ in existing_groups(c10d_of(torch)):
        with contextlib.suppress(RuntimeError, AttributeError):
            backend = group._get_backend(torch.device("cuda"))
            if backend._is_initialized() if hasattr(backend, "_is_initialized") else backend.comm_ptr:
                return True
    return False


def is_the_new_nccl(torch: ModuleType, backend: str) -> bool:
    """The new backend is the default from torch 2.15, and the only one from 2.16."""
    wish = os.environ.get("TORCH_DIST_USE_NCCL2")
    is_default = torch.__version__ >= ("2.16.dev0" if wish == "0" else "2.15.dev0")
    return "nccl" in backend and "nccl-legacy" not in backend and (is_default or wish == "1")


def routes_to_torchcomms() -> bool:
    """Whether torch.distributed makes its groups with torchcomms."""
    is_enabled = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_use_torchcomms_enabled", None)
    return bool(is_enabled and is_enabled())


def local_part(tensor: Any) -> Any:
    """This rank's shard of a DTensor, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", None) if type(tensor).__name__ == "DTensor" else tensor


def shard_count(tensor: Any) -> int:
    """How many ranks a DTensor is split over. It is 1 for any other tensor."""
    if local_part(tensor) is tensor:
        return 1
    dimensions = zip(tensor._spec.placements, tensor._spec.mesh.shape, strict=True)
    return math.prod(size for placement, size in dimensions if not (placement.is_replicate() or placement.is_partial()))


def shards_of_gathered() -> dict[int, Any]:
    """While a module of FSDP2's runs, it holds gathered copies of its parameters. This maps their ids to the shards."""
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    shards: dict[int, Any] = {}
    for entry in list(states.values()):
        state = getattr(entry() if isinstance(entry, weakref.ref) else entry, "__dict__", {})
        for group in filter(None, state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]):
            forms = map(vars, group.fsdp_params)
            shards |= {
                id(each["_unsharded_param"]): each["sharded_param"] for each in forms if "_unsharded_param" in each
            }
    return shards


class FlattenedParameter(NamedTuple):
    """A parameter that FSDP1 has joined with others. This rank has `elements` of it, from `offset` in `shard`."""

    module: object
    name: str
    shape: list[int]
    trains: bool
    shard: Any
    offset: int
    elements: int
    shards: int


def flattened_parameters(attributes: dict[str, Any]) -> Iterator[FlattenedParameter]:
    """Those that the module with these attributes manages, if it is a wrapper of FSDP1's."""
    handle: Any = attributes.get("_handle")
    if type(handle).__module__ != "torch.distributed.fsdp._flat_param":
        return
    flat, parts = handle.flat_param, []
    shard, shards = vars(flat).get("_local_shard", flat), handle.world_size if handle.uses_sharded_strategy else 1
    for index, (info, shape, own) in enumerate(
        zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
    ):
        trains = (flat._params[index] if flat._params else flat).requires_grad
        span = own.offset_in_shard or 0, own.numel_in_shard or 0
        parts.append(FlattenedParameter(info.module, info.param_name, list(shape), trains, shard, *span, shards))
    yield from parts
    for tied in flat._shared_param_infos:
        first = (part for part in parts if part.module is tied.prim_module and part.name == tied.prim_param_name)
        yield from (part._replace(module=tied.module, name=tied.param_name) for part in first)


class Layout(NamedTuple):
    address: int  # Of the first element. It is 0 for a tensor with no memory of its own.
    device: int  # It is -1 for the CPU, and for a meta tensor.
    dtype: str
    itemsize: int
    shape: list[int]
    trains: bool

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


def is_wrapper(torch: ModuleType, tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def layout_of(torch: ModuleType, tensor: Any) -> Layout:
    """It is read through the base class, since a subclass may have properties of its own."""
    base = torch._C.TensorBase
    with torch._C.DisableTorchFunction():
        has_memory = not (is_wrapper(torch, tensor) or base.is_meta.__get__(tensor)) and storage_address(torch, tensor)
        return Layout(
            base.data_ptr(tensor) if has_memory else 0,
            base.get_device(tensor),
            str(base.dtype.__get__(tensor)).removeprefix("torch."),
            base.element_size(tensor),
            list(base.size(tensor)),
            base.requires_grad.__get__(tensor),
        )


def loader_iterator_with_workers(torch: ModuleType) -> Any:
    return torch.utils.data.dataloader._MultiProcessingDataLoaderIter


def workers_and_pinning_thread(iterator: Any) -> tuple[list[int], int | None]:
    """The pids of a DataLoader's workers, and the kernel's id for the thread that pins their batches."""
    thread = vars(iterator).get("_pin_memory_thread")
    return [worker.pid for worker in iterator._workers], thread and thread.native_id


def storage_address(torch: ModuleType, tensor: Any) -> int | None:
    """Where a tensor's storage starts. None for one with no memory of its own, such as a meta or sparse tensor."""
    kind = type(tensor := local_part(tensor))
    if not issubclass(kind, torch.Tensor) or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    base = torch._C.TensorBase
    try:
        with torch._C.DisableTorchFunction():
            address = base.data_ptr(tensor)
            return address - base.storage_offset(tensor) * base.element_size(tensor) if address else None
    except RuntimeError:
        return None


def form_of(torch: ModuleType, tensor: Any) -> tuple[str, list[int] | None, bool]:
    """A tensor's dtype, its shape if it fills its storage, and whether it requires a gradient."""
    with torch._C.DisableTorchFunction():
        trains, local = tensor.requires_grad, local_part(tensor)
        seen, kept = seen_and_kept_bytes(torch, local)
        return str(local.dtype).removeprefix("torch."), list(local.shape) if seen == kept else None, trains


def seen_and_kept_bytes(torch: ModuleType, tensor: Any) -> tuple[int, int]:
    """The size of a tensor's elements, and that of the storage which it keeps alive."""
    base = torch._C.TensorBase
    with torch._C.DisableTorchFunction():
        return base.numel(tensor) * base.element_size(tensor), base.untyped_storage(tensor).nbytes()


def autograd_links(torch: ModuleType, tensor: Any) -> tuple[Any, Any, Any]:
    """A tensor's `grad_fn`, its `grad` and the tensor that it is a view of, read without running a subclass's code."""
    base = torch._C.TensorBase
    with torch._C.DisableTorchFunction():
        has_grad = base.is_leaf.__get__(tensor) or base.retains_grad.__get__(tensor)
        return base.grad_fn.__get__(tensor), base.grad.__get__(tensor) if has_grad else None, base._base.__get__(tensor)


def storages_of(torch: ModuleType, tensor: Any) -> list[Any]:
    """A sparse tensor has two or three, and a wrapper of other tensors has none of its own."""
    base = torch._C.TensorBase
    with torch._C.DisableTorchFunction(), contextlib.suppress(RuntimeError):
        if is_wrapper(torch, tensor):
            return [] if (local := local_part(tensor)) is tensor else storages_of(torch, local)
        parts = _SPARSE_PARTS.get(str(base.layout.__get__(tensor)))
        tensors = [getattr(base, part)(base.detach(tensor)) for part in parts] if parts else [tensor]
        return [base.untyped_storage(each) for each in tensors]
    return []


def kept_by_node(node: Any) -> Iterator[Any]:
    """The nodes, tensors and hooks that an autograd node keeps alive. A checkpoint's inputs are behind a hook."""
    yield from (following for following, _ in node.next_functions)
    if type(node).__name__ == "CopySlices":
        yield getattr(node, "_wrapped_node", None)
    for saved in _saved(node):
        yield from kept_by_saved(saved)


def is_saved_tensor(torch: ModuleType, kind: type) -> bool:
    return kind is torch._C._autograd.SavedTensor


def kept_by_saved(saved: Any) -> Iterator[Any]:
    with contextlib.suppress(RuntimeError, AttributeError):
        yield saved.data
        yield saved.unpack_hook


@functools.lru_cache(1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in type.__dir__(kind) if name.startswith("_raw_saved_")]


def _saved(node: Any) -> Iterator[Any]:
    """What an autograd node saved, as it is stored. Unpacking would run hooks and recompute a checkpoint."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        with contextlib.suppress(RuntimeError, AttributeError):
            saved = getattr(node, name)
            yield from (each for each in (saved if isinstance(saved, tuple) else [saved]) if each is not None)


def plain_tensor_calls(torch: ModuleType) -> contextlib.AbstractContextManager[Any]:
    """Inside this, a tensor's methods run no code of a subclass or of a mode, such as `torch.set_default_device`."""
    return torch._C.DisableTorchFunction()


def is_plain_tensor(torch: ModuleType, tensor: Any) -> bool:
    """Whether it is dense, and is no wrapper of other tensors."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and tensor.layout == torch.strided


def inner_tensors(tensor: Any) -> list[Any]:
    """The tensors that hold a wrapper's data, as a DTensor's shard does, or else the tensor itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [part for name in tensor.__tensor_flatten__()[0] for part in inner_tensors(getattr(tensor, name))]


def times_changed(tensor: Any) -> int:
    """How often a tensor has been changed in place. torch keeps no count under `inference_mode`."""
    return 0 if tensor.is_inference() else tensor._version
