"""Every allocation has the right line, module, phase and cell."""

import bisect
import re
import sys
import threading
import time

from truth import empty, next_line

import gpuviz
from gpuviz.api import report_text


def rows_of(session, size):
    return [row for row in session.allocations().to_pylist() if row["requested"] == size]


class ForwardOracle:
    """Where each autograd node came from, by PyTorch's own means: anomaly mode's tracebacks and module hooks."""

    def __init__(self, model):
        import torch

        self.ran, self._entered, self._marks = [], [], []

        def enter(name):
            self._entered.append(name)
            self._marks.append((torch.autograd._get_sequence_nr(), name))

        def leave(*_):
            self._entered.pop()
            self._marks.append((torch.autograd._get_sequence_nr(), self._entered[-1] if self._entered else None))

        for name, module in model.named_modules():
            module.register_forward_pre_hook(lambda *_, name=name: enter(name or "GPT"))
            module.register_forward_hook(leave)

    def watch(self, loss):
        nodes, seen = [loss.grad_fn], set()
        while nodes:
            node = nodes.pop()
            if node is None or node in seen or "AccumulateGrad" in node.name():
                continue
            seen.add(node)
            nodes += [child for child, _ in node.next_functions]
            lines = re.findall(r'gpt\.py", line (\d+)', "".join(node.metadata["traceback_"]))
            module = self._marks[bisect.bisect_right(self._marks, node._sequence_nr(), key=lambda mark: mark[0]) - 1][1]
            node.register_prehook(lambda _, site=(int(lines[-1]), module): self.ran.append((time.time_ns(), site)))

    def site_at(self, moment):
        return self.ran[bisect.bisect_right(self.ran, moment, key=lambda entry: entry[0]) - 1][1]


def train_with_oracle(device):
    import gpt
    import torch

    model = gpt.GPT(vocabulary=100, width=32, heads=2, layers=6).to(device)
    optimizer, oracle, steps = torch.optim.AdamW(model.parameters()), ForwardOracle(model), []
    with gpuviz.record() as session:
        for _ in range(8):  # long enough that operators are no longer watched
            times = [time.time_ns()]
            with torch.autograd.set_detect_anomaly(True, check_nan=False):
                with torch.autocast(device, torch.bfloat16):
                    loss = model(torch.randint(100, (2, 16), device=device))
                oracle.watch(loss)
            times.append(time.time_ns())
            loss.backward()
            times.append(time.time_ns())
            optimizer.step()
            optimizer.zero_grad()
            steps.append([*times, time.time_ns()])
    rows, shares = session.allocations().to_pylist(), []
    for times in steps:
        forward, backward, update = (
            [row for row in rows if start < (row["allocated_at"] or 0) < end]
            for start, end in zip(times, times[1:], strict=False)
        )
        assert {row["phase"] for row in forward[1:]} == {"forward"}
        assert {row["phase"] for row in backward} == {"backward"}
        assert {row["phase"] for row in update} == {"optimizer"}
        assert all(row["file"] in (__file__, gpt.__file__) for row in forward + backward + update)
        right = [(row["line"], row["module"]) == oracle.site_at(row["allocated_at"]) for row in backward]
        shares.append(sum(right) / len(right))
    assert {"h.3.mlp", "h.5.attn.qkv", "GPT"} <= {row["module"] for row in rows if row["phase"] == "backward"}
    assert session.report()["processes"][0]["steps"] == 8
    return shares


def test_backward_allocations_name_their_forward_line_and_module(computing):
    shares = computing.call(train_with_oracle, computing.device)
    print(shares)
    assert min(shares) >= 0.98


def detach_at_each_steps_end(device):
    import torch

    table, ids = torch.nn.Embedding(1001, 8, device=device), torch.zeros(4, dtype=torch.long, device=device)
    with gpuviz.record(cpu=device == "cpu") as session:
        for _ in range(3):
            line = next_line()
            loss = table(ids).sum()
            loss.backward()
            loss.detach()  # It announces the next node's number, and does not take it.
            with torch.no_grad():
                for _ in range(2500):  # Watching ends here, before the next step's embedding takes that number.
                    ids.view(2, 2)
    return line, [row["line"] for row in rows_of(session, 1001 * 8 * 4) if row["phase"] == "backward"]


def test_an_operator_that_makes_no_node_does_not_get_the_next_ones_backward_pass(computing):
    line, lines = computing.call(detach_at_each_steps_end, computing.device)
    assert lines == [line] * 3


def train_in_unusual_ways(device):
    import torch
    from torch.utils.checkpoint import checkpoint

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * x

        @staticmethod
        def backward(context, gradient):
            empty(7001, device)
            return gradient

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Sequential(torch.nn.Linear(8, 613), torch.nn.Tanh())

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=False)

    def closure():
        nonlocal line
        line = next_line()
        loss = Square.apply(model(torch.ones(3, 8, device=device))).sum()
        loss.backward()
        return loss

    model, line = Model().to(device), None
    with gpuviz.record() as session:
        torch.optim.SGD(model.parameters(), momentum=0.9).step(closure)
    assert [(row["line"], row["phase"]) for row in rows_of(session, 7001)] == [(line, "backward")]
    return [(row["module"], row["phase"]) for row in rows_of(session, 3 * 613 * 4) + rows_of(session, 8 * 613 * 4)]


def test_closures_checkpoints_and_custom_functions(computing):
    found = computing.call(train_in_unusual_ways, computing.device)
    assert found[:3] == [["inner.0", "forward"], ["inner.1", "forward"], [None, "forward"]]
    assert ["inner.1", "backward"] in found and found[-1] == [None, "optimizer"]


def allocating_module(device):
    import torch

    class Leaf(torch.nn.Module):
        def forward(self, size):
            return empty(size, device)

    class Parent(torch.nn.Module):
        def __init__(self, name):
            super().__init__()
            self.add_module(name, Leaf())

        def forward(self, size):
            return [child(size) for child in self.children()]

    return Leaf, Parent


def name_modules(device):
    import gc
    import weakref

    leaf, parent = allocating_module(device)
    with gpuviz.record() as session:
        parent("direct").forward(1)
        model = parent("first")
        model(2)
        model.late = leaf()
        model(3)
        for index in range(300):  # each dies at once, and the next takes its address
            parent(f"child{index}")(10_000 + index)
            leaf()(20_000 + index)
        elsewhere = parent("threaded")
        thread = threading.Thread(target=elsewhere, args=(4,))
        thread.start()
        thread.join()
        watched = weakref.ref(model)
        del model
        gc.collect()
        assert watched() is None
    modules = {}
    for row in session.allocations().to_pylist():
        modules.setdefault(row["requested"], []).append(row["module"])
    assert all(modules[10_000 + i] == [f"child{i}"] and modules[20_000 + i] == ["Leaf"] for i in range(300))
    return [modules[size] for size in (1, 2, 3, 4)]


def test_modules_get_their_paths(cuda):
    assert cuda.call(name_modules, cuda.device) == [["direct"], ["first"], ["first", "late"], ["threaded"]]


def read_stacks(device):
    import asyncio

    import torch

    expected = {}

    def allocate():
        size, frames, frame = 1000 + len(expected), [], sys._getframe(1)
        while frame:
            frames.append(f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}")
            frame = frame.f_back
        expected[size] = [text for text in reversed(frames) if "<frozen" not in text]
        torch.empty(size, dtype=torch.uint8, device=device)

    def generator():
        yield allocate()

    async def coroutine():
        await asyncio.sleep(0)
        allocate()

    def recurse(depth):
        return recurse(depth - 1) if depth else torch.empty(77, dtype=torch.uint8, device=device)

    with gpuviz.record() as session:
        for index in range(2000):  # code objects die, and their addresses are reused
            exec(compile("\n" * (index % 300) + "allocate(\n)", f'é"𝔘<{index % 7}>.py', "exec"), {"allocate": allocate})
        list(generator())
        asyncio.run(coroutine())
        recurse(600)
    for row in session.allocations().to_pylist():
        if row["requested"] != 77:
            assert row["stack"].splitlines()[:-1] == expected.pop(row["requested"])
    assert not expected
    return rows_of(session, 77)[0]["stack"].splitlines()


def test_stacks_equal_the_interpreters(cuda):
    deep = cuda.call(read_stacks, cuda.device)
    assert len(deep) == 256 and "in <module>" in deep[0] and "..." in deep[127] and "in recurse" in deep[-1]


def run_cells():
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    for cell in [
        "import torch, gpuviz\ndef make(n):\n    return torch.empty(n, dtype=torch.uint8)",
        "session = gpuviz.record()\na = torch.empty(101, dtype=torch.uint8)",
        "\n# moved down\nb = torch.empty(102, dtype=torch.uint8)",
        "c = make(103)",
        "def make(n):\n    return torch.empty(n, dtype=torch.uint8)  # edited",
        "with gpuviz.mark('<b>warm-up'):\n    d = make(104)",
        "session.stop()",
    ]:
        shell.run_cell(cell, store_history=True).raise_error()
    session = gpuviz.open("last")
    assert [mark["name"] for mark in session.report()["processes"][0]["marks"]] == ["<b>warm-up"]
    notes = session._run.traces[0].notes
    assert [span.name for span in notes.ranges.values() if span.kind == "cell"] == [2, 3, 4, 5, 6, 7]
    assert "def make" in notes.cells[1].source and notes.cells[4].source == "c = make(103)"
    assert "# edited" in report_text(session)
    return [[row[key] for key in ("requested", "file", "line", "cell")] for row in session.allocations().to_pylist()]


def test_notebook_cells(cpu):
    assert cpu.call(run_cells) == [
        [101, "cell [2]", 2, 2],
        [102, "cell [3]", 3, 3],
        [103, "cell [1]", 3, 4],
        [104, "cell [5]", 2, 6],
    ]


def call_a_library():
    import importlib
    import pathlib

    folder = pathlib.Path("site-packages").absolute()
    folder.mkdir()
    (folder / "trainer.py").write_text("import torch\ndef train():\n    return torch.ones(5)\n")
    sys.path.append(str(folder))
    trainer = importlib.import_module("trainer")
    with gpuviz.record() as session:
        line = next_line()
        kept = trainer.train()
    assert session.allocations().select(["file", "line"]).to_pylist() == [{"file": __file__, "line": line}]
    return report_text(session), line, kept.numel()


def test_an_owner_shows_the_users_line_and_the_librarys(cpu):
    text, line, _ = cpu.call(call_a_library)
    assert f"test_owners.py:{line} › trainer.py:3" in text
