"""Compiles both shims for ROCm: against this torch's headers, hipified by its own tool, and real HIP headers.

Nothing is linked or run.
"""

import shutil
import sysconfig
from pathlib import Path

import pytest

from gpuviz.capture.collectives import library
from gpuviz.capture.native import build
from gpuviz.capture.torch_build import torch_folder

pytestmark = [pytest.mark.release, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    import torch
    from torch.utils.hipify import hipify_python

    root, original = tmp_path_factory.mktemp("hipified"), torch_folder(torch) / "include"
    # Laid out as PyTorch's repository is, since the tool decides by path.
    for folder, place in (("c10", "c10"), ("ATen", "aten/src/ATen"), ("torch", "torch")):
        shutil.copytree(original / folder, root / place, ignore=shutil.ignore_patterns("ops"))
    includes = ["c10/cuda/*", "aten/src/ATen/cuda/*", "torch/csrc/distributed/c10d/*", "torch/csrc/cuda/*"]
    includes = [str(root / pattern) for pattern in includes]
    hipify_python.hipify(str(root), output_directory=str(root), includes=includes, show_progress=False)
    generated = root / "c10/hip/impl/hip_cmake_macros.h"  # ROCm's build makes it
    generated.write_text("#pragma once\n#define C10_HIP_BUILD_SHARED_LIBS\n")
    return [root, root / "aten/src", original, original / "torch/csrc/api/include"]


@pytest.mark.parametrize(
    ("source", "hip_symbol"),
    [(build.SOURCES / "shim.cpp", b"gpuviz_attach_device"), (library.SOURCES / "collectives.cpp", b"hipEventRecord")],
    ids=["tracker", "collectives"],
)
def test_it_compiles_for_rocm(headers, source, hip_symbol):
    """Each symbol is compiled only if the code for a device is."""
    import torch

    flags = [*build.hip_flags(headers[0], build.rocm_folder(torch), "7.1.25424"), "-DUSE_DISTRIBUTED"]
    folders = [f"-I{folder}" for folder in (*headers, Path(sysconfig.get_paths()["include"]))]
    build.run_compiler(["-std=c++20", "-c", *flags, *folders, source, "-o", output := headers[0] / "out.o"])
    assert hip_symbol in output.read_bytes()
    assert (b"ncclProfiler_v5" in output.read_bytes()) == (source.stem == "collectives")  # RCCL keeps that name.
    assert b"cudaEvent" not in output.read_bytes()
