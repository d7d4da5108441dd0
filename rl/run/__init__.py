"""What a run leaves and reports: its folder, checkpoints, metrics and trackers; and sweeps of runs."""
