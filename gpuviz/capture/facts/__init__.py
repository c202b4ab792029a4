"""What PyTorch knows exactly about the job: its models' modules and weights, and the device's workspaces."""
