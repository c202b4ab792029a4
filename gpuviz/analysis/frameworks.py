"""The names of torch's and other libraries' own code that the analyses look for. No name that a user chose is here."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

from gpuviz.session.tables.notes import Notes

MODULE_CALL = "_call_impl"


class Place(Protocol):
    """A stack frame."""

    @property
    def file(self) -> str: ...

    @property
    def function(self) -> str: ...


@dataclass(frozen=True)
class Code:
    """Functions in a library's files. Both must match, since a user's own function or file may have the same name."""

    path: str  # A pattern for a run of whole parts of the file's path.
    functions: str = ".*"

    def is_at(self, line: Place) -> bool:
        return _matches(self.path, self.functions, line.file, line.function)

    def is_among(self, lines: Iterable[Place]) -> bool:
        return any(map(self.is_at, lines))


@lru_cache(maxsize=1 << 16)
def _matches(path: str, functions: str, file: str, function: str) -> bool:
    return bool(re.fullmatch(functions, function) and re.search(f"(^|/)({path})(/|$)", file.replace("\\", "/")))


# torch's own code. tests/test_private_apis.py checks that each of these functions is still there.
CALLS_A_MODULE = Code(r"torch/nn/modules/module\.py", f"_wrapped_call_impl|{MODULE_CALL}")
BUILDS_A_MODULE = Code("torch/nn", "__init__|_apply|to_empty|load_state_dict|reset_parameters")
LINEAR_LAYER = Code(r"torch/nn/modules/linear\.py")
LOG_SOFTMAX = Code(r"torch/nn/functional\.py", "cross_entropy|log_softmax|nll_loss")
STARTS_BACKWARD = Code(r"torch/autograd/__init__\.py")
OPTIMIZERS = Code("torch/optim")
OPTIMIZER_STEP = Code("torch/optim", "step|wrapper")
CALLS_A_CLOSURE = Code("torch/optim", "step|_directional_evaluate")
FOREACH_UPDATE = Code("torch/optim", r"_multi_tensor_\w+")
MAKES_MOMENTUM = Code(r"torch/optim/sgd\.py")  # Other optimizers allocate state before the update.
GRAD_MODE_DECORATOR = Code(r"torch/utils/_contextlib\.py")
DATA_LOADER = Code(r"torch/utils/data/(dataloader|_utils/pin_memory)\.py", "_get_iterator|_next_data|_pin_memory_loop")
EMPTIES_THE_CACHE = Code("torch", "empty_cache")
COMPILED_AUTOGRAD_NODE = Code("torch/_functorch/_aot_autograd")
DDP_BUCKETS = Code(r"torch/nn/parallel/distributed\.py", "_ddp_init_helper|_pre_forward")
DDP_FORWARD = Code(r"torch/nn/parallel/distributed\.py", "forward")
FSDP = Code("torch/distributed/fsdp")
FSDP_SHARDING = Code("torch/distributed", "fully_shard")
FSDP_BUFFERS = Code(r"torch/distributed/.*/(_fsdp_collectives|_fsdp_param|_flat_param)\.py")
FSDP_REDUCTION = Code(r"torch/distributed/.*/_fsdp_collectives\.py", "foreach_reduce")
FSDP_FIRST_GATHER = Code(r"torch/distributed/.*/_fsdp_param\.py", "init_all_gather_outputs")
FSDP_LATER_GATHER = Code(r"torch/distributed/.*/_fsdp_param\.py", "alloc_storage")
DEFAULT_GROUP, WHOLE_MESH_GROUP, MESH_GROUP_PREFIX = "default_pg", "mesh_default", "mesh_"  # As in group_desc.
CLOSURE_CALL = "closure()"  # The parameter of Optimizer.step, which other optimizers inherit.

# Other libraries' code.
LOADS_A_MODEL = Code("(site|dist)-packages|transformers|diffusers", "from_pretrained|load_state_dict|reset_parameters")
HUB_KV_CACHE = Code(r"transformers/cache_utils\.py")
LIGHTNING_CLOSURE = Code("lightning/pytorch|pytorch_lightning", r"\w*closure")
COPIES_A_CONTAINER = Code(r"(python[\d.]+t?/copy|torch/serialization|safetensors/torch)\.py")

# Operators.
CAST = "aten::_to_copy"
CONCATENATION = "aten::cat"
MATRIX_PRODUCT = re.compile(r"\w+::\w*mm")
LOSS_OVER_CLASSES = re.compile(r"aten::_?(log_softmax|nll_loss|cross_entropy|logsumexp)\w*")

# Whose code a file is.
INSTALLED_FILE = re.compile(r"/(site|dist)-packages/|/lib/python3\.\d+t?/")
GENERATED_FILE = re.compile(r"^<eval_with_key>|/\w\w/c[a-z2-7]{50,52}\.py$")  # By torch.compile.
GENERATED_FUNCTION = re.compile(r"call|forward|partition_\w*")
TORCH_FILE = re.compile(rf"-packages/(torch|triton)/|/torchinductor_|{GENERATED_FILE.pattern}")
LAUNCHER_FILE = re.compile(r"^<frozen |/(runpy|threading)\.py$|/(IPython|ipykernel)/|/bin/(gpuviz|ipython3?)$")
INDUCTOR_BUFFER = re.compile(r"\w+ = empty_strided_\w+\(\(([\d, ]*)\), \([\d, ]*\), torch\.(\w+)\)")

# Parts of a module's path that are not shown. DDP and PEFT wrap the whole model, and the others any part of it.
OUTER_WRAPPERS = re.compile(r"^(module(\.|$))?(base_model\.model(\.|$))?")
COMPILED_MODULE = "_orig_mod"
INNER_WRAPPERS = {COMPILED_MODULE, "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_layer"}
MODULE_LIST = "ModuleList"

# What predictions look for: classes of torch.nn and torch.optim, and the code of trainers and losses.
CONTAINERS = (MODULE_LIST, "ModuleDict")
TABLES = ("Embedding", "EmbeddingBag")
TRANSPOSED_CONVOLUTIONS = ("ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d")
CONVOLUTIONS = ("Conv1d", "Conv2d", "Conv3d", *TRANSPOSED_CONVOLUTIONS)
BATCH_NORMS = ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm")
FUSABLE_OPTIMIZERS = ("Adam", "AdamW", "SGD", "Adagrad")
TWO_MOMENT_OPTIMIZERS = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "FusedAdam")
OPTIMIZER_CODE = {
    name: Code(rf"torch/optim/{name.lower()}\.py")
    for name in (*FUSABLE_OPTIMIZERS, "RMSprop", "Adamax", "NAdam", "RAdam")
}
MODULE_CODE = {
    "Linear": LINEAR_LAYER,
    "Embedding": Code(r"torch/nn/modules/sparse\.py"),
    "Conv2d": Code(r"torch/nn/modules/conv\.py"),
}
CHECKPOINTS = Code(r"torch/utils/checkpoint\.py")
TRAINER = Code(r"transformers/trainer\.py")
GATHERS_PREDICTIONS = Code(r"transformers/trainer_pt_utils\.py", "torch_pad_and_concatenate")
HUB_MODEL = Code("transformers/models")  # Its loss works in 32 bits.
HUB_LAYER = Code(r"transformers/modeling_layers\.py")  # Its model has a method that checkpoints it.
SKIPS_LOGITS = Code("liger_kernel|transformers/generation")  # They never hold every token's.
CROSS_ENTROPY = Code(r"torch/nn/functional\.py", "cross_entropy")
CAUSAL_LOSS = Code(r"transformers/loss/loss_utils\.py", "ForCausalLMLoss")
DRAFTED_LOSS = "aten::_log_softmax"
CELL_OUTPUTS = "Out"
LORA_MODULE = "lora_"  # PEFT's name for an adapter.

# What decides whether the job's libraries take a fix.
_LIGHTNING = "(lightning/pytorch|pytorch_lightning)"
LIGHTNING_MIXED_STEP = Code(rf"{_LIGHTNING}/plugins/precision/amp\.py", "optimizer_step")
LIGHTNING_MIXED_CLIPPING = Code(rf"{_LIGHTNING}/plugins/precision/amp\.py", "clip_gradients")
LIGHTNING_MANUAL_STEP = Code(rf"{_LIGHTNING}/loops/optimization/manual\.py")
MIXED_PRECISIONS = ("16-mixed", "bf16-mixed")
FSDP2 = Code("torch/distributed/fsdp/_fully_shard")
HUB_CHECKPOINTING = "gradient_checkpointing_enable"
# Each applies allocator settings in a running process. From torch 2.11, the first warns that it is deprecated.
APPLY_SETTINGS = ("torch.cuda.memory._set_allocator_settings", "torch._C._accelerator_setAllocatorSettings")

# Attention.
BATCHED_PRODUCTS = ("aten::bmm", "aten::baddbmm")
SOFTMAXES = ("aten::_softmax",)
SDPA = "scaled_dot_product_attention"
MULTIHEAD_ATTENTION = Code(r"torch/nn/functional\.py", "multi_head_attention_forward")


def has_run(notes: Notes, code: Code) -> bool:
    return code.is_among(notes.frames.values())


def trainer_of(notes: Notes) -> str | None:
    """The name that a trainer's callback gave, or else "transformers" if its Trainer has run."""
    return notes.info.get("trainer", {}).get("name") or ("transformers" if has_run(notes, TRAINER) else None)
