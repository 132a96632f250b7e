"""What a run directory holds: checkpoints, settings, metrics and trackers. Also SLURM, and Lightning's loop."""
