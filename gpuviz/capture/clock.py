"""Unix time that never steps: the boot clock, pinned to the wall clock once. The tracker's C++ uses the same."""

import time

_BOOT = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
boot_to_unix = 0


def synchronise() -> None:
    """Only between recordings."""
    global boot_to_unix
    readings = [(time.time_ns(), time.clock_gettime_ns(_BOOT)) for _ in range(5)]
    boot_to_unix = max(unix - boot for unix, boot in readings)  # the pair read closest together


def now() -> int:
    return time.clock_gettime_ns(_BOOT) + boot_to_unix


synchronise()
