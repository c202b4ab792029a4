"""Trials: short runs of the user's job that leave no trace. No other package runs the user's code."""
