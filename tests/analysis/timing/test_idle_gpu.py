"""The `waits` and `pageable` hints, the fixes that they offer, and what is left of their rows after trimming."""

import numpy as np
import pytest
import traces
from traces import MIB, START

import gpuviz
from gpuviz.analysis.report import text
from gpuviz.analysis.timing.idle import rewriting
from gpuviz.core import Action
from gpuviz.session.file.writer import Writer
from gpuviz.session.tables.model_rows import LoaderRow
from gpuviz.session.tables.rows import Range, SourceRow
from gpuviz.session.tables.step_rows import Fetch, Step
from gpuviz.session.tables.transfers import MOST_SUMS, TO_DEVICE, TO_HOST, WAIT, Transfer, Utilisation, summed

MS = 1_000_000
STEP = 50 * MS
LOGGING, COPYING = 4, 8  # Lines of the job, and their owners.
TEXT = {LOGGING: "norms[name] = p.grad.norm().item()", COPYING: "x = x.to(device)"}


def items(count, blocked, line=LOGGING, in_background=0):
    return [
        (line, TO_HOST, 1, in_background, count, 4 * count, 0),
        (line, WAIT, None, in_background, count, 0, blocked),
    ]


def copy(size, blocked, kind=TO_DEVICE, pinned=0):
    return [(COPYING, kind, pinned, 0, 1, size, blocked), (COPYING, WAIT, None, 0, 1, 0, 0)]


def step_notes(number, calls, percent, *, others=0, passes=1):
    start, end = START + number * STEP, START + (number + 1) * STEP
    notes = [Step(end, end - MS, passes, sum(call[-1] for call in calls))]
    notes += [Transfer(end - 2 * MS, start + MS, *call) for call in calls]
    return notes if percent is None else [*notes, Utilisation(end, start, 0, percent, others)]


def start_file(path, **options):
    writer = Writer(path, traces.header(), **options)
    events = traces.as_events([(1, Action.SEGMENT_ALLOC, 100 * MIB, 64 * MIB, 0)])
    writer.notes([*traces.names(), *(SourceRow(*each) for each in TEXT.items())])
    writer.checkpoint(0, events[:0], START)
    writer.events(events)
    return writer


@pytest.fixture
def hints(tmp_path):
    def of(calls, percent, *, more=(), steps=30, **facts):
        """`calls` are those of each step, or a function from a step's number to them."""
        writer = start_file(tmp_path / "a.gpuviz", overwrite=True)
        for number in range(steps):
            writer.notes(step_notes(number, calls(number) if callable(calls) else calls, percent, **facts))
        writer.notes(more)
        writer.close(START + steps * STEP)
        findings = gpuviz.open(writer.path).report()["findings"]
        return [each for each in findings if each["kind"] == "slow_step"]

    return of


def test_many_waits_on_an_idle_gpu_name_their_line_and_rewrite_it(hints):
    (hint,) = hints([*items(440, 14 * MS), *copy(1000, MS)], 67)
    assert (hint["cause"], hint["site"]["line"], hint["severity"]) == ("waits", LOGGING, "hint")
    assert hint["message"].startswith(
        "The GPU is idle for 33% of each step (50 ms on average): the host waits for the GPU 440 times a step "
        "at job.py:4, and is blocked there for 14 ms."
    )
    assert "  norms[name] = p.grad.norm().detach()" in hint["notes"] and "shared" not in str(hint)


def test_a_line_that_cannot_be_rewritten_is_first_told_to_drop_its_loop_over_rows(hints):
    (hint,) = hints(items(2048, 17 * MS), 16, more=[SourceRow(LOGGING, "if user in top[user]:")])
    assert hint["notes"][0].endswith("work on the whole tensor at once, or loop over its .tolist().")
    assert hint["notes"][1].startswith("Otherwise, use torch.where")


def test_a_pageable_copy_is_told_to_pin_where_the_batch_is_made(hints):
    (hint,) = hints(copy(150 * MIB, 30 * MS), 57)
    assert (hint["cause"], hint["site"]["line"]) == ("pageable", COPYING) and "copies 150 MiB a step to the GPU" in str(
        hint
    )
    assert {"  tensor = tensor.pin_memory()", "  x = x.to(device, non_blocking=True)"} <= set(hint["notes"])
    fetches = [Fetch(START + n * STEP + MS, START + n * STEP, 1) for n in range(30)]
    (hint,) = hints(copy(150 * MIB, 30 * MS), 57, more=[LoaderRow(1, 256, 4, False), *fetches])
    assert "  DataLoader(..., pin_memory=True)" in hint["notes"]
    (hint,) = hints(copy(150 * MIB, 30 * MS, TO_HOST), 57)
    assert (
        "from the GPU to pageable" in hint["message"] and "  buffer.copy_(tensor, non_blocking=True)" in hint["notes"]
    )


@pytest.mark.parametrize(
    ("calls", "percent", "facts"),
    [
        pytest.param(items(1, 30 * MS), 40, {}, id="one item"),
        pytest.param(items(16, 30 * MS), 40, {"passes": 16}, id="one item for each accumulated batch"),
        pytest.param(items(440, 45 * MS), 97, {}, id="busy"),
        pytest.param(items(440, 45 * MS), 97, {"others": 2}, id="busy and shared"),
        pytest.param(items(440, 45 * MS), None, {}, id="no utilisation"),
        pytest.param(items(20, MS), 20, {}, id="launch-bound, so the waits are short"),
        pytest.param(items(440, 30 * MS, in_background=1), 50, {}, id="another thread"),
        pytest.param(items(440, 30 * MS), 50, {"steps": 4}, id="too few steps"),
        pytest.param(lambda n: items(9000, 45 * MS) if n % 5 == 0 else [], 50, {}, id="now and then"),
        pytest.param(copy(150 * MIB, 30 * MS), 96, {}, id="a copy that kernels hide"),
        pytest.param(copy(2 * MIB, 30 * MS), 60, {}, id="a small copy that waits for kernels"),
        pytest.param(copy(150 * MIB, 30 * MS, pinned=1), 60, {}, id="pinned"),
        pytest.param(copy(150 * MIB, 30 * MS, pinned=None), 60, {}, id="not known to be pageable"),
    ],
)
def test_there_is_no_hint_where_a_fix_would_not_help(hints, calls, percent, facts):
    assert hints(calls, percent, **facts) == []


def test_idle_time_inside_a_dataloader_is_not_charged_to_a_line(hints):
    fetches = [Fetch(START + n * STEP + 20 * MS, START + n * STEP, 1) for n in range(30)]
    found = hints(items(440, 14 * MS), 60, more=[LoaderRow(1, 256, 4, False), *fetches])
    assert "waits" not in [each["cause"] for each in found]


def test_a_shared_gpu_that_reads_as_idle_is_said_to_be_shared(hints):
    (hint,) = hints(items(440, 14 * MS), 50, others=2)
    assert "shared with 2 other processes" in hint["notes"][-1]


def test_the_steps_tab_and_the_report_give_utilisation_and_sharing(hints, tmp_path):
    from screen import frame_of

    from gpuviz.api import run_of
    from gpuviz.views.screen import Screen

    hints([*items(440, 14 * MS), *copy(3 * MIB, 2 * MS), *items(1, 1000, line=12)], 50, others=2)
    session = gpuviz.open(tmp_path / "a.gpuviz")
    (screen := Screen(run_of(session))).draw(everything=True)
    activity = frame_of(screen, "steps")["activity"]
    assert (activity["busy"], activity["others"]) == (0.5, 2)
    lines = [(line["place"], line["blocked"], line["waits"], line["pageable"]) for line in activity["lines"]]
    assert lines == [("job.py:4", 0.014, 440, 0), ("job.py:8", 0.002, 1, 3 * MIB)]
    assert "busy for 50% of the last 29 steps" in text.render(run_of(session), session.report())
    assert session.steps().to_pylist()[-1].items() >= {"blocked": 16 * MS + 1000, "gpu_busy": 0.5}.items()


def test_a_later_cell_with_the_fix_ends_the_hint(hints):
    cell = Range(1, "cell", 2, START + 20 * STEP + 1, None)
    assert hints(lambda n: items(440, 14 * MS), 50, more=[cell])
    assert not hints(lambda n: items(440, 14 * MS) if n < 20 else [], 50, more=[cell])


def test_trimming_bounds_the_file_and_keeps_each_lines_totals(tmp_path):
    writer, steps, noise = start_file(tmp_path / "a.gpuviz", max_disk=200_000), 4000, np.random.default_rng(0)
    blocked = noise.integers(10 * MS, 20 * MS, steps).tolist()
    for number in range(steps):
        writer.notes(step_notes(number, items(440, blocked[number]), 60))
        writer.end_chunk_if_full(START + (number + 1) * STEP)
        if writer.over_limit:
            writer.trim()
    writer.close(START + steps * STEP)
    session = gpuviz.open(writer.path)
    rows = [row for row in session.transfers().to_pylist() if row["kind"] == "wait"]
    assert writer.path.stat().st_size <= 200_000 and rows[-1]["step"] is None
    assert sum(row["calls"] for row in rows) == 440 * steps and sum(row["blocked"] for row in rows) == sum(blocked)
    assert all(row["blocked"] == blocked[row["step"]] for row in rows[:-1]) and rows[-2]["step"] == steps - 1
    assert [each["cause"] for each in session.report()["findings"]] == ["waits"]


def test_past_the_limit_the_least_blocked_rows_lose_only_their_owner():
    rows = summed([Transfer(9, 1, owner, WAIT, None, 0, 2, 0, owner) for owner in range(1, MOST_SUMS + 4)])
    assert len(rows) == MOST_SUMS + 1 and Transfer(9, 1, 0, WAIT, None, 0, 6, 0, 1 + 2 + 3) in rows


@pytest.mark.parametrize(
    ("line", "rewritten"),
    [
        ("total += loss.mean().item() * n  # é", "total += loss.mean().detach() * n  # é"),
        ("é = [x.item() for x in row]", "é = [x.detach().clone() for x in row]"),
        ("log.append((a.sum().item(), (a - b).item()))", "log.append((a.sum().detach(), (a - b).detach()))"),
        ("stats[name] = out['loss'].item()", "stats[name] = out['loss'].detach().clone()"),
        ("token = best[t, b].item()", None),
        ("tokens.append(best[t].item())", None),
        ("score = row.max().item()", None),
        ("low, high = row.min().item(), row.max().item()", None),
        ("if loss.item() > 1: break", None),
        ("writer.add_scalar(name, p.norm().item())", None),
        ("name = names[index.item()]", None),
        ("text = f'{loss.item()}'", None),
        ("text = '%f' % loss.item()", None),
        ("big = loss.item() > 1", None),
        ("log.append(names[index.item()])", None),
        ("log.append(f'{loss.item()}')", None),
        ("log.append('%f' % loss.item())", None),
        ("log.append(loss.item() > 1)", None),
        ("norm=p.norm().item(),", None),
        ("log = [p.norm().item()", None),
        (None, None),
    ],
)
def test_only_an_item_that_is_stored_becomes_a_tensor(line, rewritten):
    assert rewriting.without_items(line) == rewritten


@pytest.mark.parametrize(
    ("line", "rewritten"),
    [
        ("x, y = x.cuda(), y.to('cuda')", "x, y = x.cuda(non_blocking=True), y.to('cuda', non_blocking=True)"),
        ("x = x.to((device),).to(torch.float16)", "x = x.to((device),non_blocking=True).to(torch.float16)"),
        ("x = x.to(device, non_blocking=False)", None),
        ("x = x.to('cpu')", None),
    ],
)
def test_only_a_copy_to_a_gpu_becomes_non_blocking(line, rewritten):
    assert rewriting.non_blocking(line) == rewritten


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("log = [p.norm().item() for p in weights]", "log"),
        ("self.norms.append(p.norm().item())", "self.norms"),
        ("rows.append((name, p.norm().item()))", None),
        ("stats[name] = p.norm().item()", None),
    ],
)
def test_the_hint_reads_the_users_own_list_only_if_it_is_flat(line, name):
    assert rewriting.flat_list_in(line) == name
