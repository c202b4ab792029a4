"""Finds where a job's steps begin and end."""
