"""Watches the running program. The only package that touches torch, and it never imports it first."""
