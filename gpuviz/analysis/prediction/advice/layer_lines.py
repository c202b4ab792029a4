"""The lines that reach a model's layers, and those that shard them."""

from __future__ import annotations

import itertools

from gpuviz.analysis import frameworks
from gpuviz.analysis.prediction.changes.sharding import chosen_models, layer_groups, recorded_shards
from gpuviz.analysis.prediction.recorded.models import Module
from gpuviz.analysis.prediction.recorded.workload import (
    Workload,
)
from gpuviz.units import format_size

_FSDP_IS_A_SWITCH = (5, 20)  # By this transformers, the Trainer's argument is no longer a string.


def _own_path(workload: Workload, module: Module) -> str:
    """The module's path in the model as the user built it, before DDP or torch.compile wrapped the model."""
    has_ddp, compiled = frameworks.has_run(workload.trace.notes, frameworks.DDP_BUCKETS), frameworks.COMPILED_MODULE
    path = f"{module.path}.".removeprefix(f"{compiled}.").removeprefix("module." * has_ddp)
    return path.removeprefix(f"{compiled}.").rstrip(".")


def _reached(workload: Workload, module: Module, variable: str) -> str:
    return f"{variable}.get_submodule({path!r})" if (path := _own_path(workload, module)) else variable


def as_an_expression(workload: Workload, layers: list[Module], variable: str) -> str:
    """A Python expression for those layers, starting from the variable that holds the model."""
    parts = []
    for parent, group in itertools.groupby(layers, lambda layer: layer.lineage[-2]):
        if (siblings := list(group)) == parent.children:
            parts.append(f"{_reached(workload, parent, variable)}.children()")
        else:
            parts.append(f"map({variable}.get_submodule, {[_own_path(workload, each) for each in siblings]!r})")
    return parts[0] if len(parts) == 1 else f"[{', '.join(f'*{part}' for part in parts)}]"


def _lines_for(workload: Workload, model: Module, variable: str) -> list[str]:
    loops = (f"for layer in {as_an_expression(workload, group, variable)}:" for group in layer_groups(model))
    lines = [line for loop in loops for line in (loop, "    fully_shard(layer)")]
    return [*lines, f"fully_shard({_reached(workload, model, variable)})"]


def _lines_for_each(workload: Workload, variable: str) -> list[str]:
    chosen, lines = chosen_models(workload), ["from torch.distributed.fsdp import fully_shard"]
    roots = list(dict.fromkeys(each.lineage[0] for each in chosen))
    for number, root in enumerate(roots, 1):
        name = variable if len(roots) == 1 else f"model_{number}"
        size = format_size(sum(each.bytes for each in root.all_weights))
        lines += [f"# {name} is the {root.kind!r} of {size}."] * (len(roots) > 1)
        lines += [line for each in chosen if each.lineage[0] is root for line in _lines_for(workload, each, name)]
    return lines


def lines_to_shard(workload: Workload, gpus: int) -> list[str]:
    """What to paste for `sharded`'s peak. `workload` is the job as it was recorded."""
    notes, launch = workload.trace.notes, f"# Start it with: torchrun --nproc-per-node {gpus} SCRIPT"
    if recorded_shards(workload):
        return [launch]
    if (trainer := frameworks.trainer_of(notes)) == "transformers":
        is_switch = (notes.version_of("transformers") or (0, 0)) >= _FSDP_IS_A_SWITCH
        return ["fsdp=True" if is_switch else 'fsdp="full_shard auto_wrap", fsdp_config={"version": 2}', launch]
    if trainer == "lightning" or frameworks.has_run(notes, frameworks.LIGHTNING_CLOSURE):
        strategy = f"# In the Trainer: devices={gpus}, strategy=ModelParallelStrategy({gpus}, 1). In configure_model:"
        return [strategy, *_lines_for_each(workload, "self")]
    return [
        "# Build the model on the CPU. Then, in place of .cuda() and DDP, and before the optimizer is made:",
        "import os",
        'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
        *_lines_for_each(workload, "model"),
        launch,
    ]
