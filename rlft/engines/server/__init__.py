"""The side of `rlft deploy`. It runs without the training dependencies."""
