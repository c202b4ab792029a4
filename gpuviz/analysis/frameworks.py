"""The names of torch's and other libraries' own code that the analyses look for. No name that a user chose is here."""

from __future__ import annotations

import re

CHECKPOINT_FILE = "/torch/utils/checkpoint.py"
MODULE_CALL = "_call_impl"
OPTIMIZER_FILE = re.compile(r"/torch/optim/(\w+)\.py$")
TRAINER_FILE = "/transformers/trainer.py"
HUB_LAYER_FILE = "/transformers/modeling_layers.py"  # A model that runs it has a method that checkpoints its layers.
BATCH_NORMS = ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm")
