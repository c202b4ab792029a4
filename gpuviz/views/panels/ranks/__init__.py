"""The Collectives tab."""
