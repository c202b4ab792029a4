"""Unix time that never jumps: the boot clock plus a fixed offset. The native tracker uses the same clock."""

import time

_BOOT = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
boot_to_unix = 0


def synchronise() -> None:
    """Measure the offset again. Call it only between recordings, since it makes the clock jump."""
    global boot_to_unix
    readings = [(time.time_ns(), time.clock_gettime_ns(_BOOT)) for _ in range(5)]
    boot_to_unix = max(unix - boot for unix, boot in readings)  # That picks the pair with the least delay.


def now() -> int:
    return time.clock_gettime_ns(_BOOT) + boot_to_unix


synchronise()
