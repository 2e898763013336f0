"""What a run keeps and shows: its folder, checkpoints, logs and report."""
