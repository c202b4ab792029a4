"""Who holds a block, and what `%gpuviz release` lets go of, in a real IPython shell."""

import pytest

import gpuviz

SET_UP = """
import functools, gc, sys, torch, gpuviz
%load_ext gpuviz
gc.disable()
session, address = gpuviz.record(), {}
def made(name):
    tensor = torch.ones(1 << 18, device=DEVICE)
    address[name] = tensor.data_ptr()
    return tensor

plain = made("variable")
view = made("view")[10:20]
history = [0, 1, 2, made("list")]
model = torch.nn.ModuleDict({"layer": torch.nn.Linear(64, 64, device=DEVICE)})
optimizer = torch.optim.Adam(model.parameters())
model.layer(torch.ones(64, device=DEVICE)).sum().backward()
optimizer.step()
address["weight"], address["grad"] = model.layer.weight.data_ptr(), model.layer.weight.grad.data_ptr()
address["state"] = optimizer.state[model.layer.weight]["exp_avg"].data_ptr()
loss = (made("graph") * model.layer.bias.sum()).sum()
load = functools.lru_cache(made)
load("cached")
class Slotted: __slots__ = ("tensor", "__dict__")
slotted = Slotted()
slotted.tensor, slotted.name = made("slot"), "a"
class Node: pass
node = Node()
node.itself, node.tensor = node, made("cycle")
del node
torch.nn.functional.stash = made("library")
def fail():
    local = made("traceback")
    raise ValueError
"""
EXPECTED = {
    "variable": ("variable", "plain"),
    "view": ("variable", "view (a view of 40 B that keeps 1 MiB)"),
    "cached": ("variable", "the lru_cache of load"),
    "slot": ("variable", "slotted"),
    "list": ("variable", "history[3]"),
    "weight": ("variable", "model.layer.weight"),
    "grad": ("variable", "model.layer.weight.grad"),
    "state": ("optimizer_state", "optimizer.state[...]['exp_avg']"),
    "graph": ("autograd_graph", "the autograd graph of loss"),
    "cycle": ("cycle", "a reference cycle through a Node; gc.collect() would free it"),
    "library": ("variable", "torch.nn.functional.stash"),
    "output": ("output_cache", "Out[2]"),
    "traceback": ("traceback", "the traceback of the last error (local in fail)"),
}


def in_a_shell(device):
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.capture import capture_output

    shell = InteractiveShell.instance(user_ns={"DEVICE": device})
    for cell in (SET_UP, "made('output')", "mine = made('mine')\nmine", "_ = made('underscore')", "fail()"):
        result = shell.run_cell(cell, store_history=True)
        assert result.success or cell == "fail()", result
    del result
    session, address = shell.user_ns["session"], shell.user_ns["address"]
    before = {name: session.holders(at) for name, at in address.items()}
    with capture_output() as printed:
        shell.run_cell("%gpuviz release", store_history=True)
    after = {name: session.holders(at) for name, at in address.items()}
    session.stop()
    with pytest.raises(gpuviz.GpuvizError, match="while it is recorded"):
        session.holders(address["variable"])
    return before, printed.stdout, after


def test_each_kind_of_holder_and_release(computing):
    import torch

    before, printed, after = computing.call(in_a_shell, computing.device)
    expected = {
        name: pair
        for name, pair in EXPECTED.items()
        if name != "graph" or hasattr(torch._C._autograd.SavedTensor, "data")
    }
    assert {name: tuple(before[name][0].values()) for name in expected} == expected
    assert [holder["name"] for holder in before["mine"]] == ["mine", "Out[3]"]
    assert {name for name, holders in after.items() if not holders} == {"output", "traceback", "cycle"}
    assert [[holder["name"] for holder in after[name]] for name in ("mine", "underscore")] == [["mine"], ["_"]]
    assert "3 MiB was freed" in printed


def ask_about_a_local():
    import gc
    import weakref

    import torch

    with gpuviz.record(cpu=True) as session:
        gc.disable()
        batch = torch.ones(1000)
        holders, watcher = session.holders(batch.data_ptr()), weakref.ref(batch)
        del batch
        assert watcher() is None  # asking kept nothing alive
    return holders


def test_asking_leaves_no_reference_behind(cpu):
    assert cpu.call(ask_about_a_local) == [{"kind": "variable", "name": "batch, a local of ask_about_a_local()"}]
