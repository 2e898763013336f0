"""Which split a name stands for, and which of a dataset's splits a job reads."""

import re
from collections.abc import Iterable

from rlft.errors import UserError

TRAINING_SPLITS = ("train",)
HELD_OUT_SPLITS = ("validation", "test")
UNNAMED = ""  # the split of rows that nothing assigns to one

KEYWORDS = {
    "train": ("train", "training", "训练"),
    "validation": ("validation", "valid", "dev", "val", "验证"),
    "test": ("test", "testing", "eval", "evaluation", "holdout", "heldout", "tests", "evals", "测试", "评测"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|训练|验证|测试|评测")
_GLUED_TEST = re.compile(r"\B(?<!la)(?<!con)(?<!pro)(?<!unit)(?<!py)(?<!shor)(?<!fas)(?<!grea)test(?![a-z])")
_HELD_OUT = re.compile(r"(held|hold)[-_ ]out", re.I)


def kinds_of(name: str) -> set[str]:
    """The splits that a name mentions, as train_sft, testSet, mathtest and valdata do."""
    words = _WORD.findall(_GLUED_TEST.sub("_test", _HELD_OUT.sub("holdout", name)))
    stems = {re.sub("(dataset|set|data)s?$", "", word.lower()) for word in words}
    return {kind for kind, keywords in KEYWORDS.items() if stems.intersection(keywords)}


def pick_split(available: Iterable[str], wanted: tuple[str, ...], named: str | None, spec: str) -> str:
    """A split stands in for another only if the user names it, by appending its name to `spec`."""
    splits = list(available)
    listed = ", ".join(filter(None, splits)) or "none"
    if named:
        if named not in splits:
            raise UserError(f"It has no subset or split {named!r}. Its splits are: {listed}.")
        return named
    for kind in wanted:
        found = [kind] if kind in splits else [split for split in splits if kinds_of(split) == {kind}]
        if len(found) == 1:
            return found[0]
        if found:
            raise UserError(f"It has the splits {listed}. Choose one, like this: {spec}{found[0]}")
    others = [split for split in splits if not kinds_of(split)]
    if len(others) == 1 and (wanted == TRAINING_SPLITS or splits == others):
        return others[0]
    raise UserError(
        f"It has no {' or '.join(wanted)} split, only {listed}. Name the files that you mean, "
        f"or a split like this: {spec}{next(filter(None, splits))}"
    )
