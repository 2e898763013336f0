"""Options of every job, and their checks. Nothing here imports torch."""
