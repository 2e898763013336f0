"""The `rlft` command."""
