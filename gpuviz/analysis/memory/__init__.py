"""Verdicts on one device's memory: why it ran out, what leaks, what is wasted, and which setting would fit."""
