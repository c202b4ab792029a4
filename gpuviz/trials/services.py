"""Keeps a trial from publishing anything through the services that trainers report to by themselves."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any

import wrapt

from gpuviz.capture.patches import Patches

ENVIRONMENT = {
    "WANDB_MODE": "disabled",
    "UV_NO_SYNC": "1",  # `uv run` changes its environment by system calls that cannot be diverted.
}


def _skip_upload(upload: Callable[..., Any], *arguments: Any, run_as_future: bool = False, **named: Any) -> Any:
    done: Future[None] = Future()
    done.set_result(None)
    return done if run_as_future else None


def skip_hub_uploads(patches: Patches) -> None:
    """A Trainer with `push_to_hub` would replace the published model with the trial's weights at its first save."""

    def skip(module: ModuleType) -> None:
        for owner in (module.HfApi, module):
            for name in ("create_commit", "upload_file", "upload_folder"):
                patches.wrap(owner, name, _skip_upload)

    wrapt.register_post_import_hook(skip, "huggingface_hub.hf_api")
