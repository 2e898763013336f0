"""Failures that the command line reports in a few lines, without a traceback."""


class UserError(ValueError):
    """A mistake in the user's options or files: says what, where and how to mend it. Exit status 2."""


class RunError(RuntimeError):
    """A run cannot go on, because a reward, an engine or the machine failed. Exit status 1."""


class CollectiveError(RunError):
    """One rank failed where the others wait for it, so they cannot save the run together."""


class ServerLost(RunError):
    """A server failed or was restarted. It may come back, without the trainer's weights."""
