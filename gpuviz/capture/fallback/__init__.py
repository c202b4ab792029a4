"""Slower and less detailed sources, for when the native tracker cannot be used."""
