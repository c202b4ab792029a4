"""Blocks over time: their lifetimes, their addresses, the timeline and the ledger."""
