"""Picks out the number that a sentence puts forward, with any that it offers beside it."""

import re
from itertools import pairwise

from rlft.rewards.answers.notation import OR, bare, is_unsure, sentences, without_explanation
from rlft.rewards.answers.quantities import NUMBER, Quantity, in_digits, quantity_of

_ASIDE = re.compile(r"(?<=[\w%°]) \([^()]*\)|\([\u4e00-\u9fff]+\)|<<[^<>]*>>")
_RIVAL_ASIDE = re.compile(r"\bor\b|或|\d if\b|\(-?[\d.]+\)")
_ENUMERATION = re.compile(r"(\d [a-z ]+): \d+(?:(?:,|,? and) \d+)+$")  # as in "3 primes: 2, 5 and 7"
_CLAUSE = re.compile(r"(, |;|\b(?:and|or|so|but)\b|[或和])")
_OPERATOR_BEFORE = re.compile(r"(?:[-+*/^_{<>|(]|\d:|\d [x:]|\\[a-zA-Z]+)[ (]*$")
_OPERATOR_AFTER = re.compile(r" ?(?:[+*^_}<>\\]|/(?! ?[a-z]{2}))|[-:.(]\d|!(?!\s+[A-Z])| [-x:] \d")
# After these words a number is not itself the answer.
_DENIED = re.compile(
    r"(?:\b(?:not|than|except|anything but|twice|plus|divided by|(?:root|square|cube|half|log|multiple) of)"
    r"|n't|\d times|不是|不等于|大于|小于|超过|根号)(?: be| equal to)? ?$"
)
# "in 3 days" and "for 5 people" give the circumstances of an answer.
_CIRCUMSTANCE = re.compile(
    r"\b(?:in|for|after|over|per|at|each|every|across|during|on|from|with|within|among|by|out of|of (?=the|her|his)\w+)"
    r"(?: (?:the|all|those|these|her|his|their))?(?: (?:first|last|next))? $|第$",
    re.IGNORECASE,
)
_PURPOSE = re.compile(r" to \w+ (?:(?:all|the|those|these|her|his|their) )*")  # as in "5 hours to read 120 pages"
_LISTED = re.compile(r"(?:[\s,;/~()和到至]|and|to|then)*")


def conclusion(passage: str) -> str:
    """The last sentence that has a number. If the one before differs only in its number, they are alternatives."""
    lines = [line for line in sentences(passage) if re.search(r"\d", line)] or [passage]
    frames = [re.split(r"-?\d+(?:[.,]\d+)*", bare(line)) for line in lines[-2:]]
    is_list = len(frames) == 2 and frames[0] == frames[1] and len(frames[0]) == 2
    return " or ".join(map(bare, lines[-2:])) if is_list or OR.match(lines[-1]) else lines[-1]


def stated(sentence: str, is_marked: bool) -> list[Quantity] | None:
    """The quantities that a sentence puts forward. None if it puts forward an expression instead."""
    if is_unsure(sentence):
        return []
    claim = without_explanation(sentence)
    text = _results(in_digits(claim if re.search(r"\d", claim) or is_marked else sentence))
    if not (found := list(NUMBER.finditer(text))):
        return None
    main = [match for match in found if not _CIRCUMSTANCE.search(_before(match))]
    if OR.search(text) or not main:  # every number is then a candidate, and "12 or more" names none
        main = found if re.search(r"\d", OR.split(text)[-1]) else []
    elif not is_marked or text[: main[0].start()].strip("= "):
        main = _last_list(main)
    if any(_DENIED.search(_before(match)) for match in main):
        return []
    quantities = [None if _is_operand(match) else quantity_of(match) for match in main]
    return None if None in quantities else [each for each in quantities if each]


def _last_list(numbers: list[re.Match]) -> list[re.Match]:
    """A sentence builds up to its last number. Those that are listed with it are its rivals."""
    rivals = numbers[-1:]
    for later, earlier in pairwise(reversed(numbers)):
        gap = later.string[earlier.end() : later.start()]
        if _LISTED.fullmatch(gap):
            rivals.append(earlier)
            continue
        is_result = _before(earlier).rstrip().endswith("=") or _PURPOSE.fullmatch(gap)
        return [earlier] if is_result and len(rivals) == 1 and not _CLAUSE.search(gap) else rivals
    return rivals


def _results(text: str) -> str:
    """Without asides and the left sides of equations. An equals sign is kept where something was worked out."""
    text = _ENUMERATION.sub(r"\1", text)
    text = _ASIDE.sub(lambda aside: aside.group() if _RIVAL_ASIDE.search(aside.group()) else "", text)
    text = re.sub(r"^\[([^][]*)\]$|^\(([^()]*)\)$|^[-*•] (?=\D)", r"\1\2", text)
    text = re.sub(r"^(-?[\d.]+) ?=(?= ?-?[\d.]+$)", r"\1, ", text)  # "1 = 3" works nothing out
    clauses = [re.split(r"(?<![<>!])[=≈]", clause) for clause in _CLAUSE.split(text)]
    return "".join("=" * bool(re.search(r"(?<![_{])\d", "".join(left))) + right for *left, right in clauses).strip()


def _before(match: re.Match) -> str:
    return match.string[max(0, match.start() - 30) : match.start()]


def _is_operand(match: re.Match) -> bool:
    follows_value = match["sign"] and re.search(r"(?:[\d)}]|\b[a-z]) ?$", _before(match))
    after = _OPERATOR_AFTER.match(match.string, match.end())
    return bool(follows_value or after or _OPERATOR_BEFORE.search(_before(match)))
