"""Blocks that torch.compile's generated code allocates get the model's own layers and lines."""

import linecache
from importlib.metadata import version

import pytest
from packaging.version import Version

import gpuviz
from gpuviz.capture.compiled.inductor_code import InductorCode
from gpuviz.capture.compiled.nodes import NodeSource


def train_compiled(backend):
    import torch
    from torch import nn
    from training_jobs import DEVICE

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(64, 256), nn.Linear(256, 64)

        def forward(self, x):
            wide = self.up(x).tanh()
            return x + self.down(wide)

    with gpuviz.record() as session:
        model = torch.compile(nn.Sequential(Block(), Block(), Block()).to(DEVICE), backend=backend)
        for _ in range(2):
            model(torch.randn(8, 32, 64, device=DEVICE)).sum().backward()
    return [row for row in session.allocations().to_pylist() if row["role"] in ("activations", "gradients")]


def share_with_a_layer(rows, role):
    rows = [row for row in rows if row["role"] == role]
    known = [row for row in rows if "self." in linecache.getline(row["file"], row["line"])]
    known = [row for row in known if (row["module"] or "").split(".")[0] in ("0", "1", "2")]
    return sum(row["size"] for row in known) / sum(row["size"] for row in rows)


@pytest.mark.skipif(Version(version("torch")) < Version("2.10"), reason="this torch interprets the graph")
def test_a_graph_that_runs_as_python(computing):
    # A fresh process imports the compiler after recording has begun, as most jobs do.
    rows = computing.call(train_compiled, "aot_eager", torch_imported=False)
    assert share_with_a_layer(rows, "activations") > 0.8 and share_with_a_layer(rows, "gradients") > 0.8
    weights = {row["module"] for row in rows if row["role"] == "gradients" and row["size"] == 64 * 256 * 4}
    assert weights == {f"{layer}.{name}" for layer in range(3) for name in ("up", "down")}


@pytest.mark.release
def test_inductor_when_it_compiles_and_from_its_cache(computing, tmp_path):
    computing.environment["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "inductor")
    fresh, cached = (computing.call(train_compiled, "inductor") for _ in range(2))
    assert share_with_a_layer(fresh, "activations") > 0.8 and share_with_a_layer(fresh, "gradients") > 0.8
    assert share_with_a_layer(cached, "activations") > 0.8
    assert all(row["dtype"] == "float32" and row["shape"] for row in cached if row["size"] > 10_000)


@pytest.mark.parametrize(
    "code",
    ["L['self'].layers.3.mlp", "L['self'].layers[3].mlp", "getattr(L['self'].layers, '3').mlp",
     "L['args'][0]._modules['layers']._modules['3']._modules['mlp']"],
)  # fmt: skip
def test_each_spelling_of_a_modules_path(code):
    assert NodeSource(code, "").module_path == "layers.3.mlp"


def test_graphs_that_disagree_about_a_name_give_no_source():
    lines = [
        "    buf0 = empty_strided_cuda((8, ), (1, ), torch.float32)",
        "    # Topologically Sorted Source Nodes: [norm, linear], Original ATen: [aten.mm]",
        "    extern_kernels.mm(a, b, out=buf0)",
    ]
    graphs = [{"norm": NodeSource("", ""), "linear": NodeSource(name, "")} for name in ("a", "b")]
    assert InductorCode(lines, graphs[:1]).source_of(1) == ("a", "")
    assert InductorCode(lines, graphs).source_of(1) is None
