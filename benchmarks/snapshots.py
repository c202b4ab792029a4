"""A million-event snapshot: its first picture beside `pickle.load`, and its exported page. Needs no GPU or torch."""

import pickle
import tarfile
import tempfile
import time
from pathlib import Path

import gpuviz
from gpuviz.views.screen import Screen

EVENTS = 1_000_000


def million_events() -> dict:
    """A real trace over and over, with everything freed in between. Only frames are shared, as in torch's own."""
    with tarfile.open(Path(__file__).parent.parent / "tests/data/h100.tar.xz") as archive:
        snapshot = pickle.load(archive.extractfile("varlen.pickle"))
    trace, entries = snapshot["device_traces"][0], []
    live = [block for segment in snapshot["segments"] for block in segment["blocks"] if block["state"] != "inactive"]
    ending = [
        (action, b["address"], b["requested_size"]) for b in live for action in ("free_requested", "free_completed")
    ]
    ending += [("segment_free", segment["address"], segment["total_size"]) for segment in snapshot["segments"]]
    frees = [trace[-1] | {"action": action, "addr": address, "size": size} for action, address, size in ending]
    for turn in range(EVENTS // len(trace)):
        shift, lists = turn * (trace[-1]["time_us"] - trace[0]["time_us"] + 1000), {}
        for entry in trace + frees:
            frames = lists.setdefault(id(entry["frames"]), list(entry["frames"]))
            entries.append(entry | {"time_us": entry["time_us"] + shift, "frames": frames})
    return snapshot | {"device_traces": [entries[: -len(frees)]], "external_annotations": []}


with tempfile.TemporaryDirectory() as folder:
    (file := Path(folder, "snapshot.pickle")).write_bytes(pickle.dumps(million_events()))
    began = time.perf_counter()
    with file.open("rb") as stream:
        loaded = pickle.load(stream)
    loading = time.perf_counter() - began
    del loaded
    began = time.perf_counter()
    session = gpuviz.open(file)
    Screen(session._run).draw()
    picture = time.perf_counter() - began
    (device,) = session.report()["devices"]
    times = f"pickle.load {loading:.2f} s, first picture {picture:.2f} s (x{picture / loading:.2f})"
    print(f"{device['events']:,} events: {times}")
    print(f"Exported page: {session.export(Path(folder, 'page.html')).stat().st_size / 1e6:.1f} MB")
