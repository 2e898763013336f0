"""Continuous batching over a paged cache, for any model that can read and write one."""
