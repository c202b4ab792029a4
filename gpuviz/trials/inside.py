"""Runs in each Python under a trial's command. It counts the job's steps, and holds the job at the end of the last.

The job is held, and does not exit: a launcher would restart it, and a script would go on to its next command.
"""

from __future__ import annotations

import atexit
import fcntl
import functools
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from gpuviz import environment
from gpuviz.capture import clock, controller, ranges, torch_internals
from gpuviz.capture.patches import Patches
from gpuviz.capture.torch_build import has_gpu
from gpuviz.diagnostics import optional
from gpuviz.errors import GpuvizError
from gpuviz.recording import saved_holders
from gpuviz.recording.lifecycle import latest_job
from gpuviz.threads import background_thread

from . import algorithm_search, diversion, guardian, out_of_memory, services
from .progress import NO_CAPACITY, Plan, Progress
from .spilling import Spilling
from .step_counts import OptimizerSteps

_MOST_CALLS = 4096
_HELD_FOR_S = 10  # A rank then takes one more step, in case another rank needs it to finish its own.


class _Steps:
    """A step ends with an optimizer's or with `gpuviz.step()`. In a job that has neither, it is a call of a model."""

    def __init__(self, torch: ModuleType, folder: Path, plan: Plan) -> None:
        self._torch, self._folder, self._plan = torch, folder, plan
        self._progress = Progress(os.getpid())
        self._lock = threading.Lock()
        self._depth = threading.local()
        self._optimizers = OptimizerSteps(plan.steps)
        self._marked = 0
        self._calls_with_no_growth: Counter[int] = Counter()
        self._most_allocated = 0
        modules = torch.nn.modules.module
        self._module_hooks = [
            modules.register_module_parameter_registration_hook(self._parameter_made),
            modules.register_module_forward_pre_hook(self._call_begins),
            modules.register_module_forward_hook(self._call_ends, always_call=True),
        ]
        if plan.steps is None:
            self._stop_counting_calls()
        os.register_at_fork(after_in_child=self._after_fork)
        self._spilling: Spilling | None = None
        if plan.spills:
            self._spilling = Spilling(torch, plan.capacity, on_refusal=self._refuse, on_poll=self._report_spilled)
            atexit.register(self._note_memory)
        if not plan.searches:
            algorithm_search.keep_off(torch, lambda: self._report(wants_search=True))

    def _refuse(self, error: GpuvizError) -> None:
        self._report(refusal=str(error))
        time.sleep(_HELD_FOR_S)

    def _report_spilled(self) -> None:
        if self._spilling and (spilled := self._spilling.spilled) != self._progress.spilled:
            self._report(spilled=spilled)

    def _note_memory(self) -> None:
        if self._spilling and self._torch.cuda.is_initialized():
            self._spilling.note_capacity()
            self._report_spilled()

    def _after_fork(self) -> None:
        self._lock = threading.Lock()

    def _report(self, **changes: Any) -> None:
        if self._torch.utils.data.get_worker_info():
            return
        distributed = self._torch.distributed
        has_group = distributed.is_available() and distributed.is_initialized()
        world_size = distributed.get_world_size() if has_group else environment.world_size()
        with self._lock:
            vars(self._progress).update(changes, pid=os.getpid(), world_size=world_size)
            self._progress.write(self._folder)

    def _step_ended(self, *, is_enough: bool, counts_calls: bool = False) -> None:
        if self._torch.utils.data.get_worker_info():
            return
        self._note_memory()
        enough_at = self._progress.enough_at or (self._end_recording() if is_enough else None)
        self._report(steps=self._progress.steps + 1, enough_at=enough_at, counts_calls=counts_calls)
        if enough_at:
            time.sleep(_HELD_FOR_S)

    def _end_recording(self) -> int:
        cuda = self._torch.cuda
        if self._plan.spills and cuda.is_initialized() and not cuda.is_current_stream_capturing():
            with ranges.own_calls():
                cuda.synchronize()  # A collective that is still running would look like a hang.
        if self._plan.spills:
            saved_holders.save_unused(None)
        ended_at = clock.now()
        if self._plan.spills:
            controller.finish_everything()
        elif job := latest_job():
            job.flush(urgent=True)
        return ended_at

    def ran_out(self) -> None:
        """A job that spills continues after an OOM, since it may only be probing for free memory."""
        self._note_memory()
        if self._plan.spills and (job := latest_job()):
            job.flush(urgent=True)
        self._report(out_of_memory_errors=(errors := self._progress.out_of_memory_errors + 1))
        if errors >= out_of_memory.most_errors(self._plan):
            time.sleep(_HELD_FOR_S)

    def _nested(self, kind: str, change: int) -> int:
        depths = vars(self._depth)
        depths[kind] = depths.get(kind, 0) + change
        return depths[kind]

    def _stop_counting_calls(self) -> None:
        while self._module_hooks:
            self._module_hooks.pop().remove()
            self._progress.steps = 0

    def optimizer_made(self, initialise: Callable[..., None], optimizer: Any, *arguments: Any, **named: Any) -> None:
        initialise(optimizer, *arguments, **named)
        self._optimizers.expect(optimizer)
        if not self._progress.has_optimizer:
            self._stop_counting_calls()
            self._report(has_optimizer=True)
            if self._plan.spills and not self._plan.capacity and not has_gpu(self._torch):
                self._refuse(GpuvizError(NO_CAPACITY))

    def counted(self, wrap: Callable[..., Any], step: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap torch's own wrapper of an optimizer's `step`, so that a step is counted only once it has fully ended."""
        wrapped = wrap(step)

        @functools.wraps(wrapped)
        def counted_step(optimizer: Any, *arguments: Any, **named: Any) -> Any:
            self._nested("steps", 1)
            try:
                result = wrapped(optimizer, *arguments, **named)
            finally:
                depth = self._nested("steps", -1)
            outside_the_graph(optimizer, depth)
            return result

        outside_the_graph = self._torch.compiler.disable(self._optimizer_stepped)
        return counted_step

    def _optimizer_stepped(self, optimizer: Any, depth: int) -> None:
        if depth:  # It is an optimizer inside another, or a base class's step.
            self._optimizers.forget(optimizer)
        else:
            self._step_ended(is_enough=self._optimizers.count(optimizer))

    def marked(self) -> None:
        self._stop_counting_calls()
        self._marked += 1
        if not self._optimizers.has_any:
            self._step_ended(is_enough=self._is_enough(self._marked))

    def _is_enough(self, steps: int) -> bool:
        return self._plan.steps is not None and steps >= self._plan.steps

    def _parameter_made(self, *details: Any) -> None:
        if not self._progress.has_model:
            self._report(has_model=True)

    def _call_begins(self, module: Any, inputs: Any) -> None:
        if not self._torch.compiler.is_compiling():
            self._nested("calls", 1)

    def _call_ends(self, module: Any, inputs: Any, outputs: Any) -> None:
        """One input may take many calls, as in `generate`. So the calls go on for as long as memory grows."""
        if self._torch.compiler.is_compiling() or self._nested("calls", -1) or next(module.parameters(), None) is None:
            return
        if (allocated := controller.allocated() or 0) > self._most_allocated:
            self._most_allocated = allocated
            self._calls_with_no_growth.clear()
        else:
            self._calls_with_no_growth[id(module)] += 1
        is_enough = self._is_enough(self._calls_with_no_growth[id(module)]) or self._progress.steps + 1 >= _MOST_CALLS
        self._step_ended(is_enough=is_enough, counts_calls=True)


def _end_with_the_guardian(scratch: Path) -> None:
    def wait() -> None:
        with optional("waiting for the guardian to end"):
            fcntl.flock(os.open(scratch / guardian.LOCK, os.O_RDONLY), fcntl.LOCK_SH)
            os.killpg(0, signal.SIGKILL)

    background_thread("trial", wait).start()


def begin(torch: ModuleType) -> None:
    """boot/watcher.py calls this once the job has imported torch."""
    scratch, patches = Path(os.environ[environment.TRIAL_VARIABLE]), Patches()
    diversion.cover_safetensors(patches)
    services.skip_hub_uploads(patches)
    _end_with_the_guardian(scratch)
    steps = _Steps(torch, scratch / "progress", Plan.read(scratch))
    out_of_memory.watch(torch, patches, steps.ran_out)
    patches.wrap(torch.optim.Optimizer, "__init__", steps.optimizer_made)
    wrap_step = functools.partial(steps.counted, getattr(torch.optim.Optimizer, torch_internals.WRAP_STEP))
    setattr(torch.optim.Optimizer, torch_internals.WRAP_STEP, staticmethod(wrap_step))
    ranges.after_step = steps.marked
