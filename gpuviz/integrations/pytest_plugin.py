"""The pytest markers `limit_gpu_memory` and `no_gpu_leak`.

pytest loads this in every project, so the rest of gpuviz is imported only once a marked test runs.
"""

from __future__ import annotations

from collections.abc import Generator

import pytest

from gpuviz.errors import GpuvizError
from gpuviz.units import parse_size


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        "limit_gpu_memory(size): fail if the test's peak, above what was held before it, is higher (gpuviz)",
        "no_gpu_leak: fail if the test leaves tensors behind (gpuviz)",
    ):
        config.addinivalue_line("markers", line)


def _limit(item: pytest.Item) -> int | None:
    if (marker := item.get_closest_marker("limit_gpu_memory")) is None:
        return None
    if len(sizes := [*marker.args, *marker.kwargs.values()]) != 1:
        raise GpuvizError('give one size, as in limit_gpu_memory("2GiB")')
    return parse_size(sizes[0])


def pytest_runtest_setup(item: pytest.Item) -> None:
    try:
        _limit(item)
    except GpuvizError as error:
        raise pytest.fail.Exception(f"limit_gpu_memory: {error}", pytrace=False) from None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    limit, forbids_leaks = _limit(item), item.get_closest_marker("no_gpu_leak") is not None
    if limit is None and not forbids_leaks:
        return (yield)
    from .memory_checks import MemoryChecks

    with MemoryChecks() as checks:
        yield
        complaints = checks.complaints(limit, forbids_leaks=forbids_leaks)
    if complaints:
        pytest.fail("\n".join(complaints), pytrace=False)
    return None
