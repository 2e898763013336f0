"""The trainer's side of `rlft deploy`."""
