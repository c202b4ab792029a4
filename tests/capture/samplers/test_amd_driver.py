"""AmdDriver against a module that answers as AMD's documentation of `amdsmi` says. It has not met a real AMD GPU."""

import os
import sys
import types

import pytest

from gpuviz.capture.samplers.driver import Activity, AmdDriver, Reading, Usage


@pytest.fixture
def amdsmi(monkeypatch):
    addresses = {"first": "0000:0c:00.0", "second": "0000:c1:00.0", "part 0": "0001:22:00.0", "part 1": "0001:22:00.1"}
    shares = {os.getpid(): 30, 1: 5, 2: 7}
    module = types.SimpleNamespace(
        AmdSmiMemoryType=types.SimpleNamespace(VRAM=0),
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handles=lambda: list(addresses),
        amdsmi_get_gpu_device_bdf=addresses.get,
        amdsmi_get_gpu_driver_info=lambda handle: {"driver_version": "6.10"},
        amdsmi_get_gpu_memory_total=lambda handle, kind: {"first": 100, "second": 200}[handle],
        amdsmi_get_gpu_memory_usage=lambda handle, kind: 50,
        amdsmi_get_gpu_process_list=lambda handle: [
            {"pid": p, "memory_usage": {"vram_mem": n}} for p, n in shares.items()
        ],
    )
    monkeypatch.setitem(sys.modules, "amdsmi", module)
    return module


def test_a_device_is_found_by_its_pci_address(amdsmi):
    driver = AmdDriver()
    assert (driver.version, driver.usage({"pci": [0, 0xC1, 0]})) == ("6.10", Usage(200, 50, 30, 12))
    assert driver.usage({"pci": [1, 0x22, 0]}) == driver.usage({"pci": [None] * 3}) == Usage()


def test_totals_survive_a_refused_process_list(amdsmi):
    del amdsmi.amdsmi_get_gpu_process_list
    assert AmdDriver().usage({"pci": [0, 0x0C, 0]}) == Usage(100, 50)


def test_everything_is_unknown_without_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "amdsmi", None)
    assert (AmdDriver().version, AmdDriver().usage({"pci": [0, 0, 0]})) == (None, Usage())


@pytest.mark.parametrize(("answer", "readings"), [(37, [Reading(0, 37)]), ("N/A", [])])
def test_utilisation_comes_with_the_number_of_other_processes(amdsmi, answer, readings):
    amdsmi.amdsmi_get_gpu_activity = lambda handle: {"gfx_activity": answer}
    assert AmdDriver().activity({"pci": [0, 0x0C, 0]}) == Activity(readings, 2)
