"""Reads recordings, snapshots, Flight Recorder dumps and profiler traces. Start at opening.py."""
