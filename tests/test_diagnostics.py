"""A failure inside gpuviz is stopped, told in one line, and can be diagnosed afterwards."""

import logging
import re
import time
import types
from pathlib import Path

from gpuviz.capture.patches import Patches
from gpuviz.diagnostics import boundary, optional
from gpuviz.errors import GpuvizError
from gpuviz.paths import logs_folder
from gpuviz.throttle import Throttle


def test_the_notice_names_the_file_that_has_the_traceback(capsys, caplog):
    with caplog.at_level(logging.DEBUG), boundary("nothing is drawn"):
        {}["missing"]
    found = re.fullmatch(
        r"gpuviz: nothing is drawn: KeyError: 'missing' \(traceback in (.*)\)\n", capsys.readouterr().err
    )
    assert '{}["missing"]' in Path(found[1]).read_text()


def test_an_expected_error_and_an_optional_step_write_no_log(capsys):
    with boundary("not recorded"):
        raise GpuvizError("no compiler")
    with optional("a guess"):
        raise ValueError
    assert capsys.readouterr().err == "gpuviz: not recorded: no compiler\n" and not logs_folder().exists()


def test_debugging_shows_everything_even_with_nowhere_to_write(capsys, monkeypatch):
    monkeypatch.setenv("GPUVIZ_DIR", "/proc/nowhere")
    with boundary("lost"):
        raise ValueError("first")
    assert capsys.readouterr().err == "gpuviz: lost: ValueError: first (GPUVIZ_DEBUG=1 shows the traceback)\n"
    monkeypatch.setenv("GPUVIZ_DEBUG", "1")
    with optional("a guess"):
        raise ValueError("second")
    assert re.search(r"a guess failed\nTraceback.*ValueError: second", capsys.readouterr().err, re.DOTALL)


def test_a_function_that_cannot_be_wrapped_is_logged():
    Patches().wrap(types.ModuleType("c10d"), "moved", print)
    Patches().wrap(int, "bit_length", print)
    (log,) = logs_folder().iterdir()
    assert "cannot wrap 'moved'" in log.read_text() and "cannot wrap 'bit_length'" in log.read_text()


def break_the_oom_finding():
    from truth import empty

    import gpuviz
    from gpuviz.recording.job_log import oom_log

    oom_log.memory_findings = None
    try:
        with gpuviz.record():
            empty(10**13)
    except Exception as error:
        return type(error).__name__


def test_a_failure_to_explain_an_oom_is_told_and_leaves_the_jobs_error_alone(fake_gpus):
    assert fake_gpus.call(break_the_oom_finding) == "OutOfMemoryError"
    assert re.search(r"could not be explained: TypeError.*traceback in", fake_gpus.notices[0])


def test_a_throttle_spaces_work_by_its_cost():
    cost = iter([0, 1, 0, 100])
    throttle = Throttle(0.01, shortest=80, max_growth=1.5, cost_clock=lambda: next(cost))
    for interval in (100, 150):
        with throttle.running():
            pass
        assert throttle.interval == interval and not throttle.due and throttle.last_run <= time.monotonic()
