"""What rlft prints while a job runs."""

import io
import logging
import os
import sys
import unicodedata


def as_text(text: str) -> str:
    """Spell out control characters, so that a terminal shows a model's or a dataset's text and does not obey it."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") and c not in "\n\t" else c for c in text)


def notice(line: str) -> None:
    """Tell the user something, once however many processes run."""
    if os.environ.get("RANK", "0") == "0":
        print(as_text(f"Note: {line}"), file=sys.stderr)


class _Terminal(logging.StreamHandler):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + as_text(record.getMessage())


def log_to_terminal() -> None:
    """Show the package's log on stderr. The other ranks would only repeat rank 0."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a locale that lacks a character must not end a run
    logger = logging.getLogger("rlft")
    logger.handlers = [_Terminal(sys.stderr)]
    logger.propagate = False
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # peft imports it, and it advertises optional kernels
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
