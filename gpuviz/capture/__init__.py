"""Watches the running job. This is the only package that uses torch, and it waits for the job to import it."""
