"""What the card after an OOM says, in a notebook or in the job's log."""
