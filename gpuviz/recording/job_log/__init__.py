"""What gpuviz prints to the job's own log: an out-of-memory error, a hang, and the summary at exit."""
