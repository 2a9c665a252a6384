"""What running inside a Slurm job means for tasks."""
