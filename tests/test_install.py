"""The wheel, the sdist and a git URL each install into a clean environment outside the checkout, and work there."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import standin
from lab import Notebook, Server
from playwright.sync_api import expect
from processes import ROOT, missing, wait_until
from screen import chromium

pytestmark = pytest.mark.timeout(1500)
TORCH = os.environ.get("GPUVIZ_TEST_TORCH", "torch==2.13.0")  # any build will do, one for the CPU too
JOB = """
import torch
model, kept = torch.nn.Linear(256, 256), []
optimizer = torch.optim.Adam(model.parameters())
for _ in range(10):
    model(torch.ones(8, 256)).sum().backward()
    optimizer.step()
    kept.append(torch.ones(100_000))
"""
ON_A_GPU = "import torch; kept = torch.empty(3 << 20, dtype=torch.uint8, device='cuda')"
CELL = """
import os, time, torch
%load_ext gpuviz
%gpuviz --cpu
weights = torch.empty(100 << 20, dtype=torch.uint8)
while not os.path.exists("stop"):
    batch = torch.empty(10 << 20, dtype=torch.uint8)
    time.sleep(0.1)
    del batch
"""
RECORDING = ROOT / "tests/data/format-1/gpu.gpuviz"


def finish(*command, cwd, status=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CXX")} | variables
    done = subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def run(*command, cwd, **variables):
    return finish(*command, cwd=cwd, **variables).stdout


def does_the_main_job(folder):
    pip, gpuviz = folder / "env/bin/pip", folder / "env/bin/gpuviz"
    (folder / "job.py").write_text(JOB)
    run(gpuviz, "run", "--cpu", "-o", "run/", "job.py", cwd=folder)
    (leak,) = json.loads(run(gpuviz, "report", "run/", "--json", cwd=folder))["findings"]
    assert (leak["kind"], leak["site"]["line"]) == ("leak", 8)
    assert run(gpuviz, "--version", cwd=folder).split()[1] in run(pip, "show", "gpuviz", cwd=folder)
    fit = ["fit", "--capacity", "1GiB", "--most", "1", "--", "job.py", "{batch}"]
    assert "The largest batch is 1." in run(gpuviz, *fit, cwd=folder)
    run(gpuviz, "export", "run/", "page.html", cwd=folder)
    assert (folder / "page.html").stat().st_size > 500_000
    assert next(folder.glob("env/lib/*/site-packages/gpuviz/notebooks/quickstart.ipynb"))


@pytest.mark.slow
def test_a_wheel_from_the_sdist_leaves_torch_alone_and_does_the_main_job(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT, cwd=tmp_path)
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    pip = tmp_path / "env/bin/pip"
    run(pip, "install", "--no-compile", TORCH, cwd=tmp_path)
    before = run(pip, "show", "torch", cwd=tmp_path).splitlines()[1]
    run(pip, "install", "--no-compile", *tmp_path.glob("dist/*.whl"), cwd=tmp_path)
    assert run(pip, "show", "torch", cwd=tmp_path).splitlines()[1] == before
    does_the_main_job(tmp_path)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """What `make wheel` makes. GPUVIZ_TEST_DIST names a folder that has it already."""
    if made := os.environ.get("GPUVIZ_TEST_DIST"):
        return Path(made).resolve()
    if not any(map(shutil.which, ("micromamba", "mamba", "conda"))):
        missing("micromamba")
    run("make", "wheel", f"DIST={(folder := tmp_path_factory.mktemp('dist'))}", cwd=ROOT)
    return folder


@pytest.fixture(scope="module")
def borrowed(tmp_path_factory):
    """Links to this environment's packages, less gpuviz. A CUDA build of torch takes minutes to install."""
    import torch

    folder = tmp_path_factory.mktemp("borrowed")
    for entry in Path(torch.__file__).parents[1].iterdir():
        if "gpuviz" not in entry.name:
            (folder / entry.name).symlink_to(entry)
    return folder


def borrow(packages, folder):
    (next(folder.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(str(packages))


def wheel_for(python, dist):
    (wheel,) = dist.glob(f"*-{'cp311-cp311' if python == (3, 11) else 'cp312-abi3'}-manylinux_2_28_*.whl")
    return wheel


def install_with_no_compiler(python, wheel, folder):
    """Returns the variables that leave only the new environment on the PATH."""
    run(python, "-m", "venv", "env", cwd=folder)
    bare = {"PATH": str(folder / "env/bin"), "GPUVIZ_CACHE": str(folder / "cache")}
    run("pip", "install", "--no-compile", wheel, cwd=folder, **bare)
    opened = json.loads(run("gpuviz", "report", RECORDING, "--json", cwd=folder, **bare))
    here = json.loads(run(sys.executable, "-m", "gpuviz", "report", RECORDING, "--json", cwd=folder))
    assert opened["devices"] == here["devices"] != []
    return bare


@pytest.mark.release
def test_with_no_compiler_the_wheel_installs_opens_and_records(dist, borrowed, standin_library, tmp_path):
    bare = install_with_no_compiler(sys.executable, wheel_for(sys.version_info[:2], dist), tmp_path)
    borrow(borrowed, tmp_path)
    bare |= standin.environment(standin_library)
    (tmp_path / "job.py").write_text(ON_A_GPU)
    (notice,) = finish("gpuviz", "run", "--quiet", "-o", "run/", "job.py", cwd=tmp_path, **bare).stderr.splitlines()
    assert "History mode" in notice and "no C++ compiler is installed. To fix that, " in notice
    report = json.loads(run("gpuviz", "report", "run/", "--json", cwd=tmp_path, **bare))
    assert (report["mode"], report["devices"][0]["peak_allocated"]) == ("history", 3 << 20)
    fix = notice.partition("installed. ")[2].partition(". `gpuviz doctor`")[0]
    printed = run("gpuviz", "doctor", cwd=tmp_path, status=1, **bare)
    assert "no C++ compiler is installed" in printed and fix in printed and "in history mode" in printed


@pytest.mark.release
@pytest.mark.parametrize("version", ["3.12", "3.14"])
def test_one_wheel_opens_files_on_every_later_python(dist, tmp_path, version):
    python = shutil.which(f"python{version}") or missing(f"Python {version} (`make tools`)")
    install_with_no_compiler(python, wheel_for((3, 12), dist), tmp_path)


@pytest.mark.release
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_with_a_compiler_it_does_the_main_job_and_runs_the_widget(dist, borrowed, tmp_path, source):
    sources = {"wheel": wheel_for(sys.version_info[:2], dist), "sdist": next(dist.glob("*.tar.gz"))}
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    borrow(borrowed, tmp_path)
    python = tmp_path / "env/bin/python"
    run(python, "-m", "pip", "install", "--no-compile", sources.get(source, f"git+{ROOT.as_uri()}"), cwd=tmp_path)
    where = run(
        python, "-c", "import gpuviz, _gpuviz_core as core; print(gpuviz.__file__, core.__file__)", cwd=tmp_path
    )
    assert all(Path(file).is_relative_to(tmp_path) for file in where.split())
    does_the_main_job(tmp_path)
    if source == "wheel":  # It stands in for functions of the C library, and was compiled against an older one.
        run(python, "-m", "pytest", ROOT / "tests/trials/test_diversion.py", "-k", "installed", cwd=tmp_path)
    with chromium() as browser, Server(tmp_path) as server:
        notebook = server.add_notebook([CELL], {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}, python)
        (page := Notebook(browser, server, notebook)).start(0)
        expect(page.widget()).to_contain_text("110 MiB", timeout=240_000)
        first = wait_until(lambda: page.column("timeline-columns", "x"))[-1]
        wait_until(lambda: page.column("timeline-columns", "x")[-1] > first + 1)
        (server.root / "stop").touch()
        assert page.errors + page.outside == []
        page.close()
