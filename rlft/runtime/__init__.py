"""Processes and threads: the ranks and their mesh, the watchdog, worker processes and event loops."""
