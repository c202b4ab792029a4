"""Every module of every model has a row, whether or not it has run."""

import contextlib
from importlib.metadata import version

import pytest
from packaging.version import Version
from recorded_facts import notes_of, trees_of, typed

import gpuviz
from gpuviz.session.tables.model_rows import ParameterFacts


def run_one_of_two(device):
    import copy

    import torch

    class Projection(torch.nn.Linear):
        @property
        def gradient_checkpointing(self):
            raise SystemExit

    class Policy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(10, 4), Projection(4, 10, bias=False)
            self.head.weight, self.unused = self.embed.weight, torch.nn.LayerNorm(4).half()

        def forward(self, ids):
            return self.head(self.embed(ids))

    policy = Policy().to(device)
    reference = copy.deepcopy(policy).eval().requires_grad_(False)
    optimizers = [torch.optim.SGD(part.parameters()) for part in (policy.embed, policy.unused)]
    with gpuviz.record() as session:
        policy(torch.zeros(3, dtype=torch.int64, device=device)).sum().backward()
        optimizers[0].step()
        session.report()
        policy.unused.requires_grad_(False).eval()
    notes = notes_of(session)
    addresses = [[each.data_ptr() for each in model.parameters()] for model in (policy, reference)]
    return (
        trees_of(session),
        addresses,
        notes.optimizers["SGD"].parameters,
        [row.module for row in notes.owners.values()],
    )


def test_a_policy_and_its_idle_reference_stay_apart(computing):
    trees, addresses, updated, owners = computing.call(run_one_of_two, computing.device)
    policy, reference = map(typed, trees)
    device = -1 if computing.device == "cpu" else 0
    assert list(policy) == list(reference) == ["Policy", "embed", "head", "unused"]
    kinds = [(row.kind, row.builtin, row.training, row.checkpoints) for row in policy.values()]
    assert kinds == [
        ("Policy", None, True, None),
        ("Embedding", "Embedding", True, None),
        ("Projection", "Linear", True, None),
        ("LayerNorm", "LayerNorm", False, None),
    ]
    tied = ParameterFacts(addresses[0][0], device, 160, "float32", [10, 4], True)
    assert policy["embed"].parameters == policy["head"].parameters == [tied]
    assert reference["head"].parameters == [tied._replace(address=addresses[1][0], trains=False)]
    assert policy["unused"].parameters[1] == (addresses[0][2], device, 8, "float16", [4], False, 1)
    assert updated == sorted(addresses[0])
    assert policy["head"].number in owners
    assert reference["head"].number not in owners


def run_out_while_moving():
    import torch

    def build():
        layers = [torch.nn.ParameterList([torch.empty(10 << 20)]) for _ in range(2)]
        return torch.nn.Sequential(*layers, torch.nn.Linear(3, 3, device="meta"))

    # The stand-in's addresses cannot be written, so nothing is copied.
    torch.cuda.set_per_process_memory_fraction((60 << 20) / torch.cuda.get_device_properties(0).total_memory)
    with contextlib.suppress(torch.OutOfMemoryError), gpuviz.record() as session:
        build()._apply(lambda tensor: torch.empty_like(tensor, device="cuda"))
    return trees_of(session)


def test_an_oom_while_a_model_is_moved(cuda):
    (model,) = map(typed, cuda.call(run_out_while_moving))
    places = [(each.device, each.bytes, each.address > 0) for row in model.values() for each in row.parameters]
    assert places == [(0, 40 << 20, True), (-1, 40 << 20, True), (-1, 36, False), (-1, 12, False)]


def run_a_part_and_a_script():
    import torch

    holder = torch.nn.ModuleDict({"net": torch.nn.Sequential(torch.nn.Linear(2, 2)), "lazy": torch.nn.LazyLinear(2)})
    original = torch.nn.Sequential(torch.nn.Linear(2, 3))
    script = torch.jit.script(original)
    with gpuviz.record() as session:
        script(holder["net"](torch.ones(2)))
    return trees_of(session)


@pytest.mark.skipif(Version(version("torch")) >= Version("2.16"), reason="this torch has no TorchScript")
def test_a_census_renames_nothing_that_ran(cpu):
    trees = {next(iter(tree)): typed(tree) for tree in cpu.call(run_a_part_and_a_script)}
    script, holder = trees["RecursiveScriptModule"], trees["ModuleDict"]
    assert list(holder) == ["ModuleDict", "Sequential", "0", "lazy"]
    assert [each.shape for row in script.values() for each in row.parameters] == [[3, 2], [3]]


def hold_odd_parameters():
    import torch
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    model, unfinished = torch.nn.Linear(2, 2, bias=False), torch.nn.Linear.__new__(torch.nn.Linear)
    model._parameters["traced"] = FakeTensorMode(shape_env=ShapeEnv()).from_tensor(torch.ones(5), static_shapes=False)
    model._parameters["nested"] = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    model.sparse = torch.nn.Parameter(torch.eye(3).to_sparse())
    model.itself = model
    with gpuviz.record() as session:
        model(torch.ones(2))
    del unfinished
    return trees_of(session)


def test_odd_parameters_do_not_hide_the_others(cpu):
    model, unfinished = map(typed, cpu.call(hold_odd_parameters))
    assert [(each.shape, each.address > 0) for each in model["Linear"].parameters] == [([2, 2], True), ([3, 3], False)]
    assert unfinished["Linear"].parameters == []
