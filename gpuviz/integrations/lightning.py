"""A callback for Lightning: `Trainer(callbacks=[GpuvizCallback()])`."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import Any

from gpuviz.api import Session
from gpuviz.diagnostics import boundary

from . import destination
from .training import PREFIX, Training, as_code_block

# Lightning is published under two names, and the job may use either.
_IS_STANDALONE = "pytorch_lightning" in sys.modules or not importlib.util.find_spec("lightning")
_Callback: Any = importlib.import_module("pytorch_lightning" if _IS_STANDALONE else "lightning.pytorch").Callback


def _log_text(logger: Any, text: str, step: int) -> None:
    """Lightning has no common method for text. Loggers that have none of these get only the count of findings."""
    if hasattr(logger, "log_text"):
        logger.log_text(f"{PREFIX}finding", columns=["finding"], data=[[text]], step=step)
    elif hasattr(logger.experiment, "add_text"):
        logger.experiment.add_text(f"{PREFIX}finding", as_code_block(text), step)


def _clips(trainer: Any, module: Any) -> bool | None:
    """Whether the job clips gradients. None if the module's own code may do so."""
    if trainer.gradient_clip_val:
        return True
    hook = type(module).configure_gradient_clipping
    is_lightnings = str(getattr(hook, "__module__", "")).startswith(("lightning.", "pytorch_lightning."))
    return False if is_lightnings and module.automatic_optimization else None


class GpuvizCallback(_Callback):
    """Records `fit()` into the folder `gpuviz` under the trainer's `log_dir`, and logs metrics and findings."""

    def __init__(self) -> None:
        self._training = Training()
        self._logged_at = -1

    @property
    def session(self) -> Session | None:
        """The recording, once training has begun."""
        return self._training.session

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit":
            folder = str(trainer.log_dir or trainer.default_root_dir)  # Every rank must ask, since it is broadcast.
            self._training.start(
                lambda: destination.under(folder, "gpuviz"),
                is_main=trainer.is_global_zero,
                name="lightning",
                accumulation=trainer.accumulate_grad_batches,
                precision=str(trainer.precision),
                clips=_clips(trainer, module),
                automatic_optimization=bool(module.automatic_optimization),
            )

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._training.begin("training")

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._training.begin("evaluation")

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._training.end("evaluation")

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
        """Lightning has no event for the end of a save, so the mark lasts until whatever comes next."""
        self._training.begin("saving")

    def _end_saving(self, *arguments: Any) -> None:
        self._training.end("saving")

    on_train_batch_start = on_train_epoch_start = on_validation_epoch_start = _end_saving

    def on_train_batch_end(self, trainer: Any, *others: Any) -> None:
        if trainer.global_step != self._logged_at and trainer.global_step % max(trainer.log_every_n_steps, 1) == 0:
            self._log(trainer, is_last=False)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._log(trainer, is_last=True)
        self._training.end("training")

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._training.stop(exception)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._training.stop()

    def _log(self, trainer: Any, *, is_last: bool) -> None:
        if not (trainer.is_global_zero and trainer.loggers):
            return
        text, step = self._training.new_findings(is_last=is_last), trainer.global_step
        metrics = self._training.metrics() if step != self._logged_at else {}
        self._logged_at = step
        for logger in trainer.loggers:
            with boundary(f"nothing is logged to {type(logger).__name__}"):
                if metrics:
                    logger.log_metrics(metrics, step=step)
                if text:
                    _log_text(logger, text, step)
