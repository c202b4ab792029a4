"""The facts hold under the wrappers and trainers that jobs really use."""

import pytest
from recorded_facts import calls_of, loaders_of, notes_of, trees_of, typed

import gpuviz
from gpuviz.session.tables.step_rows import Call

pytestmark = pytest.mark.slow


def train_on_a_rank(wrapper, rank, store):
    import contextlib

    import torch
    import torch.distributed as dist
    from torch.distributed import fsdp

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(4, 8, bias=False), torch.nn.Linear(8, 4, bias=False)
            self.register_buffer("scale", torch.ones(4))
            self.fails = False

        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):  # As accelerate does it.
                result = self.second(self.first(x))
            if self.fails:
                raise torch.OutOfMemoryError
            return result

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    net, x = Net(), torch.ones(3, 4)
    if wrapper == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(net)
    elif wrapper == "FSDP2":
        model = fsdp.fully_shard(net, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    else:
        model = fsdp.FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=wrapper == "FSDP1")
    with contextlib.suppress(torch.OutOfMemoryError), gpuviz.record(f"{store}{rank}.gpuviz") as session:
        model(x).sum().backward()
        net.fails = True  # The parameters are then gathered.
        model(x)
    return calls_of(session), trees_of(session)


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2", "FSDP1", "FSDP1, flat"])
def test_parallel_wrappers(cpu, built_hooks, tmp_path, wrapper):
    arguments = train_on_a_rank, wrapper
    with cpu.start_call(*arguments, 1, str(tmp_path / "store"), GLOO_SOCKET_IFNAME="lo"):
        calls, (tree,) = cpu.call(*arguments, 0, str(tmp_path / "store"), GLOO_SOCKET_IFNAME="lo")
    assert [call[2:] for call in calls] == [[[["float32", [3, 4]]], 12, 1, 16, 1]] * 2
    weights = [each for row in typed(tree).values() for each in row.parameters]
    shards = 1 if wrapper == "DDP" else 2
    assert [(each.shape, each.shards, each.trains) for each in weights] == [
        ([8, 4], shards, True),
        ([4, 8], shards, True),
    ]
    assert sum(each.bytes for each in weights) == 256 // shards


def train_with_the_trainer():
    import torch
    import transformers

    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    model, idle = transformers.GPT2LMHeadModel(config), transformers.GPT2Model(config)
    data = [dict.fromkeys(("input_ids", "labels"), torch.arange(5))] * 12
    options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_steps": 2, "bf16": True}
    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[], save_strategy="no", **options)
    enable = next(
        name for name in ("activation_checkpointing_enable", "gradient_checkpointing_enable") if hasattr(idle, name)
    )
    getattr(model, enable)()
    with gpuviz.record() as session:
        transformers.Trainer(model, arguments, train_dataset=data).train()
        model.eval().generate(torch.arange(3)[None], max_new_tokens=3, min_new_tokens=3, use_cache=True, pad_token_id=0)
    passes = notes_of(session).steps.rows["passes"].tolist()
    return calls_of(session), loaders_of(session), passes, trees_of(session), enable


def test_the_hugging_face_trainer_and_generate(cpu):
    calls, loaders, passes, trees, enable = cpu.call(train_with_the_trainer)
    calls = [Call(*call) for call in calls]
    assert [(call.grad, call.autocast, call.training) for call in calls] == [(1, 16, 1)] * 4 + [(0, 16, 0)] * 3
    assert calls[0].inputs[0] == ["int64", [3, 5]]
    assert ([loader[1] for loader in loaders], passes) == ([3] * 4, [2, 2])
    model, idle = (typed(tree) for tree in trees if len(tree) > 1)  # transformers keeps some activations of its own.
    assert model["GPT2LMHeadModel"][7:9] == (True, enable)
    assert model["transformer.h.0"][7:9] == (True, None)
    assert model["lm_head"][7:9] == (None, None)
    assert idle["GPT2Model"][7:9] == (False, enable)


def load_through_wrappers():
    from accelerate.data_loader import BatchSamplerShard, SkipBatchSampler
    from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
    from torch.utils.data import BatchSampler, DataLoader

    batches = BatchSampler(range(16), 8, False)
    samplers = [
        BatchSamplerShard(batches, 2, 0),
        SkipBatchSampler(BatchSamplerShard(batches, 2, 0, split_batches=True)),
    ]
    with gpuviz.record() as session:
        loaders = (
            DataLoader(range(16), batch_sampler=each) for each in [*samplers, _IndexBatchSamplerWrapper(batches)]
        )
        sizes = [len(next(iter(loader))) for loader in loaders]
    return [loader.batch for loader in loaders_of(session)], sizes


def test_batch_sizes_through_samplers_of_trainers(cpu):
    assert cpu.call(load_through_wrappers) == [[8, 4, 8], [8, 4, 8]]


def use_bitsandbytes():
    import bitsandbytes
    import torch

    model = torch.nn.Sequential(bitsandbytes.nn.Linear4bit(64, 32, bias=False, quant_type="nf4")).to("cpu")
    optimizer = bitsandbytes.optim.AdamW(torch.nn.Linear(2, 2).parameters(), optim_bits=8)
    with gpuviz.record() as session:
        optimizer.step()
    return trees_of(session), notes_of(session).optimizers["AdamW"].options, model[0].weight.nbytes


def test_bitsandbytes(cpu):
    pytest.importorskip("bitsandbytes")
    (tree,), options, packed = cpu.call(use_bitsandbytes)
    (weight,) = typed(tree)["0"].parameters
    assert (weight.shape, weight.bytes, packed) == ([32, 64], 1024, 1024)
    assert (options["optim_bits"], options["is_paged"]) == (8, False)
