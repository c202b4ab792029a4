"""The card under a cell that ran out of memory, in a real IPython shell."""

import html
import re

import pytest
from oom_cells import CASES, IMPORTS, TRAIN
from processes import ROOT

from gpuviz import api
from gpuviz.analysis.memory.findings import memory_findings
from gpuviz.analysis.report.card import oom_card
from gpuviz.analysis.report.card.steps import steps_of


class Shell:
    def __init__(self):
        from IPython.core.interactiveshell import InteractiveShell

        self.shell = InteractiveShell.instance()

    def run(self, cell, *, fails=False):
        from IPython.utils.capture import capture_output

        with capture_output() as printed:
            assert self.shell.run_cell(cell, store_history=True).success != fails, cell + printed.stdout
        self.cards = [each.data for each in printed.outputs if "gv-card" in each.data.get("text/html", "")]
        assert "gpuviz:" not in printed.stderr, printed.stderr
        return printed.stdout

    def steps(self, cell):
        """Runs a cell that fails. Returns each step of its card, as whether to run it and its lines."""
        self.run(cell, fails=True)
        (self.card,) = self.cards
        found = re.findall(r'<li>.*?"gv-action">(\w+).*?<code.*?>(.*?)</code>', self.card["text/html"], re.DOTALL)
        return [(action == "Run", html.unescape(code)) for action, code in found]


def follow_the_card(name):
    import traceback

    shell, cell = Shell(), TRAIN
    shell.run(f"{IMPORTS}\nimport gpuviz\nsession = gpuviz.record()")
    shell.run(CASES[name].set_up)
    steps = shell.steps(cell)
    failed_at = traceback.extract_tb(shell.shell.last_execution_result.error_in_exec.__traceback__)[1].line
    assert CASES[name].fails_in in failed_at, failed_at
    for is_to_run, code in steps:
        assert is_to_run, shell.card["text/plain"]
        shell.run(code)
    assert shell.run(cell) == "trained\n", shell.card["text/plain"]
    return [code for _, code in steps], shell.card["text/plain"]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "python", [pytest.param("fake_gpus", marks=pytest.mark.release), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_a_hugging_face_model_trains_once_the_steps_are_taken(request, python, name):
    steps, text = request.getfixturevalue(python).call(follow_the_card, name)
    assert steps[0].endswith("%gpuviz release") and len(text.splitlines()) <= 12
    assert steps[0].startswith("del out") == (name != "forward")


SMALL = """import torch
%load_ext gpuviz
torch.cuda.set_per_process_memory_fraction(400 * 2**20 / torch.cuda.mem_get_info()[1])
def new(mebibytes): return torch.empty(mebibytes << 18, device="cuda")
globals()["<img src=x>$a$"] = new(2)
forgotten, table = new(150), new(50)
"""


def with_no_recording():
    import torch

    shell = Shell()
    shell.run(SMALL)
    cell = "%%time\nfirst = new(100)\nif not table.ndim: table = None\nsecond = new(120)"
    steps, card = shell.steps(cell), shell.card
    released = shell.run("%gpuviz release")
    for is_to_run, code in steps:
        shell.run(code * is_to_run)
    assert torch.cuda.memory_allocated() == 52 << 20
    shell.run(cell)
    shell.run("1 / 0", fails=True)
    assert not shell.cards
    shell.run("import gpuviz\nwith gpuviz.record():\n    new(1000)", fails=True)
    assert len(shell.cards) == 1
    shell.run("%unload_ext gpuviz")
    shell.run("new(1000)", fails=True)
    assert not shell.cards
    return steps, card, released


def test_loading_the_extension_is_enough(cuda):
    steps, card, released = cuda.call(with_no_recording)
    assert steps == [[True, "del first\n%gpuviz release"], [True, "del forgotten"], [False, "%%gpuviz measure"]]
    text = card["text/plain"]
    assert text.startswith(
        "Out of memory in cell [2]: it tried to allocate 120 MiB more, with 302 MiB of 400 MiB in use."
    )
    assert "Frees the 100 MiB that the failed step left" in text and "Frees 150 MiB, if you no longer need it" in text
    assert "<img" not in card["text/html"] and "&lt;img src=x&gt;<span>$</span>a" in card["text/html"]
    assert "302 MiB is still held: 150 MiB by forgotten; 100 MiB by first; 50 MiB by table." in released


def with_half_made_state():
    shell = Shell()
    shell.run(SMALL + "weights = [new(30).requires_grad_() for _ in range(2)]\nadam = torch.optim.Adam(weights)")
    cell = "for weight in weights: weight.grad = torch.empty_like(weight)\nadam.step()"
    steps = shell.steps(cell)
    shell.run(steps[0][1] + "\ndel forgotten, table")
    shell.run(cell)
    return steps[0][1]


def test_an_optimizer_that_was_making_its_state_can_step_afterwards(cuda):
    assert cuda.call(with_half_made_state) == "adam.zero_grad()\nadam.state.clear()\n%gpuviz release"


CELL = {"assigns": {"out": 3, "size": 1}, "reads": ["batch_size", "out", "size"], "model": "net", "optimizer": "adam"}


@pytest.mark.parametrize(
    ("line", "changes", "action", "expected"),
    [
        ("batch_size = 4", {}, "Run", None),
        ("batch_size = 4", {"reads": []}, "Edit", None),
        ("batch_size = 4", {"assigns": {"batch_size": 2}}, "Edit", None),
        ("del old", {}, "Run", None),
        ("del out  # as the last line of the loop at line 1", {}, "Edit", None),
        ("del old  # after its last use, at line 4, in train()", {}, "Edit", None),
        ("model.gradient_checkpointing_enable()", {}, "Run", "net.gradient_checkpointing_enable()"),
        ("model.gradient_checkpointing_enable()", {"assigns": {"net": 1}}, "Edit", None),
        ("fused=True  # in the optimizer's arguments", {"optimizer": None}, "Edit", None),
        ("per_device_train_batch_size=4", {}, "Edit", None),
    ],
)
def test_a_line_is_offered_to_run_only_where_that_works(line, changes, action, expected):
    (step,) = steps_of({"sentence": "It fits.", "lines": [line]}, CELL | changes)
    assert (step.action, step.lines) == (action, [expected or line])


def test_a_scripts_code_and_its_shells_line_are_copied_apart():
    lines = ["batch_size = 4", "export PYTORCH_ALLOC_CONF=expandable_segments:True"]
    assert [step.lines for step in steps_of({"sentence": "It fits.", "lines": lines}, None)] == [lines[:1], lines[1:]]


def test_an_oom_that_was_survived_has_a_card_with_nothing_to_clear_up():
    with api.run_of(api.open(ROOT / "notebooks/gpt2-h100.gpuviz")).reading() as run:
        (card,) = (oom_card.of_finding(run, each) for each in memory_findings(run) if oom_card.has_card(each))
    assert card.is_hint and "survived" in card.title and card.capacity == 24 << 30
    assert [step.lines[0] for step in card.steps] == ["batch_size = batch_size // 2"]
