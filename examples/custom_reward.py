"""A reward of your own, with partial credit so that a weak model still has better and worse replies to learn from."""

import re

from rlft.rewards import ORM, orms


class IsoDate(ORM):
    """A quarter for each right part of the date, and a quarter for saying nothing else."""

    # Each column of the dataset arrives as a list, with one entry per completion.
    def __call__(self, completions: list[str], iso: list[str], **kwargs: object) -> list[float]:
        return [score(reply.strip(), wanted) for reply, wanted in zip(completions, iso, strict=True)]


def score(reply: str, wanted: str) -> float:
    date = re.search(r"(\d{4})-(\d\d)-(\d\d)", reply)
    if not date:
        return 0.0
    right_parts = sum(given == part for given, part in zip(date.groups(), wanted.split("-"), strict=True))
    return (right_parts + (date[0] == reply)) / 4


orms["iso_date"] = IsoDate
