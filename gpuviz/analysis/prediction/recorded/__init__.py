"""What a recording holds of a job: its requests, and the facts about its models, calls and batches."""
