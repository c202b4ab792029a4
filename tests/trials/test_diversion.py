"""A trial's changes to files, against the same changes made for real in a twin of its folder."""

import contextlib
import errno
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from folders import contents
from processes import ROOT, missing, wait_until

from gpuviz.trials import diversion
from gpuviz.trials.scratch import Scratch

FOLDERS = [".", "out", "out/old", "new", "out/new"]
FILES = [f"{folder}/{name}" for folder in FOLDERS for name in ("a", "b", "last")]


@pytest.fixture(scope="module")
def sanitized_library(tmp_path_factory):
    """AddressSanitizer is left out, since it stands in for the same functions of the C library."""
    if not shutil.which("gcc"):
        missing("gcc")
    library = tmp_path_factory.mktemp("sanitized") / "diversion.so"
    as_installed = ["-shared", "-fPIC", "-fvisibility=hidden", "-fno-delete-null-pointer-checks", "-Wl,-Bsymbolic"]
    checks = ["-fsanitize=undefined,bounds-strict", "-fno-sanitize-recover=all", "-fstack-protector-all"]
    warnings = ["-Wall", "-Wextra", "-Werror", "-Wno-missing-attributes"]
    sources = ROOT.glob("gpuviz/trials/diversion/*.c")
    subprocess.run(["gcc", "-O1", *as_installed, *checks, *warnings, *sources, "-o", library, "-ldl"], check=True)
    return str(library)


@pytest.fixture(autouse=True, params=["installed", "sanitized"])
def each_build(request, monkeypatch):
    if request.param == "sanitized":
        library = request.getfixturevalue("sanitized_library")
        monkeypatch.setattr(diversion, "_library_file", lambda: library)


def make_earlier_run(folder):
    (folder / "out/old").mkdir(parents=True)
    for name in ("a", "out/a", "out/b", "out/old/a"):
        (folder / name).write_text(f"earlier {name}")
    (folder / "out/last").symlink_to("old/a")
    return folder


def write(path, mode):
    with Path(path).open(mode) as file:
        file.write(f"<{mode}>")


def change_at_random(seed):
    """Returns each change's result, and what the folder then looks like."""
    choose, results = random.Random(seed).choice, []
    changes = [
        lambda: write(choose(FILES), choose(["w", "a", "x", "r+"])),
        lambda: Path(choose(FILES)).unlink(),
        lambda: Path(choose(FILES)).replace(choose(FILES)),
        lambda: Path(choose(FILES)).symlink_to(choose(["a", "b"])),
        lambda: os.truncate(choose(FILES), 3),
        lambda: shutil.copy2(choose(FILES), choose(FILES)),
        lambda: Path(choose(FOLDERS[1:])).mkdir(),
        lambda: Path(choose(FOLDERS[1:])).rmdir(),
        lambda: shutil.rmtree(choose(FOLDERS[1:])),
        lambda: Path(choose(FOLDERS[1:])).rename(choose(FOLDERS[1:])),
    ]
    for _ in range(25):
        number = choose(range(len(changes)))
        try:
            changes[number]()
            results.append((number, "done"))
        except OSError as error:
            results.append((number, errno.errorcode.get(error.errno)))
    return results, {name: str(held) for name, held in contents(Path.cwd()).items()}


def change_each(folders):
    found = []
    for seed, folder in enumerate(folders):
        with contextlib.chdir(folder):
            found.append(change_at_random(seed))
    return json.loads(json.dumps(found))


def as_a_trial(command):
    with Scratch() as scratch:
        scratch.begin(command, {**os.environ, **diversion.environment(scratch.folder, {})})
        wait_until(lambda: scratch.status is not None, 120)
        output = (scratch.folder / "output").read_text()
        assert scratch.status == 0, output
    assert not scratch.folder.exists()
    return output


def test_a_trial_sees_what_a_real_run_would_and_changes_nothing(tmp_path):
    tried, real = ([str(make_earlier_run(tmp_path / f"{kind}/{n}")) for n in range(80)] for kind in ("tried", "real"))
    before = contents(tmp_path / "tried", with_identity=True)
    code = f"import json, sys; sys.path = {sys.path}; import {__name__} as t; print(json.dumps(t.change_each({tried})))"
    seen = json.loads(as_a_trial([sys.executable, "-B", "-c", code]))
    assert contents(tmp_path / "tried", with_identity=True) == before
    for in_the_trial, in_a_real_run in zip(seen, change_each(real), strict=True):
        assert in_the_trial[0] == in_a_real_run[0] and in_the_trial[1] == in_a_real_run[1]


SCRIPTS = [
    "rm -rf out && mkdir -p out/old && echo new > out/a",
    "mv out out.bak && mkdir out && cp a out/",
    "echo more | tee -a a >/dev/null; sed -i s/earlier/later/ out/b; touch out/a; chmod 600 a; ln -sfn a out/last",
    "ln a linked && rm a && echo new > linked",
    "export LD_PRELOAD=libm.so.6; rm out/a; env -i /bin/rm out/b",
    "mkfifo pipe && (echo through > pipe &) && cat pipe > a && rm pipe",
    "tar cf all.tar out && rm -r out && tar xf all.tar && rm all.tar",
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_shell_script_is_diverted_too(tmp_path, script):
    tried, real = (make_earlier_run(tmp_path / kind) for kind in ("tried", "real"))
    before, listing = contents(tried, with_identity=True), "find . | sort; find . -type f | sort | xargs cat"
    seen = as_a_trial(["bash", "-ec", f"cd {tried}; {script}; {listing}"])
    assert seen == subprocess.check_output(["bash", "-ec", f"cd {real}; {script}; {listing}"], text=True)
    assert contents(tried, with_identity=True) == before != contents(real, with_identity=True)


def test_what_another_program_puts_in_a_trials_folder_stays(tmp_path):
    with Scratch() as scratch:
        script = f"mkdir {tmp_path}/runs && touch {tmp_path}/runs/trial"
        scratch.begin(["sh", "-c", script], {**os.environ, **diversion.environment(scratch.folder, {})})
        wait_until(lambda: scratch.status == 0)
        (tmp_path / "runs/real").write_text("another job's")
    assert contents(tmp_path) == {"runs": None, "runs/real": b"another job's"}


def test_a_download_is_kept_for_the_next_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    as_a_trial(["sh", "-c", f"cd {tmp_path}; mkdir hub; echo -n weights > hub/blob; touch checkpoint"])
    assert contents(tmp_path) == {"hub": None, "hub/blob": b"weights"}
