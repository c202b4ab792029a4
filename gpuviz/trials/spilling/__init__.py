"""Lets a job run past its capacity, with the segments that the GPU cannot hold in pinned host memory."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from gpuviz import environment
from gpuviz.capture import torch_internals
from gpuviz.capture.patches import Patches
from gpuviz.capture.referrers.objects import instances, subclasses
from gpuviz.capture.torch_build import has_gpu_support
from gpuviz.errors import GpuvizError
from gpuviz.threads import background_thread
from gpuviz.trials.host_memory import HostShare
from gpuviz.trials.progress import Spilled
from gpuviz.trials.saved_storages import SavedStorages
from gpuviz.units import GIB

from . import library, torch_names
from .job_settings import FixedSegments, OwnLimits

# Libraries' handles and kernels' code are loaded as they are first used, and cannot spill. NCCL's buffers need as much
# again. A small GPU keeps an eighth of its memory free instead.
_HEADROOM = GIB
_NO_LIMIT = 1 << 62
_POLL_S = 0.1


def prepare(torch: ModuleType) -> SimpleNamespace:
    """Raises if this process cannot spill. It does not initialise CUDA."""
    if not torch.version.cuda:
        raise GpuvizError("measuring a step on a GPU needs CUDA; ROCm is not supported")
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise GpuvizError(f"measuring a step needs PyTorch's native allocator, and the job uses {backend}")
    return library.load(torch)


class Spilling:
    """It starts when CUDA is initialised. `on_poll` is called on a thread of its own from then on."""

    def __init__(
        self,
        torch: ModuleType,
        capacity: int | None,
        *,
        on_refusal: Callable[[GpuvizError], None],
        on_poll: Callable[[], None] = lambda: None,
    ) -> None:
        self._torch, self._capacity, self._on_refusal, self._on_poll = torch, capacity, on_refusal, on_poll
        self._native: SimpleNamespace | None = None
        self._limits: dict[int, int | None] = {}
        self._capacities: dict[int, int] = {}
        self._undoing, self._stopped = contextlib.ExitStack(), threading.Event()
        self._poller, self._has_captured = background_thread("spilling", self._poll), False
        if has_gpu_support(torch):
            torch_internals.call_when_cuda_is_up(torch, self._start_unless_stopped)

    def _start_unless_stopped(self) -> None:
        try:
            if not self._stopped.is_set():
                self._start()
        except GpuvizError as error:
            self._undoing.close()
            self._on_refusal(error)

    def _start(self) -> None:
        native, patches = prepare(torch := self._torch), Patches()
        torch.cuda.empty_cache()
        self._undoing.callback(native.stop)
        if not native.start():
            raise GpuvizError("this torch's calls of cudaMalloc cannot be redirected, so it cannot use host memory")
        self._native, self._share = native, HostShare()
        self._set_host_limit()
        snapshot = torch_internals.memory_snapshot(torch)
        for segment in snapshot["segments"]:
            native.adopt(segment["address"], segment["total_size"], segment["device"])
        for device in range(torch.cuda.device_count()):
            self._set_limit(device, None)
        self._undoing.callback((limits := OwnLimits(torch, patches, native, self._set_limit)).restore)
        limits.lift()
        self._undoing.callback(FixedSegments(torch, patches, snapshot["allocator_settings"]).restore)
        self._undoing.callback(patches.undo)
        self._count_open_pools(patches, native)
        self._poller.start()

    def _set_limit(self, device: int, own: int | None) -> None:
        assert self._native
        self._limits[device] = own
        self._native.set_device_limit(device, min(_NO_LIMIT if own is None else own, self._capacity or _NO_LIMIT))

    def _count_open_pools(self, patches: Patches, native: SimpleNamespace) -> None:
        def opens(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            native.count_open_pools(1)
            return original(*arguments, **named)

        def closes(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            try:
                return original(*arguments, **named)
            finally:
                native.count_open_pools(-1)

        def captures(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            self._has_captured = True
            return opens(original, *arguments, **named)

        patches.wrap(self._torch.cuda.CUDAGraph, "capture_begin", captures)
        patches.wrap(self._torch.cuda.CUDAGraph, "capture_end", closes)
        for module in (torch_names.functions(self._torch), self._torch.cuda.memory):
            for name in vars(module).keys() & {*torch_names.OPEN_POOL, torch_names.CLOSE_POOL}:
                patches.wrap(module, name, closes if name == torch_names.CLOSE_POOL else opens)

    def _set_host_limit(self) -> None:
        assert self._native
        distributed = self._torch.distributed
        in_group = distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
        world = max(in_group, environment.world_size())
        ranks = environment.ranks_on_this_host() or world  # A trial's ranks are all on this machine.
        self._native.set_host_limit(self._share.limit(self._host_use().now, ranks))
        self._native.set_headroom(_HEADROOM * (2 if world > 1 else 1))

    def _poll(self) -> None:
        while not self._stopped.wait(_POLL_S):
            self._set_host_limit()
            self._on_poll()

    def _host_use(self) -> library.HostUse:
        use = library.HostUse()
        if self._native:
            self._native.host_use(use)
        return use

    def note_capacity(self) -> None:
        """Note each GPU's capacity. Call this on the job's thread at a step's end, once its libraries have loaded."""
        for device in torch_internals.devices_with_context(self._torch) if self._native else ():
            if self._native and (free := self._native.room(device)):
                self._capacities[device] = min(free, self._capacities.get(device, free))

    @property
    def spilled(self) -> Spilled:
        use, capacities = self._host_use(), self._capacities.copy()
        limits = {str(device): limit for device, limit in self._limits.copy().items() if limit is not None}
        return Spilled(use.now, use.most, use.since, {str(device): size for device, size in capacities.items()}, limits)

    def bring_back(self) -> int:
        """Move every tensor from the host to its device, as far as they fit. Returns the bytes that are left."""
        if not (native := self._native):
            return 0
        self._stop_polling()
        native.set_headroom(0)
        for device, own in self._limits.items():
            native.set_device_limit(device, _NO_LIMIT if own is None else own)
        gc.collect()
        self._torch.cuda.empty_cache()
        # A graph holds the addresses that it was captured with, and nothing tells which those are.
        has_graphs = bool(instances(subclasses(self._torch.cuda.CUDAGraph)))
        if self._host_use().now and not (has_graphs and self._has_captured):
            if not has_graphs:
                torch_names.free_blas_workspaces(self._torch)
            # With no disk space to move them through, they stay where they are.
            with torch_internals.plain_tensor_calls(self._torch), contextlib.suppress(GpuvizError):
                self._allocate_again(self._storages_on_host(native))
        return self._host_use().now

    def _storages_on_host(self, native: SimpleNamespace) -> list[Any]:
        torch, found = self._torch, {}
        tensors = [each for each in instances(subclasses(torch.Tensor)) if not torch.nn.parameter.is_lazy(each)]
        gradients = [each.grad for each in tensors if each.is_leaf and each.grad is not None]
        for tensor in (part for each in (*tensors, *gradients) for part in torch_internals.inner_tensors(each)):
            address = torch_internals.is_plain_tensor(torch, tensor) and torch_internals.storage_address(torch, tensor)
            if address and native.is_on_host(address) and (storage := tensor.untyped_storage()).resizable():
                found[address] = storage
        return list(found.values())

    def _allocate_again(self, storages: list[Any]) -> None:
        """Free all the storages first, or the allocator would reuse the gaps between them.

        Views follow their storage.
        """
        assert self._native
        # What does not fit on the GPU takes back the host memory that it just freed.
        self._native.set_host_limit(_NO_LIMIT)
        with contextlib.closing(SavedStorages(self._torch, storages)) as saved:
            for storage in storages:
                storage.resize_(0)
            self._torch.cuda.empty_cache()
            for number, storage in enumerate(storages):
                storage.resize_(saved.size_of(number))
                saved.restore(number, storage)

    def _stop_polling(self) -> None:
        self._stopped.set()
        if self._poller.is_alive():
            self._poller.join()

    def stop(self) -> None:
        """Put the job's limit and settings back. A segment that is still in host memory stays valid."""
        self._stop_polling()
        self._undoing.close()
