"""The live widget outside JupyterLab's usual set-up: on Colab's versions, in VS Code's widget manager, and in Firefox.

Neither Colab's own page nor VS Code itself is run.
"""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest
from lab import NOTEBOOK, Notebook, Server
from packaging.requirements import Requirement
from playwright.sync_api import expect
from processes import ROOT, missing, wait_until
from screen import Screen

COLAB = ROOT / "tests/support/colab.txt"
START = "import os, time, torch\n%load_ext gpuviz\n%gpuviz --cpu\n"
WORK = """
weights = torch.empty(100 << 20, dtype=torch.uint8)
while not os.path.exists("stop"):
    batch = torch.empty(10 << 20, dtype=torch.uint8)
    time.sleep(0.1)
    del batch
"""
DEEP_SEARCH = """
const all = (root) => [...root.querySelectorAll("*")].flatMap((e) => e.shadowRoot ? [e, ...all(e.shadowRoot)] : [e])
const find = (selector, text) => all(document).find((e) => e.matches(selector) && e.textContent.includes(text))
"""


def test_every_dependency_admits_colabs_version():
    shipped = dict(line.split("==") for line in COLAB.read_text().splitlines() if not line.startswith("#"))
    needed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    admitted = {each.name: each.name in shipped and shipped[each.name] in each.specifier for each in needed}
    assert [name for name, fits in admitted.items() if not fits] == ["nvidia-ml-py"]  # Colab does not have it.


def works_while_the_cell_runs(page, folder):
    """The view moves, a tab and a zoom work, and the saved picture stays hidden."""
    expect(page.widget()).to_contain_text("110 MiB peak", timeout=240_000)  # The tracker may have to be built.
    first = wait_until(lambda: page.column("timeline-columns", "x"))[-1]
    wait_until(lambda: page.column("timeline-columns", "x")[-1] > first + 1)
    expect(page.widget().locator(".owner").first).to_contain_text("100 MiB")
    expect(page.widget().locator(".owner").first).to_contain_text("cell [1]")
    page.drag("timeline", 0.4, 0.6)
    wait_until(lambda: json.loads(page.model("timeline-frame", "m.data.json[0]"))["zoomed"])
    page.press("Findings")
    expect(page.widget().get_by_text("Nothing to report")).to_be_visible()
    expect(page.page.locator(".gpuviz-picture")).to_have_count(1)
    expect(page.page.locator(".gpuviz-picture")).to_be_hidden()
    assert not page.page.evaluate("window.finished")
    (folder / "stop").touch()
    page.page.wait_for_function("window.finished")


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.release
@pytest.mark.timeout(2400)
def test_on_colabs_versions_installing_changes_none_of_them(browser, tmp_path, monkeypatch):
    if not (uv := shutil.which("uv")):
        missing("uv")
    python = tmp_path / "env/bin/python"
    run(uv, "venv", "--seed", "--python", "3.13", "env", cwd=tmp_path)
    run(uv, "pip", "install", "--python", python, "--requirement", COLAB, cwd=tmp_path)
    before = set(run(python, "-m", "pip", "freeze", cwd=tmp_path).splitlines())
    run(python, "-m", "pip", "install", ROOT, cwd=tmp_path)
    after = set(run(python, "-m", "pip", "freeze", cwd=tmp_path).splitlines())
    assert before <= after and {line.split("==")[0].split()[0] for line in after - before} == {"gpuviz", "nvidia-ml-py"}
    # JupyterLab stands in for Colab's page, which cannot be run outside Google.
    run(uv, "pip", "install", "--python", python, "--constraint", COLAB, "jupyterlab", cwd=tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    with Server(tmp_path, python=python) as server:
        page = Notebook(browser, server, server.add_notebook([START + WORK], {"CUDA_VISIBLE_DEVICES": ""}))
        page.start(0)
        works_while_the_cell_runs(page, server.root)
        assert page.errors + page.outside == [] and "Warning" not in page.stderr()
        page.close()


def from_npm(package, file, folder):
    if not shutil.which("npm"):
        missing("npm")
    with tarfile.open(folder / run("npm", "pack", "--silent", package, cwd=folder).strip()) as archive:
        return archive.extractfile(f"package/{file}").read().decode()


@pytest.mark.release
def test_through_vs_codes_widget_manager(browser, tmp_path, built_tracker):
    scripts = {
        "manager": from_npm("@vscode/jupyter-ipywidgets8@1", "dist/ipywidgets.js", tmp_path),
        "requirejs": from_npm("requirejs@2", "require.js", tmp_path),
        "anywidget": Path(sys.prefix, "share/jupyter/nbextensions/anywidget/index.js").read_text(),
    }
    with Server(tmp_path) as server:
        kernel = server.add_notebook([], {"CUDA_VISIBLE_DEVICES": ""}).removesuffix(".ipynb")
        page = Screen(browser, server.url)
        page.SELECTOR = Notebook.SELECTOR
        page.page.goto(f"{server.url}lab?token={server.token}")
        page.page.wait_for_selector(".jp-Launcher")
        page.page.evaluate((ROOT / "tests/support/vscode_host.js").read_text(), scripts | {"kernelName": kernel})
        page.page.evaluate("(code) => runCell(code)", START + WORK)
        works_while_the_cell_runs(page, server.root)
        expect(page.widget().get_by_text("110 MiB").first).to_have_css("color", "rgb(204, 204, 204)")
        assert page.errors + page.outside == []
        page.close()


@pytest.mark.release
def test_in_firefox(tmp_path, built_tracker):
    """Playwright cannot drive a stock Firefox, so this uses Selenium."""
    program, driver = shutil.which("firefox") or shutil.which("firefox-esr"), shutil.which("geckodriver")
    if not (program and driver and importlib.util.find_spec("selenium")):
        missing("Firefox, geckodriver and selenium")
    from selenium import webdriver

    options = webdriver.FirefoxOptions()
    options.binary_location = str(Path(program).resolve())
    for argument in ("-headless", "--width=1280", "--height=1200"):
        options.add_argument(argument)
    # Firefox's own background requests go to a proxy of ours that never answers.
    with socket.create_server(("127.0.0.1", 0)) as sink, Server(tmp_path) as server:
        for name, value in {"type": 1, "socks": "127.0.0.1", "socks_port": sink.getsockname()[1]}.items():
            options.set_preference(f"network.proxy.{name}", value)
        with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as firefox:
            drive_firefox(firefox, server)


def drive_firefox(firefox, server):
    from selenium.webdriver import ActionChains

    def evaluate(expression):
        return firefox.execute_script(f"{DEEP_SEARCH}\nreturn {expression}")

    def frame():
        source = "document.querySelector('.gpuviz-drawn')?.gpuvizDocument?.get_model_by_name('timeline-frame')"
        return json.loads(evaluate(f"{source}?.data.json[0]") or "{}")

    name = server.add_notebook([START + WORK], {"CUDA_VISIBLE_DEVICES": ""})
    firefox.get(f"{server.url}lab/tree/{name}?token={server.token}")
    wait_until(
        lambda: evaluate(f"window.jupyterapp && {NOTEBOOK}?.sessionContext?.session?.kernel?.status") == "idle", 90
    )
    evaluate("void jupyterapp.commands.execute('notebook:run-cell')")
    wait_until(lambda: evaluate("find('.status', '110 MiB peak')"), 90)
    first = wait_until(lambda: frame().get("end"))
    wait_until(lambda: frame()["end"] > first + 1)
    ActionChains(firefox).click(wait_until(lambda: evaluate("find('.owner', '100 MiB')"))).perform()
    wait_until(lambda: evaluate("find('h4', 'Allocated at')"))
    plot = evaluate("find('.bk-events', '')")
    ActionChains(firefox).click_and_hold(plot).move_by_offset(40, 0).move_by_offset(40, 0).release().perform()
    wait_until(lambda: frame()["zoomed"])
    ActionChains(firefox).send_keys("\ue011").perform()  # Home
    wait_until(lambda: not frame()["zoomed"])
    assert evaluate("document.querySelector('.gpuviz-picture').checkVisibility()") is False
    assert evaluate(f"{NOTEBOOK}.sessionContext.session.kernel.status") == "busy"
    (server.root / "stop").touch()
