"""Runs the capture tests on the stand-in runtime across versions of Python and torch, and prints a table.

python tests/matrix.py [PYTHON:TORCH[:PACKAGE,...] ...] [-- PYTEST ARGUMENTS]

It needs uv. Each environment takes about 7 GB, under MATRIX_FOLDER or build/matrix.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Every minor version but the one that `make test` uses: the allocator's rules have changed in a single one.
PAIRS = [
    *("3.11:2.8.0:ipykernel<7", "3.12:2.9.1", "3.13:2.10.0", "3.12:2.11.0:bokeh==3.8.2"),
    *("3.12:2.12.1", "3.14:2.13.0", "3.13:2.15.0", "3.14:2.16.0"),
]
TESTS = [
    *("tests/capture", "tests/recording", "tests/hooks", "tests/analysis/memory", "tests/analysis/prediction"),
    "tests/analysis/host",  # From Python 3.14, a DataLoader's workers come from a fork server.
    "tests/analysis/ranks/test_gloo.py::test_every_kind_of_call_is_seen",
    "tests/views/hosts/test_widget.py::test_everything_works_while_a_cell_runs",
]


def run_in(python: str, torch: str, packages: list[str], arguments: list[str]) -> tuple[int, str]:
    environment = Path(os.environ.get("MATRIX_FOLDER", ROOT / "build/matrix"), f"python{python}-torch{torch}")
    subprocess.run(["uv", "venv", "--quiet", "--allow-existing", "--python", python, environment], check=True)
    install = ["uv", "pip", "install", "--quiet", "--python", environment, f"torch=={torch}", *packages]
    subprocess.run([*install, "--editable", f"{ROOT}[dev]"], check=True)
    command = [environment / "bin/python", "-m", "pytest", "-q", "-n", "2", "--tb=short", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"CI": "true"}, stdout=subprocess.PIPE, text=True)
    print(done.stdout, file=sys.stderr, flush=True)
    return done.returncode, done.stdout.splitlines()[-1].partition(" in ")[0]


def main() -> int:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    rows, status = ["| Python | torch | With | Result |", "|---|---|---|---|"], 0
    for entry in sys.argv[1:split] or PAIRS:
        python, torch, packages = (*entry.split(":"), "")[:3]
        failed, summary = run_in(python, torch, [*filter(None, packages.split(","))], sys.argv[split + 1 :] or TESTS)
        rows.append(f"| {python} | {torch} | {packages} | {summary} |")
        status |= failed
    print("\n".join(rows))
    return status


if __name__ == "__main__":
    sys.exit(main())
