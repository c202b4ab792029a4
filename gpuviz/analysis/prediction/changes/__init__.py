"""Each change to a job, as a function from one workload to another."""
