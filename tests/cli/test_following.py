"""`gpuviz report --follow`."""

import traces
from processes import Python
from rich.console import Console

import gpuviz
from gpuviz.cli import following
from gpuviz.core import Action
from gpuviz.session.tables.rows import ModuleRow

JOB = """
import gpuviz, pathlib, time, torch
kept = []
with gpuviz.record("run"):
    while not pathlib.Path("stop").exists():
        kept.append(torch.ones(1000, 16))
        gpuviz.step()
        time.sleep(0.05)
"""


def test_in_a_pipe_it_waits_for_the_job_prints_plain_lines_and_ends_with_the_report(cpu):
    with cpu.start("-m", "gpuviz", "report", "run", "--follow", "--fail-on", "leak") as viewer, cpu.start("-c", JOB):
        try:
            seen = ""
            while "leak: " not in seen or "state running, device cpu, allocated " not in seen:
                assert (line := viewer.stdout.readline())
                seen += line
        finally:
            (cpu.folder / "stop").touch()
        rest = viewer.communicate(timeout=60)[0]
    assert viewer.returncode == 1 and "\x1b" not in seen + rest and "Largest owners" in rest
    assert seen.count("leak: ") == rest.count("leak: ") == 1


def test_in_a_terminal_it_shows_ranks_owners_and_findings_with_names_as_text(tmp_path, monkeypatch):
    named = [ModuleRow(n, "[red]x\x1b[2J") for n in range(1, traces.OWNERS + 1)]
    monkeypatch.setattr(traces, "names", lambda names=traces.names: names() + named)
    for rank in range(2):
        rows = [*traces.random_rows(rank, 200), *[(10**6, Action.OOM, 0, 1 << 30, 2)] * rank]
        traces.write(tmp_path / f"{rank}.gpuviz", rows, rank=rank)
    run, console = gpuviz.open(tmp_path)._run, Console(record=True, width=200)
    console.print(following._screen(run, next(following._moments(run, 8))))
    shown = console.export_text()
    assert shown.count("finished  cuda:0") == 2 and "[red]x\\x1b[2J" in shown and "oom: Rank 1" in shown
    assert "step time" in Python(tmp_path, {}).run("-m", "gpuviz", "report", ".", "--follow", FORCE_COLOR="1")
