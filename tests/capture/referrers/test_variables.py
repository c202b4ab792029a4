"""What each variable holds, against what PyTorch's allocator gives back when it is deleted."""

import gc
import itertools
import random
import sys
from importlib.metadata import version

import pytest
from truth import MIB

import gpuviz
from gpuviz import api

sees_saved_tensors = pytest.mark.skipif(
    version("torch").startswith(("2.8.", "2.9.")), reason="this torch hides what a graph saved"
)
SET_UP = """
import collections, functools, gc, types, torch, gpuviz
from torch.utils.checkpoint import checkpoint
%load_ext gpuviz
def new(n): return torch.empty(n, device="cuda")
class Node: pass
class Slotted: __slots__ = ("tensor",)
class Keeps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, other):
        ctx.save_for_backward(x * 2)
        ctx.other = other
        return x * 3
def node(*things, cycle=False):
    made = Node()
    made.things, made.itself = things, made if cycle else None
    return made
def slotted(thing):
    made = Slotted()
    made.tensor = thing
    return made
def closure(thing): return lambda: thing
def linear(n): return torch.nn.Sequential(torch.nn.Linear(8, n, device="cuda"), torch.nn.Tanh())
def trained(model):
    optimizer = torch.optim.Adam(model.parameters())
    for weight in model.parameters(): weight.grad = torch.empty_like(weight)
    optimizer.step()
    return optimizer
def through(model): return model(torch.empty(64, 8, device="cuda")).exp().sum()
def in_place(x):
    y = x.detach().requires_grad_() * 2
    y[:1].mul_(new(1))
    # An older torch does not show what an in-place operator on a view has saved.
    return y.sum() if hasattr(y.grad_fn, "_wrapped_node") else y.detach().sum()
def fail(thing):
    local = new(70_000)
    raise ValueError
trained(linear(1)), through(linear(1));
gc.collect()
gc.freeze()  # It makes each scan of the heap quick.
gc.disable()
"""
# What each makes, from a size `n`, a tensor `t`, a model `m` and any two variables `a` and `b`.
TENSORS = ("new({n})", "{t}[:1]", "{t}[1:1]", "{t}.detach()", "{t}", "{t}.detach().requires_grad_().exp()")
OTHERS = (
    *("[{a}, new({n}), {b}]", "{{'a': {a}, 7: (new({n}),)}}", "collections.deque([new({n}) for _ in range(40)])"),
    *("node({a}, new({n}))", "node({a}, new({n}), cycle=True)", "slotted({a})", "closure({a})", "{a}"),
    *("functools.partial(print, {a}, end=new({n}))", "{t}.untyped_storage()", "trained({m})", "through({m})"),
    *("[*{m}.parameters()][0]", "Keeps.apply({t}.detach().requires_grad_(), {a})", "in_place(new({n}))"),
    *("checkpoint(torch.sin, new({n}).requires_grad_() + 1, use_reentrant=False)", "{m}.state_dict()"),
)
LEFT_BEHIND = ("{a}", "[new({n})]", "fail({a})", "node({a}, new({n}), cycle=True);")


def a_shell():
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.capture import capture_output

    shell = InteractiveShell.instance()
    shell.display_formatter.format = lambda *_, **__: ({}, {})  # The stand-in's tensors cannot be printed.
    shell.showtraceback = lambda *_, **__: setattr(sys, "last_value", sys.exception())

    def run(cell):
        with capture_output() as printed:
            error = shell.run_cell(cell, store_history=True).error_in_exec
        assert error is None or "fail(" in cell, (cell, error)
        return printed.stdout + "".join(each.data["text/plain"] for each in printed.outputs)

    run(SET_UP)
    return shell, run


def build_at_random(run, chance):
    run("v0, v1 = new(1000), linear(300)")
    tensors, models, names = ["v0"], ["v1"], ["v0", "v1"]
    for number in range(2, 16):
        a, b, t, m = map(chance.choice, (names, names, tensors, models))
        parts = {"a": a, "b": b, "t": t, "m": m, "n": int(2 ** chance.uniform(1, 21))}
        if chance.random() < 0.2:
            run(chance.choice(LEFT_BEHIND).format(**parts))
        kind, choices = chance.choices([(tensors, TENSORS), (models, ["linear(5000)"]), ([], OTHERS)], [3, 1, 8])[0]
        run(f"v{number} = " + chance.choice(choices).format(**parts))
        for each in (kind, names):
            each.append(f"v{number}")
    return names


def delete_one_by_one(seeds):
    import torch

    (shell, run), checked = a_shell(), 0
    for seed in seeds:
        names = build_at_random(run, chance := random.Random(seed))
        for name in chance.sample(names, len(names)):
            rows, before = api.survey_now().variables, torch.cuda.memory_allocated()
            assert sum(row.retained for row in rows) == before
            assert all(sum(part.bytes for part in row.parts) in (0, row.reachable) for row in rows)
            row = next((row for row in rows if row.name == name), None)
            if row and "gc.collect" in row.line:  # That would take all other garbage too.
                gc.collect()
                row = next(row for row in api.survey_now().variables if row.name == name)
                before = torch.cuda.memory_allocated()
            exec(row.line if row else f"del {name}", shell.user_ns)
            assert before - torch.cuda.memory_allocated() == (row.retained if row else 0), (
                seed,
                name,
                shell.user_ns["In"][-40:],
            )
            checked += bool(row and row.retained)
        run("%gpuviz release")
        assert [row.kind for row in api.survey_now().variables] in ([], ["unknown"])
    return checked


@sees_saved_tensors
def test_retained_is_what_del_frees_to_the_byte(cuda):
    assert cuda.call(delete_one_by_one, list(range(12))) > 60


def each_kind_of_row():
    import torch

    _, run = a_shell()
    gc.unfreeze()
    run("model = linear(1 << 16)\noptimizer = trained(model)\nloss = through(model)")
    run("big = new(1 << 20)\nview = big[:3]\nhistory = [0, new(1 << 18), {'x': new(1 << 19)}]")
    run("node(new(3 << 18), cycle=True)\ntypes.stash = new(5 << 18)\nNode.table = new(7 << 18)")
    run("new(6 << 18)")
    run("fail(0)")
    before, printed = torch.cuda.memory_allocated(), run("%gpuviz who")
    assert torch.cuda.memory_allocated() == before
    return {row.name: row for row in api.survey_now().variables}, printed


@sees_saved_tensors
def test_each_kind_of_row_with_no_recording(cuda):
    rows, printed = cuda.call(each_kind_of_row)
    weights = 9 * 4 << 16
    assert {name: (row[1], row[2], row[4], row[7]) for name, row in rows.items() if row[1] != "unknown"} == {
        "model": ("variable", "Sequential", 0, "del model"),
        "optimizer": ("optimizer_state", "Adam", 2 * weights, "del optimizer"),
        "loss": ("autograd_graph", "float32 []", 32 * MIB + 2048 + 512, "del loss"),
        "model, optimizer and loss": ("shared", "parameters and gradients", 2 * weights, "del model, optimizer, loss"),
        "big": ("variable", "float32 [1048576]", 0, "del big"),
        "view": ("variable", "float32 [3]", 0, "del view"),
        "big and view": ("shared", "tensors", 4 * MIB, "del big, view"),
        "history": ("variable", "list of 3", 3 * MIB, "del history"),
        "garbage": ("cycle", "unreachable, but not yet collected", 3 * MIB, "%gpuviz release"),
        "types.stash": ("variable", "float32 [1310720]", 5 * MIB, None),
        "Node.table": ("variable", "float32 [1835008]", 7 * MIB, None),
        "Out[5]": ("output_cache", "float32 [1572864]", 6 * MIB, "%gpuviz release"),
        "the last error's traceback": ("traceback", "the failed call's locals", 280_064, "%gpuviz release"),
    }
    assert sorted(rows["model"][8]) == [["gradients", "", weights, 2], ["parameters", "", weights, 2]]
    assert rows["history"][8] == [["[2]", "dict of 1", 2 * MIB, 1], ["[1]", "float32 [262144]", MIB, 1]]
    assert printed.startswith("cuda:0: ") and "del big, view" in printed


def fail_twice():
    _, run = a_shell()
    run("def deeper(n):\n    own = new(1 << 18)\n    deeper(n - 1) if n else fail(0)\nkept = new(1 << 20)")
    run("try: deeper(40) or fail(0)\nexcept ValueError as error: error.itself = error")
    return [(row.name, row.retained) for row in api.survey_now().variables if row.name != "outside Python"]


def test_every_frame_of_an_earlier_error_is_garbage(fake_gpus):
    assert fake_gpus.call(fail_twice) == [["garbage", 41 * MIB + 280_064], ["kept", 4 * MIB]]


SPIES = """
calls = []
def spy(name):
    def method(*arguments, **named):
        calls.append(name)
        raise AttributeError(name)
    return method
METHODS = "getattr getattribute len iter getitem repr str bool eq contains del".split()
def spying(base, *properties, metaclass=None):
    members = {f"__{name}__": spy(name) for name in METHODS} | {name: property(spy(name)) for name in properties}
    return (metaclass or type(base))("Spy", (base,), members | {"__hash__": object.__hash__})
Meta = type("Meta", (type,), {"__getattr__": spy("metaclass")})
plain = spying(object, "__dict__", "__class__", "next_functions", metaclass=Meta)()
object.__setattr__(plain, "tensor", new(1000))
items, mapping = spying(list)([new(2000)]), spying(dict, "items", "values")({plain: new(3000)})
Subclass = spying(torch.Tensor, "grad", "grad_fn", "shape", "data_ptr", "is_leaf", "untyped_storage", "device")
Subclass.__torch_function__ = classmethod(spy("torch function"))
tensor = torch.Tensor._make_subclass(Subclass, new(4000))
model = linear(100)
with torch.autograd.graph.saved_tensors_hooks(lambda x: [x.detach()], spy("unpack")):
    loss = through(model)
model.__class__ = spying(torch.nn.Sequential, "parameters", "modules")
generator = (calls.append("generator") for _ in [new(5000)])
node(spying(list)([new(6000)]), cycle=True)
calls.clear()
"""


def among_spies():
    shell, run = a_shell()
    run(SPIES)
    names = {row.name for row in api.survey_now().variables}
    return shell.user_ns["calls"], sorted(names)


def test_none_of_the_users_code_runs(fake_gpus):
    calls, names = fake_gpus.call(among_spies)
    assert not calls and {"plain", "items", "mapping", "tensor", "model", "loss", "generator", "garbage"} <= set(names)


def record_late():
    shell, run = a_shell()
    run("model = torch.nn.ModuleDict({'body': linear(1000)})\noptimizer = trained(model)\ndata = new((3, 1 << 18))")
    run("session = gpuviz.record('a.gpuviz')")
    session = shell.user_ns["session"]
    columns = ["role", "module", "shape"]
    blocks = [list(row.values()) for row in session.allocations().select(columns).to_pylist()]
    run("later = new(1 << 18)")
    live = session.variables().to_pylist()
    run("session.stop()\ndel later")
    assert session.variables().to_pylist() == live
    return blocks, live


def test_older_blocks_get_their_role_module_and_shape_and_variables_are_saved_at_the_end(fake_gpus):
    blocks, live = fake_gpus.call(record_late)
    for role in ("parameters", "gradients", "optimizer state"):
        assert [role, "body.0", [1000, 8]] in blocks
    assert ["data and other", None, [3, 1 << 18]] in blocks
    later = {"kind": "variable", "type": "float32 [262144]", "device": "cuda:0", "retained": MIB, "reachable": MIB}
    assert {"name": "later", "tensors": 1} | later in live
    session = gpuviz.open(fake_gpus.folder / "a.gpuviz")
    assert session.variables().to_pylist() == live
    with pytest.raises(gpuviz.GpuvizError, match="holds no variables"):
        gpuviz.open(session.export(fake_gpus.folder / "b.gpuviz", redact=True)).variables()


def test_a_script_saves_its_locals_at_an_oom(fake_gpus):
    source = (
        "import torch\ndef main():\n    kept = also = torch.empty(1 << 20, device='cuda')\n"
        "    torch.nn.Upsample(1 << 45)(kept[None, None])\nmain()"
    )
    (fake_gpus.folder / "job.py").write_text(source)
    fake_gpus.run("-m", "gpuviz", "run", "-o", "a.gpuviz", "job.py", status=1)
    rows = gpuviz.open(fake_gpus.folder / "a.gpuviz").variables().to_pylist()
    assert [(row["name"], row["retained"]) for row in rows] == [
        ("kept and also, locals of main()", 4 * MIB),
        ("also, a local of main()", 0),
        ("kept, a local of main()", 0),
    ]


def watch_between_cells():
    from processes import wait_until

    from gpuviz.analysis.report import variables

    shell, run = a_shell()
    run("session = gpuviz.record()\nfirst = new(1000)")
    recorded = api.run_of(shell.user_ns["session"])

    def names():
        with recorded.reading():
            note = recorded.traces[0].notes.variables.get("cell")
            return note and {row.name for row in variables.rows_of(note) if row.kind == "variable"}

    recorded.job.watch_variables(1, True)
    assert wait_until(names) == {"first"}
    recorded.job.watch_variables(1, False)
    shell.user_ns |= {"job": recorded.job, "names": names}
    run("import time\nsecond = new(1000)\njob.watch_variables(1, True)\ntime.sleep(0.2)\nduring = names()")
    assert shell.user_ns["during"] == {"first"} and names() == {"first", "second"}
    recorded.job.watch_variables(1, False)
    run("third = new(1000)")
    return sorted(names())


def test_a_viewer_gets_them_between_cells_and_only_while_it_watches(fake_gpus):
    assert fake_gpus.call(watch_between_cells) == ["first", "second"]


def survey_beside_a_thread_that_changes_a_dict():
    import threading

    import torch

    table = sys.modules["__main__"].table = {number: [torch.empty(1, device="cuda")] for number in range(2000)}

    def churn():
        for number in itertools.count(len(table)):
            table[number] = None
            table.pop(number - 1000 if number > 4000 else None, None)

    sys.setswitchinterval(1e-4)
    threading.Thread(target=churn, daemon=True).start()
    found = api.survey_now()
    return found.gave_up, sum(row.reachable for row in found.variables if row.name == "table")


def test_a_container_that_another_thread_changes_does_not_stop_the_search(fake_gpus):
    assert fake_gpus.call(survey_beside_a_thread_that_changes_a_dict) == [None, 2000 * 512]
