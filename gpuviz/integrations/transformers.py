"""A callback for the Hugging Face Trainer: `Trainer(..., callbacks=[GpuvizCallback()])`."""

from __future__ import annotations

import inspect
import os
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback
from transformers.utils import ENV_VARS_TRUE_VALUES

from gpuviz.api import Session

from . import destination
from .training import PREFIX, Training, as_code_block

_PRINTERS = ("PrinterCallback", "ProgressCallback", "NotebookProgressCallback")
_UPLOAD_EVERYTHING = ("COMET_LOG_ASSETS", "HF_DAGSHUB_LOG_ARTIFACTS")  # With these, a logger takes all of output_dir.


def _destination(output_dir: str) -> destination.Destination:
    """The Trainer pushes no folder whose name begins with an underscore. Any job may call `push_to_hub()` later."""
    for name in _UPLOAD_EVERYTHING:
        if os.environ.get(name, "").upper() in ENV_VARS_TRUE_VALUES:
            return destination.elsewhere(os.path.realpath(output_dir), f"{name} uploads all of that")
    return destination.under(output_dir, "_gpuviz")


def _calling_handler() -> Any:
    """A callback is not given its Trainer, but the Trainer's list of callbacks is what calls it."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


class _KeepsTheConsoleClean(TrainerCallback):
    """Takes our entries out of the logs again, once the loggers have had them."""

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **others: Any) -> None:
        for name in [name for name in logs if name.startswith(PREFIX)]:
            del logs[name]


class GpuvizCallback(TrainerCallback):
    """Records `train()` into the folder `_gpuviz` under `output_dir`, and adds metrics and findings to its logs."""

    def __init__(self) -> None:
        self._training = Training()

    @property
    def session(self) -> Session | None:
        """The recording, once training has begun."""
        return self._training.session

    def _go_before_the_loggers(self) -> None:
        """The Trainer puts the user's callbacks after its loggers, where nothing that they add would be logged."""
        if handler := _calling_handler():
            others = [
                each for each in handler.callbacks if each is not self and type(each) is not _KeepsTheConsoleClean
            ]
            flow = [each for each in others if isinstance(each, DefaultFlowCallback)]
            printers = [each for each in others if type(each).__name__ in _PRINTERS]
            rest = [each for each in others if each not in flow + printers]
            handler.callbacks = [*flow, self, *rest, _KeepsTheConsoleClean(), *printers]

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._go_before_the_loggers()
        self._training.start(
            lambda: _destination(str(args.output_dir)),
            is_main=state.is_world_process_zero,
            name="transformers",
            batch=args.per_device_train_batch_size,
            evaluation_batch=args.per_device_eval_batch_size,
            accumulation=args.gradient_accumulation_steps,
        )
        self._training.begin("training")

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        """The Trainer has no event for the start of an evaluation or a save, but it says here that one is next."""
        if control.should_evaluate or control.should_save:
            self._training.begin("evaluation" if control.should_evaluate else "saving")

    on_epoch_end = on_step_end

    def on_step_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        for name in ("evaluation", "saving"):  # Another callback may have cancelled either.
            self._training.end(name)

    def on_evaluate(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._training.end("evaluation")
        if control.should_save:
            self._training.begin("saving")

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._training.end("saving")

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **others: Any) -> None:
        if state.is_world_process_zero:
            logs.update(self._training.metrics())
            if text := self._training.new_findings(is_last="train_runtime" in logs):
                logs[f"{PREFIX}finding"] = as_code_block(text)

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._training.stop()
