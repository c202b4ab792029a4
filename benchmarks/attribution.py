"""How much of a job's memory gets a shape, its true role and its layer, and what learning shapes costs.

    torchrun --standalone --nproc-per-node 2 benchmarks/attribution.py [NAME ...]

It needs a GPU and transformers. Rank 1 takes part only in the distributed jobs, which come first.
"""

import collections
import contextlib
import functools
import gc
import itertools
import random
import sys
import tempfile
import time
from pathlib import Path

import nccl
import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import gpuviz

STEPS = 4
SPANS, ROUNDS = (3, 20, 127, 80), 6  # The steps in each timed span of a recording, and the number of recordings.
LENGTHS = random.Random(0).sample(range(9, 9 + sum(SPANS)), sum(SPANS))  # None is repeated within a recording.
TENSOR = ("operator", "dtype", "shape")


def llama():
    sizes = {"hidden_size": 768, "intermediate_size": 2816, "num_hidden_layers": 6, "vocab_size": 16000}
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=12))


def size_of(tensors):
    local = (each.to_local() if hasattr(each, "to_local") else each for each in tensors)
    return sum(each.nbytes for each in local if each.is_cuda)


def training(model, loss):
    """Returns a function that runs one step, and one that gives torch's own bytes for each role."""
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    def sizes():
        return {
            "parameters": size_of([*model.parameters(), *model.buffers()]),
            "gradients": size_of(each.grad for each in model.parameters()),
            "optimizer state": size_of(each for state in optimizer.state.values() for each in state.values()),
        }

    return step, sizes


def language(wrap=lambda model: model, lengths=(384,)):
    model, turns = wrap(llama()), itertools.cycle(lengths)

    def loss():
        tokens = torch.randint(16000, (3, next(turns)), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    return training(model, loss)


def resnet():
    with torch.device("cuda"):
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig())
    return training(model, lambda: model(torch.randn(20, 3, 224, 224, device="cuda")).logits.square().mean())


def generate():
    model, prompt, kept = llama().eval(), torch.ones(8, 400, dtype=torch.long, device="cuda"), []

    def step():
        kept.clear()
        options = {"max_new_tokens": 20, "min_new_tokens": 20, "pad_token_id": 0, "return_dict_in_generate": True}
        kept.append(model.generate(prompt, **options).past_key_values)

    def sizes():
        cache = size_of(each for layer in kept[0].layers for each in (layer.keys, layer.values))
        return {"parameters": size_of(model.parameters()), "kv cache": cache}

    return step, sizes


def ddp():
    step, sizes = language(functools.partial(torch.nn.parallel.DistributedDataParallel, init_sync=False))
    return step, lambda: (true := sizes()) | {"communication": true["gradients"]}  # Buckets copy each gradient.


def fsdp():
    def shard(model):
        for layer in model.model.layers:
            fully_shard(layer)
        return fully_shard(model)

    return language(shard)


def compiled():
    return language(torch.compile, lengths=(2048,))  # With short ones the optimizer peaks, when no activation is left.


def recorded(job, shapes):
    """Returns every block, those that are live at the last step's peak, and each role's error as that step ends."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    with tempfile.TemporaryDirectory() as folder, gpuviz.record(Path(folder, "a.gpuviz"), shapes=shapes) as session:
        step, sizes = job()
        for _ in range(STEPS):
            began = time.time_ns()
            step()
        true, ended = sizes(), time.time_ns()
        blocks = session.allocations().to_pylist()

    def live_at(moment):
        return [b for b in blocks if (b["allocated_at"] or 0) <= moment < (b["free_requested_at"] or sys.maxsize)]

    edges = [(b["allocated_at"] or 0, b["size"]) for b in blocks]
    edges = sorted([*edges, *((b["free_requested_at"], -b["size"]) for b in blocks if b["free_requested_at"])])
    levels = zip(itertools.accumulate(size for _, size in edges), (moment for moment, _ in edges), strict=True)
    peak_at = max(level for level in levels if level[1] >= began)[1]
    found = collections.Counter()
    for block in live_at(ended):
        found[block["role"]] += block["requested"]
    return blocks, live_at(peak_at), {role: f"{found[role] / size - 1:+.2%}" for role, size in true.items()}


def by_turn(blocks):
    """Each block under a key that is the same in another run of the job."""
    turns = collections.defaultdict(itertools.count)
    sites = ((b["file"], b["line"], b["module"], b["phase"], b["requested"]) for b in blocks)
    return {(site, next(turns[site])): block for site, block in zip(sites, blocks, strict=True)}


def share(blocks, column):
    return sum(b["size"] for b in blocks if b[column] is not None) / sum(b["size"] for b in blocks)


def shapes_and_roles(job):
    (blocks, peak, errors), watched = recorded(job, None), by_turn(recorded(job, True)[0])
    pairs = [(block, watched[key]) for key, block in by_turn(blocks).items() if key in watched]
    wrong = sum(any(a[n] != b[n] for n in TENSOR if None not in (a[n], b[n])) for a, b in pairs)
    tensors = [block for block in peak if block["role"] != "workspace"]
    return (
        f"{share(peak, 'shape'):.1%} of the peak has a shape ({share(tensors, 'shape'):.1%} without workspaces); "
        f"{wrong} of {len(pairs):,} blocks disagree with shapes=True; roles: {errors}"
    )


def layers(job):
    blocks, peak, _ = recorded(job, None)
    at_peak, in_all = ([b for b in among if b["role"] == "activations"] for among in (peak, blocks))
    return (
        f"{share(at_peak, 'module'):.1%} of the peak's {sum(b['size'] for b in at_peak) >> 20} MiB of activations "
        f"have a layer, and {share(in_all, 'module'):.1%} of every step's"
    )


def time_spans(step, options):
    """The seconds that each of SPANS takes, in a new recording with those options, or in none."""
    gc.collect()  # Otherwise this recording would pay for collecting the last one.
    with (
        tempfile.TemporaryDirectory() as folder,
        gpuviz.record(Path(folder, "a.gpuviz"), **options) if options else contextlib.nullcontext(),
    ):
        moments = []
        for count in (0, *SPANS):
            for _ in range(count):
                step()
            torch.cuda.synchronize()
            moments.append(time.perf_counter())
    return np.diff(moments)


def learning_cost(job):
    """Against not recording, in rounds that take turns."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each length, which takes far longer than a step.
    step, modes = job()[0], {"no shapes": {"shapes": False}, "learning": {"shapes": None}}
    time_spans(step, {"shapes": None})  # This loads the kernels and the tracker.
    times = np.array([[time_spans(step, each) for each in ({}, *modes.values())] for _ in range(ROUNDS)])
    lines = [f"{times[:, 0].mean(axis=0).sum() / sum(SPANS) * 1e3:.1f} ms a step; in spans of {SPANS} steps:"]
    for number, name in enumerate(modes, 1):
        ratios, added = times[:, number] / times[:, 0], (times[:, number] - times[:, 0]).sum(axis=1).mean()
        spans = (f"{each.mean():.3f}x ± {each.std(ddof=1) / ROUNDS**0.5:.3f}" for each in ratios.T)
        lines.append(f"  {name:<10} {', '.join(spans)}; {added:.2f} s in all")
    return "\n".join(lines)


DISTRIBUTED = {"ddp": (shapes_and_roles, ddp), "fsdp": (shapes_and_roles, fsdp)}
ALONE = {
    "autocast": (shapes_and_roles, language),
    "resnet": (shapes_and_roles, resnet),
    "generate": (shapes_and_roles, generate),
    "compiled": (layers, compiled),
    "learning": (learning_cost, functools.partial(language, lengths=(64,))),
    "changing-lengths": (learning_cost, functools.partial(language, lengths=LENGTHS)),
}


def run(jobs):
    for name, (measure, job) in jobs.items():
        if name in (sys.argv[1:] or jobs) and (line := measure(job)) and nccl.RANK == 0:
            print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    nccl.start()
    run(DISTRIBUTED)
    dist.destroy_process_group()
    run(ALONE if nccl.RANK == 0 else {})
