import fcntl
import os
import shutil
import signal
import tarfile
from importlib.metadata import version

import pytest
import standin
from hypothesis import HealthCheck, settings
from packaging.version import Version
from processes import ROOT, Python, has_gpu, missing

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
signal.signal(signal.SIGINT, signal.default_int_handler)  # In a background job, our processes would inherit SIG_IGN.
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The same, under nohup.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of our many processes would compile torch anew


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(wrapper=True, tryfirst=True)  # It comes first, so that the wait is not counted in a test's timeout.
def pytest_runtest_protocol(item):
    """Parallel tests share the GPU, but one that fills it, times it or reads its totals has it to itself."""
    if not (item.get_closest_marker("gpu") and has_gpu()):
        return (yield)
    folder = item.config.cache.mkdir("gpu")
    with (folder / "in-use").open("a+") as in_use:
        with (folder / "next").open("a+") as next_in_line:  # Without it, a stream of sharers would keep that one out.
            fcntl.flock(next_in_line, fcntl.LOCK_EX)
            fcntl.flock(in_use, fcntl.LOCK_EX if item.get_closest_marker("whole_gpu") else fcntl.LOCK_SH)
        return (yield)


@pytest.fixture(autouse=True)
def own_recordings_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUVIZ_DIR", str(tmp_path / "recordings"))


@pytest.fixture
def old_nccl_backend(monkeypatch):
    if Version(version("torch")) >= Version("2.16"):
        pytest.skip("this torch has only the new NCCL backend")
    monkeypatch.setenv("TORCH_DIST_USE_NCCL2", "0")


@pytest.fixture
def small_chunks(monkeypatch):
    from gpuviz.session.file import writer

    monkeypatch.setattr(writer, "CHUNK_EVENTS", 300)


@pytest.fixture(scope="session")
def built_tracker():
    if not shutil.which(os.environ.get("CXX", "g++")):
        missing("g++")
    import torch

    from gpuviz.capture.native.build import build

    return build(torch)


@pytest.fixture(scope="session")
def standin_library(tmp_path_factory, built_tracker):
    import torch

    if not torch.version.cuda:
        missing("a CUDA build of torch")
    return standin.build(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def cpu(tmp_path, built_tracker):
    """Runs code in a fresh process that sees no GPU."""
    return Python(tmp_path, {"CUDA_VISIBLE_DEVICES": ""}, device="cpu")


@pytest.fixture
def fake_gpus(tmp_path, standin_library):
    """The same, with PyTorch's real allocators on three stand-in devices."""
    return Python(tmp_path, standin.environment(standin_library, devices=3), device="cuda")


@pytest.fixture
def gpu(tmp_path, built_tracker):
    return Python(tmp_path, {}, device="cuda")


@pytest.fixture(params=["fake_gpus", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request):
    """For code that only allocates."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def computing(request):
    """For code that runs kernels."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def built_hooks(built_tracker):
    import torch

    from gpuviz.capture.collectives import library

    return library.path(torch)


@pytest.fixture(scope="session")
def h100(tmp_path_factory):
    """A folder of files that PyTorch's own tools made on a real GPU."""
    folder = tmp_path_factory.mktemp("h100")
    with tarfile.open(ROOT / "tests/data/h100.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
