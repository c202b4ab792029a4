"""The search by which `fit` finds the largest batch or other size."""
