import re

import pytest
import traces
from lab import Notebook, Server
from playwright.sync_api import expect
from processes import Python
from screen import EVIL, Screen, chromium

import gpuviz
from gpuviz.session.tables.rows import CellRow, FrameRow, ModuleRow, Range, SourceRow

expect.set_options(timeout=30_000)

TRAINING = """
import gpuviz, models
with gpuviz.record("a.gpuviz"):
    step = models.training_step("language", 32)[0]
    for _ in range(4):
        step(8)
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def server(tmp_path_factory, built_tracker):
    with Server(tmp_path_factory.mktemp("lab")) as started:
        yield started


@pytest.fixture
def notebook(browser, server):
    """Opens a new notebook of cells. At the end nothing may have failed in the page or left the machine."""
    opened = []

    def make(cells, python=None, **options):
        environment = python.environment if python else {"CUDA_VISIBLE_DEVICES": ""}
        opened.append(
            Notebook(browser, server, server.add_notebook(cells, environment | {"OMP_NUM_THREADS": "1"}), **options)
        )
        return opened[-1]

    yield make
    for one in opened:
        problems = one.errors + one.outside + re.findall(r"\w*Warning.*", one.stderr())
        one.close()
        assert not problems
    assert "BokehUserWarning" not in (server.folder / "log").read_text()


@pytest.fixture
def visit(browser):
    """Opens a page or a dashboard, on the same terms."""
    opened = []

    def make(url, size=(1280, 900)):
        opened.append(Screen(browser, "/".join(url.split("/")[:3]), size))
        opened[-1].page.goto(url)
        return opened[-1]

    yield make
    for one in opened:
        one.close()
        assert not one.errors + one.outside


@pytest.fixture(scope="session")
def trained(tmp_path_factory, built_tracker):
    """A few steps of a small language model on the CPU, with shapes."""
    folder = tmp_path_factory.mktemp("trained")
    Python(folder, {"CUDA_VISIBLE_DEVICES": ""}, device="cpu").run("-c", TRAINING)
    return gpuviz.open(folder / "a.gpuviz")


@pytest.fixture
def evil(tmp_path, monkeypatch):
    """A session in which everything is named like HTML."""
    rows = [Range(1, "mark", EVIL, traces.START, None), Range(2, "cell", 1, traces.START, None), CellRow(1, EVIL)]
    for n in range(1, traces.OWNERS + 1):
        rows += [FrameRow(n, f"/{EVIL[10:]}.py", n, EVIL), ModuleRow(n, EVIL), SourceRow(n, EVIL)]
    monkeypatch.setattr(traces, "names", lambda names=traces.names: names() + rows)
    traces.write(tmp_path / "evil.gpuviz", traces.random_rows(0, 3000))
    return gpuviz.open(tmp_path / "evil.gpuviz")
