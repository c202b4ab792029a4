"""One job is one job, whatever started its ranks."""

import contextlib
import shutil
import sys

import pytest
from processes import ROOT, free_port, missing

import gpuviz
from gpuviz import environment
from gpuviz.recording import identity

JOBS = ROOT / "tests/support/launched_jobs.py"
RUN = ("-m", "gpuviz", "run")
TORCHRUN = ("-m", "torch.distributed.run", "--local-addr=127.0.0.1")
# As DeepSpeed starts a rank on another host: the shell gets only the variables with its prefixes, and no quotes.
LIKE_PDSH = """
import os, shlex, subprocess, sys
exports = "".join(f"export {name}={value}; " for name, value in os.environ.items() if name.startswith("PYTHON"))
own = {name: os.environ[name] for name in ("PATH", "HOME", "GPUVIZ_CACHE", "GLOO_SOCKET_IFNAME") if name in os.environ}
command = exports + shlex.join([sys.executable, *sys.argv[1:]])
ranks = [subprocess.Popen(command, shell=True, env={**own, "RANK": rank, "WORLD_SIZE": "2"}) for rank in "01"]
sys.exit(max(rank.wait() for rank in ranks))
"""


@pytest.fixture
def python(cpu, built_hooks):
    cpu.environment["GLOO_SOCKET_IFNAME"] = "lo"
    return cpu


def one_job(path):
    session = gpuviz.open(path)
    report = session.report()
    assert [process["rank"] for process in report["processes"]] == [0, 1] and not report["other_jobs"]
    assert set(session.collectives()["rank"].to_pylist()) == {0, 1}
    return report


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4", "PMIX_NAMESPACE": "77"}, (1, 4, "77")),
        ({"PMI_RANK": "1", "PMI_SIZE": "4"}, (1, 4, "none")),
        ({"PMIX_RANK": "1", "PMIX_NAMESPACE": "77"}, (1, 1, "77")),
        ({"SLURM_PROCID": "0", "SLURM_JOB_ID": "5", "PMI_RANK": "1", "PMI_SIZE": "4"}, (1, 4, "5")),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "RANK": "9", "WORLD_SIZE": "16", "TORCHELASTIC_RUN_ID": "r"}, (9, 16, "r")),
    ],
)
def test_the_innermost_launcher_gives_the_rank(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    header = identity.header(inherited=False)
    assert (header["rank"], header["world_size"], header["job"]) == expected


def test_loopback_is_another_place_on_each_host():
    assert environment.address("localhost", 1) == environment.address("127.0.0.1", 1) != "127.0.0.1:1"


def start_ranks_that_record_themselves(port):
    import launched_jobs
    import torch

    torch.multiprocessing.start_processes(launched_jobs.records_itself, (port, "run"), 2, start_method="spawn")


@pytest.mark.release
def test_ranks_with_no_launcher(python):
    python.call(start_ranks_that_record_themselves, free_port())
    one_job(python.folder / "run")


@pytest.mark.slow
def test_a_launcher_that_passes_on_few_variables(python):
    job = sys.executable, "-c", LIKE_PDSH, JOBS, "by_variable", "RANK", free_port()
    python.run(*RUN, "-o", "it's 100% $mine", "--", *job)
    one_job(python.folder / "it's 100% $mine")


@pytest.mark.release
def test_mpirun(python):
    mpirun = shutil.which("mpirun.openmpi") or shutil.which("mpirun") or missing("Open MPI")
    job = [sys.executable, *RUN, "-o", "run", JOBS, "by_variable", "OMPI_COMM_WORLD_RANK", free_port()]
    options = "--allow-run-as-root", "--oversubscribe", "-n", "2"
    python.run("-c", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])", mpirun, *options, *job)
    one_job(python.folder / "run")
    assert python.stderr.count("gpuviz: Peak of") == 1


@pytest.mark.release
def test_last_has_every_rank_of_torchrun(python):
    python.run(*TORCHRUN, "--standalone", "--nproc-per-node=2", *RUN, JOBS, "rank_1_fails", status=1)
    one_job("last")


@pytest.mark.release
def test_a_restart_on_two_hosts(python):
    options = "--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        command = *TORCHRUN, *options, *RUN, "-o", "run", JOBS, "rank_1_fails_once"
        agents = [stack.enter_context(python.start(*command)) for _ in range(2)]
        for agent in agents:
            stack.callback(agent.terminate)
        logs = [agent.communicate(timeout=200)[1] for agent in agents]
    report = one_job(python.folder / "run")
    assert sorted(process["attempt"] for process in report["processes"]) == [0, 1], logs
    assert [len(earlier["files"]) for earlier in report["earlier_attempts"]] == [2]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["callback", "record", "run"])
def test_lightnings_own_launcher(python, how):
    python.run(*(RUN if how == "run" else ()), JOBS, "lightning", how)
    report = one_job("last")
    assert [finding["ranks"] for finding in report["findings"] if finding["kind"] == "leak"] == [[1]]
