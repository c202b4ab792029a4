"""Each private name that gpuviz relies on is used here for real, so that a library's new version fails a test."""

import importlib.util
import inspect
import re
from pathlib import Path

import pytest
from truth import MIB, empty

from gpuviz.analysis import frameworks
from gpuviz.capture import ipython_internals, torch_internals
from gpuviz.views.drawing import bokeh_internals
from gpuviz.views.sync import control


def use_torchs_allocator_internals():
    import torch

    seen = []
    torch_internals.call_when_cuda_is_up(torch, lambda: seen.append(torch_internals.is_initialising_cuda(torch)))
    torch_internals.queue_for_cuda_start(torch, lambda: seen.append("queued"))
    kept = empty(MIB)
    assert seen == [True, "queued"] and not torch_internals.is_initialising_cuda(torch)
    assert 0 in torch_internals.devices_with_context(torch)
    assert torch_internals.memory_statistics(torch, 0)["allocated_bytes"]["all"]["current"] == MIB
    assert torch_internals.memory_fraction(torch, 0) == 1 and not torch_internals.allocator_settings(torch)
    torch_internals.start_history(torch, 10)
    empty(777)
    assert torch_internals.is_recording_history(torch)
    assert 777 in [entry["size"] for entry in torch_internals.memory_snapshot(torch)["device_traces"][0]]
    torch_internals.stop_history(torch)
    assert not torch_internals.is_recording_history(torch)
    return torch_internals.storage_address(torch, kept[5:]) == kept.data_ptr()


def test_torchs_allocator(cuda):
    assert cuda.call(use_torchs_allocator_internals)


def use_torchs_compiler_internals():
    import importlib

    import torch

    methods = torch_internals.DYNAMO_GRAPH, torch_internals.INDUCTOR_GRAPH
    assert all(hasattr(getattr(importlib.import_module(m.module), m.owner), m.name) for m in methods)
    assert all(hasattr(torch, name) for name in torch_internals.COMPILE_WRAPPERS)
    return torch_internals.form_of(torch, torch.ones(2, 3, requires_grad=True))


@pytest.mark.release
def test_torchs_compiler(cpu):
    assert cpu.call(use_torchs_compiler_internals) == ["float32", [2, 3], True]


def use_torchs_tensor_internals():
    import torch
    from torch.testing._internal.two_tensor import TwoTensor

    plain = torch.ones(2)
    wrapper = TwoTensor(plain, plain + 1)
    assert torch_internals.inner_tensors(wrapper)[0] is plain and hasattr(
        torch.optim.Optimizer, torch_internals.WRAP_STEP
    )
    with torch.device("meta"), torch_internals.plain_tensor_calls(torch):
        assert torch.empty(1).device.type == "cpu"
    kinds = [torch_internals.is_plain_tensor(torch, each) for each in (plain, wrapper, plain.to_sparse())]
    return kinds, torch_internals.times_changed(plain.add_(1))


def test_torchs_tensors(cpu):
    assert cpu.call(use_torchs_tensor_internals) == [[True, False, False], 1]


def use_torchs_module_and_group_internals():
    import torch

    norm, x = torch.nn.BatchNorm1d(2), torch.ones(3, 2, requires_grad=True)
    norm.register_forward_hook(lambda *_: frames.extend(each.frame.f_code for each in inspect.stack()))
    frames, own = [], vars(torch.nn.ModuleDict({"norm": norm}))
    norm(x)
    assert torch_internals.module_call_code(torch) in frames and own[torch_internals.SUBMODULES] == {"norm": norm}
    assert "weight" in vars(norm)[torch_internals.PARAMETERS] and "running_var" in vars(norm)[torch_internals.BUFFERS]
    node, _, base = torch_internals.autograd_links(torch, (y := x.sin())[0])
    assert node.name() == "SelectBackward0" and base is y
    if torch.__version__ >= "2.10":  # Earlier versions cannot show a saved tensor without unpacking it.
        assert [each.data_ptr() for each in torch_internals.kept_by_node(y.grad_fn) if torch.is_tensor(each)] == [
            x.data_ptr()
        ]

    c10d = torch_internals.c10d_of(torch)
    assert {"global_ranks_in_group", "backend"} <= {
        *inspect.signature(getattr(c10d, torch_internals.CREATE_GROUP)).parameters
    }
    assert all(hasattr(c10d, name) for name in torch_internals.UNREGISTER_GROUPS)
    assert all(
        hasattr(c10d.ProcessGroup, n) for n in (torch_internals.START_COALESCING, torch_internals.END_COALESCING)
    )
    assert importlib.util.find_spec(torch_internals.SYMMETRIC_MEMORY) and not torch_internals.routes_to_torchcomms()
    assert not torch.distributed.is_nccl_available() or hasattr(c10d.ProcessGroupNCCL, "_is_initialized")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    assert not torch_internals.has_nccl_communicator(torch)
    assert isinstance(torch_internals.store_of(c10d, c10d.group.WORLD), torch.distributed.Store)
    return [(group.members, group.backend) for group in torch_internals.existing_groups(c10d)]


def test_torchs_modules_autograd_and_groups(cpu):
    assert cpu.call(use_torchs_module_and_group_internals) == [[[0], "gloo"]]


@pytest.fixture(scope="module")
def torchs_files():
    folder = Path(importlib.util.find_spec("torch").origin).parent
    return {path.relative_to(folder.parent).as_posix(): path for path in folder.rglob("*.py")}


CODE = {name: code for name, code in vars(frameworks).items() if isinstance(code, frameworks.Code)}


@pytest.mark.parametrize("name", [name for name, code in CODE.items() if code.path.startswith("torch")])
def test_the_functions_that_analyses_look_for_in_stacks(torchs_files, name):
    code = CODE[name]
    in_its_files = re.compile(f"({code.path})(/|$)").match
    sources = [path.read_text("utf-8") for file, path in torchs_files.items() if in_its_files(file)]
    defined = {function for source in sources for function in re.findall(r"def (\w+)\(", source)}
    assert [each for each in code.functions.split("|") if not any(map(re.compile(each).fullmatch, defined))] == []


def test_the_files_and_wrappers_that_analyses_look_for(torchs_files):
    assert frameworks.CLOSURE_CALL in torchs_files["torch/optim/lbfgs.py"].read_text("utf-8")
    wrappers = {
        frameworks.COMPILED_MODULE: "torch/_dynamo/eval_frame.py",
        "_fsdp_wrapped_module": "torch/distributed/fsdp/_common_utils.py",
        "_checkpoint_wrapped_module": "torch/distributed/algorithms/_checkpoint/checkpoint_wrapper.py",
    }
    assert wrappers.keys() <= frameworks.INNER_WRAPPERS
    assert all(name in torchs_files[file].read_text("utf-8") for name, file in wrappers.items())


def use_ipythons_internals():
    import IPython

    IPython.InteractiveShell.instance().run_cell("(lambda: 0).__code__.co_filename", store_history=True)
    shell = ipython_internals.current_shell()
    return ipython_internals.CellFiles(shell).counts()[ipython_internals.output_cache(shell)[1]]


def test_ipython(cpu):
    assert cpu.call(use_ipythons_internals) == 1


def test_ipykernel():
    from ipykernel.kernelbase import Kernel

    kernel, received = Kernel(), []
    assert list(inspect.signature(kernel._publish_status).parameters)[:2] == ["status", "channel"]
    assert control.listen(kernel, "key", received.append)
    kernel.control_handlers[control.MESSAGE](None, None, {"content": {"widget": "key", "data": "hello"}})
    control.forget("key")
    assert received == ["hello"]


def test_bokeh():
    """The browser tests also hold the button before each drag."""
    import gzip

    from bokeh.document import Document
    from bokeh.models import Column, Div

    library = gzip.decompress(bokeh_internals.bokeh_js())
    assert all(
        name in library for name in (b"_pointer_timeout", b"ui_gestures", b"ui_event_bus", b"add_document_standalone")
    )
    document, changes = Document(), []
    document.add_root(column := Column())
    document.to_json()
    document.on_change(changes.append)
    column.children = [Div(text="new")]
    (event,), _ = bokeh_internals.encode_changes(document, changes)
    assert event["new"][0]["attributes"]["text"] == "new"
