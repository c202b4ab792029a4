"""The search for holders keeps to its limits whatever the heap, still finds what it can, and says when it gave up."""

import collections
import tracemalloc

import numpy as np
import pytest

import gpuviz

MANY = 300_000  # More than a search may remember.
GAVE_UP = "that the search did not reach (it gave up at its limit of"


class Box:
    def __init__(self, content):
        self.content = content


def in_an_array(tensor):
    array = np.full((MANY // 100, 100), 7, object)
    array[-1, -1] = Box(tensor)
    return array


def chain(tensor, length):
    for _ in range(length):
        tensor = Box(tensor)
    return tensor


HEAPS = {
    "heap[300000]": [
        lambda tensor: [7] * MANY + [tensor],
        lambda tensor: (7,) * MANY + (tensor,),
        lambda tensor: collections.deque([7] * MANY + [tensor]),
        lambda tensor: {**dict.fromkeys(range(MANY)), MANY: tensor},
        lambda tensor: [Box({"ids": [1, 2]})] * MANY + [tensor],
        lambda tensor: [np.zeros(1)] * MANY + [tensor],
    ],
    "heap": [lambda tensor: {*range(MANY), tensor}],
    "heap[2999, 99].content": [in_an_array],
    "heap[300000].content": [lambda tensor: [*map(Box, range(MANY)), Box(tensor)]],
}


def search(make, seconds=600):
    """The holders' names, and the most memory that the search took."""
    import torch

    from gpuviz.capture.referrers.holders import holders

    tensor = torch.ones(100)
    address, heap = tensor.data_ptr(), make(tensor)  # noqa: F841
    del tensor
    tracemalloc.start()
    (found,) = holders(torch, [{address}], seconds=seconds)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [holder.name.removesuffix(", a local of search()") for holder in found], most


def search_each_heap():
    return {name: [search(make) for make in makers] for name, makers in HEAPS.items()}


def test_a_tensor_is_found_behind_any_amount_of_plain_data(cpu):
    for name, results in cpu.call(search_each_heap).items():
        assert [names for names, _ in results] == [[name]] * len(results)
        assert max(most for _, most in results) < 2 << 20  # That is less than one copy of the container.


def search_past_the_limits():
    from gpuviz.capture.referrers import allowance

    in_reach = search(lambda tensor: chain(tensor, 2000))
    out_of_time = search(lambda tensor: [tensor], seconds=0)
    share, allowance.MOST_REFERENCES = 5000 / allowance.MOST_REFERENCES, 5000
    return allowance.MOST_MEMORY * share, {
        "in reach": in_reach,
        "out of time": out_of_time,
        "deep": search(lambda tensor: chain(tensor, 20_000)),
        "wide": search(lambda tensor: [*(Box(len) for _ in range(20_000)), Box(tensor)]),
        "beside": search(lambda tensor: [[Box(len) for _ in range(20_000)], chain(tensor, 3)]),
        "repeated": search(lambda tensor: [tensor] * 20_000),
    }


def test_a_search_that_gives_up_says_so_and_keeps_what_it_found(cpu):
    allowed, results = cpu.call(search_past_the_limits)
    names = {case: found for case, (found, _) in results.items()}
    assert max(most for _, most in results.values()) < allowed
    (long_name,) = names["in reach"]
    assert long_name.startswith("heap.content") and len(long_name) <= 300
    assert names["out of time"] == [f"something {GAVE_UP} 0 s)"]
    assert names["deep"] == [f"something {GAVE_UP} 200 MiB)"]
    assert names["wide"] == ["heap[20000].content", f"perhaps more {GAVE_UP} 200 MiB)"]
    assert names["beside"][0] == "heap[1].content.content.content"
    assert names["repeated"][0].startswith("at least ") and names["repeated"][0].endswith(" of 20,000 items of heap")


def leak_with_no_time_to_search():
    import torch

    from gpuviz.recording import saved_holders

    saved_holders.LONGEST_SEARCH_S, kept = 0, []
    with gpuviz.record("a.gpuviz", cpu=True):
        for _ in range(30):
            kept.append(torch.ones(100_000))
            gpuviz.step()


def test_a_finding_says_that_the_search_gave_up(cpu):
    cpu.call(leak_with_no_time_to_search)
    (leak,) = gpuviz.open(cpu.folder / "a.gpuviz").report()["findings"]
    assert f"It is held by something {GAVE_UP} 0 s)." in leak["message"]


def release_a_large_output():
    import torch
    from IPython.core.interactiveshell import InteractiveShell

    from gpuviz.capture.referrers import allowance
    from gpuviz.capture.referrers.releasing import release

    shell = InteractiveShell.instance(user_ns={"torch": torch, "chain": chain, "Box": Box})
    shell.run_cell("Box([7] * 300_000 + [torch.ones(1)])", store_history=True)
    dropped = release(torch, shell)
    shell.run_cell("chain(torch.ones(1), 2000)", store_history=True)
    allowance.MOST_REFERENCES = 1000
    with pytest.raises(gpuviz.GpuvizError, match="gave up"):
        release(torch, shell)
    return dropped


def test_release_searches_a_large_output_or_says_that_it_gave_up(cpu):
    assert cpu.call(release_a_large_output) == ["Out[1]"]
