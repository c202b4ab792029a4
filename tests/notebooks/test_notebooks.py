"""Each walk-through, run in a real kernel. Those that need a GPU get the stand-in."""

import os
import shutil

import pytest
from processes import ROOT


@pytest.mark.parametrize(
    ("name", "python", "expected"),
    [
        (
            "out_of_memory",
            "fake_gpus",
            ["Out of memory in cell [3]: ", "Half the batch fits", "succeeds: "],
        ),
        pytest.param(
            "full_gpu",
            "fake_gpus",
            [
                "features and sample",
                "     del inputs\n",
                "del baseline_optimizer, baseline, features, sample",
                "It fits.",
            ],
            marks=pytest.mark.release,
        ),
        pytest.param(
            "leak",
            "cpu",
            ["autograd graph built at cell [2], line 4", "graph of history[3]", "6 MiB allocated"],
            marks=pytest.mark.release,
        ),
        pytest.param(
            "pinned_memory",
            "fake_gpus",
            ["512 MiB of host memory is pinned for 260 MiB", "'pin_calls': 4"],
            marks=pytest.mark.release,
        ),
        pytest.param("straggler", "cpu", ["Rank 1 arrived about"], marks=pytest.mark.release),
    ],
)
def test_a_walk_through(request, tmp_path, built_hooks, name, python, expected):
    import nbformat
    import torch
    from nbclient import NotebookClient

    if not hasattr(torch._C._autograd.SavedTensor, "data"):  # this torch hides what a graph holds
        expected = [words for words in expected if "history" not in words]
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    environment = os.environ | request.getfixturevalue(python).environment | {"IPYTHONDIR": str(tmp_path)}
    shutil.copy(ROOT / "notebooks/gpt2-h100.gpuviz", tmp_path)
    NotebookClient(notebook, timeout=150, store_widget_state=False).execute(cwd=tmp_path, env=environment)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)
    assert [words for words in expected if words not in printed] == [], printed
