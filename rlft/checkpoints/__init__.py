"""Reading checkpoints without torch: whether they are whole, and what they add to a job's options."""
