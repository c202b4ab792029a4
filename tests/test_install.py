"""The wheel, the sdist and a git URL each install into a clean environment outside the checkout, and work there."""

import json
import os
import subprocess
import sys

import pytest
from processes import ROOT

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


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)  # the wheel is built from the sdist
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz")), "git": f"git+{ROOT.as_uri()}"}


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("wheel", marks=pytest.mark.slow),
        pytest.param("sdist", marks=pytest.mark.release),
        pytest.param("git", marks=pytest.mark.release),
    ],
)
def test_it_installs_and_does_the_main_job(packages, source, tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    pip, gpuviz = [tmp_path / "env/bin/pip"], tmp_path / "env/bin/gpuviz"
    run(*pip, "install", "--no-compile", TORCH, cwd=tmp_path)
    before = run(*pip, "show", "torch", cwd=tmp_path).splitlines()[1]
    run(*pip, "install", "--no-compile", packages[source], cwd=tmp_path)
    assert run(*pip, "show", "torch", cwd=tmp_path).splitlines()[1] == before
    (tmp_path / "job.py").write_text(JOB)
    run(gpuviz, "run", "--cpu", "-o", "run/", "job.py", cwd=tmp_path)
    (leak,) = json.loads(run(gpuviz, "report", "run/", "--json", cwd=tmp_path))["findings"]
    assert (leak["kind"], leak["site"]["line"]) == ("leak", 8)
    assert run(gpuviz, "--version", cwd=tmp_path).split()[1] in run(*pip, "show", "gpuviz", cwd=tmp_path)
    fit = ["fit", "--capacity", "1GiB", "--most", "1", "--", "job.py", "{batch}"]
    assert "The largest batch is 1." in run(gpuviz, *fit, cwd=tmp_path)
    run(gpuviz, "export", "run/", "page.html", cwd=tmp_path)
    assert (tmp_path / "page.html").stat().st_size > 500_000
    assert next(tmp_path.glob("env/lib/*/site-packages/gpuviz/notebooks/quickstart.ipynb"))
