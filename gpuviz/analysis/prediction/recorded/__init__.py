"""What a recording holds of a job: its allocations, and the facts about its models, calls and batches."""
