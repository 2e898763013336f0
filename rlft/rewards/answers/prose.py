"""Picks out the numbers that a sentence puts forward. Words that are not known to assert a value assert none."""

import re

from rlft.rewards.answers.notation import DISOWNS, OR, bare, is_unsure, sentences, without_explanation
from rlft.rewards.answers.quantities import NUMBER, Quantity, in_digits, quantity_of

_VERBS = (
    "is|are|was|were|'s|be|been|become|equal|amount|come|has|have|had|own|hold|contain|keep|kept|left|leave|remain"
    "|get|got|give|gave|receive|collect|gain|win|won|lose|lost|make|made|produce|earn|save|owe|cost|pay|paid|spend"
    "|spent|charge|buy|bought|purchase|sell|sold|need|require|take|took|use|eat|ate|drink|drank|read|write|wrote"
    "|weigh|measure|last|travel|cover|drive|drove|walk|run|ran|work|score|pick|find|found|obtain|yield|order"
    "|complete|finish|fill|bake|plant|harvest|catch|caught|put|fit|add|raise|bring|brought|carry|carrie"
    "|(?:total|sum|average|profit|loss|cost|price|speed|rate|distance|length|area|volume|weight) of"
)
_ASSERTS = re.compile(
    r"(?:^|[=≈]|(?<![\d}])(?<![\d}] ):|"
    rf"\b(?:so|thus|hence|therefore),?|\b(?:{_VERBS})(?:e?[sd]|l?ing|led)?|[是为有得要用了共剩重长]下?|等于)"
    r"(?: ?\b(?:to|at|for|with|him|her|them|about|approximately|exactly|only|just|now|another)\b)*[ \"]*$",
    re.IGNORECASE,
)
_DENIES = re.compile(r"(?:not|n't|never) (?:\w+ to )?$|[不没][会能应该]*$|[非未]$", re.IGNORECASE)
_QUALIFIES = re.compile(
    r"\b(?:at (?:the |very )*(?:most|least)|plus|minus|less a)|\d-?ish|dots|以[上下内]|左右|分之|的.{1,3}$"
)
# "in 3 days" and "to read 120 pages" give the circumstances of an answer.
_CIRCUMSTANCE = re.compile(
    r"(?:\b(?:in|for|after|over|per|at|each|every|across|during|on|from|with|within|among|by|of|to [a-z]+)"
    r"(?: (?:the|all|those|these|her|his|their|first|last|next))* |第)$",
    re.IGNORECASE,
)
_ASIDE = re.compile(r"(?<=[\w%°]) \((?:[^()\d]*|[^()]*[\d)] ?[-+*/\\x=] ?[^()]*)\)|\([\u4e00-\u9fff]+\)|<<[^<>]*>>")
_ENUMERATION = re.compile(r"(\d [a-z ]+): \d+(?:(?:,|,? and) \d+)+$")  # as in "3 primes: 2, 5 and 7"
_PREMISE = re.compile(  # all that leads up to the last result
    r".*(?:\b(?:so|thus|hence|therefore|which means)\b,?|所以|因此"
    r"|(?:[-+*/x]|\\times|\\cdot|\\div) ?[$(]*[\d.]+[^=,;]*(?==))"
    r"|(?:since|if|because|after|when) .*(?:, | then )",
    re.IGNORECASE,
)
_CLAUSE = re.compile(r"(, |;|\b(?:and|or|but)\b|[或和])")
_OPERATOR = re.compile(r" ?(?:[+*^_}<>\\]|/(?! ?[a-z]{2}))|[-:.(]\d|!(?!\s+[A-Z])| [-x:] \d")


def conclusion(passage: str) -> str:
    """The last sentence with maths, and any one after it. One before it that differs only in its number is a rival."""
    lines = sentences(re.sub(r"(?m)^\d\d?\. (?=\S)", "", passage))
    found = [place for place, line in enumerate(lines) if re.search(r"[\d\\^=]", line)] or [len(lines) - 1]
    if not lines or found[-1] < len(lines) - 3 or any(map(is_unsure, lines[found[-1] :])):
        return ""
    last = [bare(lines[place]) for place in found[-2:]]
    frames = [re.split(r"-?\d+(?:[.,]\d+)*", line) for line in last]
    return " or ".join(last) if frames[1:] == frames[:1] and len(frames[0]) == 2 else last[-1]


def asserts(before: str) -> bool:
    """Whether these words state what follows them, as "she pays" does and "it exceeds" or "twice" do not."""
    match = _ASSERTS.search(before, max(0, len(before) - 50))
    return bool(match and not _DENIES.search(before[: match.start()][-30:]))


def stated(sentence: str) -> list[Quantity] | None:
    """The first quantity that a sentence asserts, and those after it. None if it may assert an expression instead."""
    if is_unsure(sentence) or DISOWNS.search(sentence):
        return []
    claim = without_explanation(sentence)
    text = _results(in_digits(claim if re.search(r"\d", claim) else sentence))
    values = (match for match in NUMBER.finditer(text) if not _OPERATOR.match(text, match.end()))
    first = next((match for match in values if asserts(text[: match.start()])), None)
    if first is None or not (quantity := quantity_of(first)):
        return None
    rest = text[first.end() :]
    is_open = OR.search(text[: first.start()]) or (OR.search(rest) and not re.search(r"\d", OR.split(rest)[-1]))
    if is_open or _QUALIFIES.search(text, first.start()):  # as in "12 or more"
        return []
    return [quantity, *mentioned(rest)]


def mentioned(text: str) -> list[Quantity]:
    """Every quantity that could be meant as an answer. Beside an "or", all could."""
    found = NUMBER.finditer(text := in_digits(text))
    main = (m for m in found if OR.search(text) or not _CIRCUMSTANCE.search(text, max(0, m.start() - 40), m.start()))
    return list(filter(None, map(quantity_of, main)))


def _results(text: str) -> str:
    """Without premises, asides and the left sides of equations."""
    text = _ASIDE.sub(lambda aside: aside[0] if OR.search(aside[0]) else "", _ENUMERATION.sub(r"\1", text))
    if (premise := _PREMISE.match(text)) and re.search(r"\d", text[premise.end() :]) and not OR.search(text):
        text = text[premise.end() :]
    text = re.sub(r"^\[([^][]*)\]$|^\(([^()]*)\)$|^[-*•] (?=\D)", r"\1\2", text)
    text = re.sub(r"^(-?[\d.]+) ?=(?= ?-?[\d.]+$)", r"\1, ", text)  # "1 = 3" works nothing out
    return "".join(re.sub(r"^.*(?<![<>!])[=≈]", "=", clause) for clause in _CLAUSE.split(text)).strip()
