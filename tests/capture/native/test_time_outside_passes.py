"""What a GPU's step timer makes of loaders, logging, CUDA graphs and servers. Kernels take known times."""

import inspect
import statistics
import time

import pytest
import standin

import gpuviz
from gpuviz.units import MILLISECOND as MS

pytestmark = pytest.mark.whole_gpu

STEPS = 12


def parts():
    """A model whose forward pass takes 10 ms and whose backward pass takes 20, and an optimizer that takes 5."""
    import torch

    slow = standin.operator_taking(forward_ms=10, backward_ms=20)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.empty(256, device="cuda"))

        def forward(self, x=None):
            return slow(self.weight if x is None else x)

    class SlowSGD(torch.optim.SGD):
        def step(self):
            standin.launch(5)

    model = Model()
    return model, SlowSGD(model.parameters()), slow, torch.empty(256, device="cuda")


def medians(python, *names):
    session = gpuviz.open(python.folder / "a.gpuviz")
    steps = session.steps().to_pylist()[-STEPS + 2 :]
    known = [[step[name] for step in steps if step[name] is not None] for name in names]
    return [statistics.median(times) / MS if len(times) > len(steps) / 2 else None for times in known]


def hints(python):
    return [f for f in gpuviz.open(python.folder / "a.gpuviz").report()["findings"] if f["kind"] == "slow_step"]


def line_of(function, tag):
    lines, first = inspect.getsourcelines(function)
    return first + next(n for n, text in enumerate(lines) if text.rstrip().endswith(f"# {tag}"))


def train_from_a_loader(load_ms):
    import torch

    class Transform(torch.nn.Module):
        def forward(self, index):
            x = torch.empty(256, device="cuda")
            time.sleep(load_ms / 1000)
            return x

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return STEPS

        def __getitem__(self, index):
            return transform(index)

    (model, optimizer, _, gradient), transform = parts(), Transform()
    with gpuviz.record("a.gpuviz"):
        for _ in torch.utils.data.DataLoader(Data(), None):  # loader
            model().backward(gradient)
            optimizer.step()
        torch.cuda.synchronize()


def test_loading_is_the_time_that_the_gpu_waits_for_a_batch(cuda):
    cuda.call(train_from_a_loader, 100)
    forward, loading, between = medians(cuda, "forward", "loading", "between")
    assert forward < 20 and 50 < loading <= between and loading > 0.85 * between
    (hint,) = hints(cuda)
    assert (hint["cause"], hint["site"]["line"]) == ("data", line_of(train_from_a_loader, "loader"))
    assert "Raise num_workers from 0 to at least" in hint["message"]


def test_a_wait_that_the_gpu_works_through_is_no_loading_time(cuda):
    cuda.call(train_from_a_loader, 10)
    assert medians(cuda, "loading") == [0] and not hints(cuda)


def train_and_log():
    import torch

    def next_batch():
        time.sleep(0.15)  # slow

    model, optimizer, slow, gradient = parts()
    with gpuviz.record("a.gpuviz"):
        for _ in range(STEPS):
            slow(model.weight)  # Autograd records this logging, but no backward pass reaches it.
            torch.cuda.synchronize()
            next_batch()
            model().backward(gradient)
            model(slow(model.weight)).backward(gradient)  # Half of this forward pass is outside the module.
            slow(model.weight)
            optimizer.step()
        torch.cuda.synchronize()


def test_logging_is_no_forward_pass_and_a_slow_input_is_named_without_a_loader(cuda):
    cuda.call(train_and_log)
    forward, backward, between, loading = medians(cuda, "forward", "backward", "between", "loading")
    assert forward / backward == pytest.approx(30 / 60, rel=0.2) and between > 160 and loading == 0
    (hint,) = hints(cuda)
    assert (hint["cause"], hint["site"]["line"]) == ("data", line_of(train_and_log, "slow"))


def captured(work):
    """Returns a function that replays `work`."""
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def train_with_graphs(whole):
    import torch

    model, optimizer, _, gradient = parts()

    def step():
        model.weight.grad = None
        model().backward(gradient)
        optimizer.step()

    with gpuviz.record("a.gpuviz"):
        with torch.cuda.stream(torch.cuda.Stream()):
            step()
        torch.cuda.synchronize()
        if whole:
            step = captured(step)
        else:
            with torch.no_grad():
                forward, backward = captured(model), captured(lambda: standin.launch(20))

            class Graphed(torch.autograd.Function):
                forward = staticmethod(lambda context, x: (forward(), x.detach())[1])
                backward = staticmethod(lambda context, gradient: (backward(), gradient)[1])

            def step():
                Graphed.apply(model.weight).backward(gradient)
                optimizer.step()

        for _ in range(STEPS):
            torch.cuda.synchronize()
            time.sleep(0.015)
            step()
        torch.cuda.synchronize()


def test_a_graph_for_each_pass_keeps_the_steps_parts(cuda):
    cuda.call(train_with_graphs, False)
    forward, backward, optimizer, between = medians(cuda, "forward", "backward", "optimizer", "between")
    assert (forward / backward, optimizer / backward) == pytest.approx((0.5, 0.25), rel=0.25) and between >= 15


def test_a_graph_of_the_whole_step_is_a_step_whose_passes_are_unknown(cuda):
    cuda.call(train_with_graphs, True)
    steps = gpuviz.open(cuda.folder / "a.gpuviz").steps().to_pylist()
    assert len(steps) == 2 + STEPS
    assert {step[name] for step in steps[2:] for name in ("forward", "backward", "optimizer")} == {None}
    in_graph = [step["ended_at"] - step["started_at"] - step["between"] for step in steps[3:]]
    assert 24 < statistics.median(in_graph) / MS < 40 and medians(cuda, "between")[0] >= 15


def serve(graphed):
    import torch

    model, head = parts()[0], parts()[0]
    with gpuviz.record("a.gpuviz"), torch.no_grad():
        answer = captured(model) if graphed else lambda: head(model())
        for _ in range(STEPS + 4):
            answer()
            torch.empty(4)  # The reply.
            torch.cuda.synchronize()
            time.sleep(0.04)


@pytest.mark.parametrize("graphed", [False, True])
def test_a_server_gets_a_step_for_each_call_of_its_model(cuda, graphed):
    cuda.call(serve, graphed)
    report = gpuviz.open(cuda.folder / "a.gpuviz").report()
    assert report["processes"][0]["steps"] == STEPS + 4 + graphed
    forward, backward, between = medians(cuda, "forward", "backward", "between")
    assert 0.7 < forward / (10 if graphed else 20) < 1.3 and backward == 0 and between >= 40
    assert not hints(cuda)  # It is rightly idle between requests.


def train_really_graphed(how):
    """Returns the true milliseconds of each step's passes, by the job's own events."""
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4))).cuda()
    optimizer, x = torch.optim.SGD(model.parameters(), 0.0), torch.randn(2048, 4096, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(3)] for _ in range(STEPS + 4)]
    with gpuviz.record("a.gpuviz"):
        if how == "make_graphed_callables":
            model = torch.cuda.make_graphed_callables(model, (x,))
        else:
            model = torch.compile(model, backend="cudagraphs")
        for began, turned, ended in events:
            began.record()
            loss = model(x).sum()
            turned.record()
            loss.backward()
            ended.record()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
    return [(a.elapsed_time(b), b.elapsed_time(c)) for a, b, c in events[4:]]


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["make_graphed_callables", "torch.compile"])
def test_torchs_own_graphs_keep_their_passes(gpu, how):
    truth = [statistics.median(times) for times in zip(*gpu.call(train_really_graphed, how), strict=True)]
    assert medians(gpu, "forward", "backward") == pytest.approx(truth, rel=0.1)
