"""A recording's life: its start and end, its identity, its child processes, and what it prints to the job's log."""
