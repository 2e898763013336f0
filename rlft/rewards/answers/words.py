"""Choices and text, which are compared as they are written and never as maths."""

import re
from contextlib import suppress
from datetime import datetime

from rlft.rewards.answers.finding import Claim
from rlft.rewards.answers.notation import DISOWNS, MONTHS, OR, bare, is_unsure, plain, sentences, without_explanation

_LETTER = r"[(\[]? ?[A-J](?![A-Za-z\d'-]) ?[)\]]?"
_OPTIONS = re.compile(
    rf"(?:(?:[Oo]ptions?|[Cc]hoices?|选项|选) ?)?"
    rf"({_LETTER}(?:(?:[ ,;/&和]|\band\b)+{_LETTER})*|[A-H]{{2,6}}(?![A-Za-z\d]))(?:[.:] ?| |$|(?=[^\0-\x7f]))(.*)",
    re.DOTALL,
)
NAMED_OPTION = re.compile(r"(?<![\w'°-])(?<![Vv]itamin )(?<![Tt]ype )(?![AI] (?!and|is|or)[a-z])[A-J](?![\w'-])", re.A)
_LISTED = re.compile(r"(?:^|\s)\(?[A-J][.)](?:\s|$)")
_ARTICLE = re.compile(r"[AI] (?!and\b|is\b)[a-z]")
_REJECTED = re.compile(r"\b(?:is|are) (?:wrong|incorrect|not (?:right|correct|the answer))|错误|不正确|不对", re.I)
_IS_RIGHT = re.compile(r"(.*?) ?(?:(?:is|are) (?:the )?(?:correct|right|best|answer)|[是为]?正确)")
_IS = re.compile(r"\b(?:is|are|was|were)\b:?|'s\b|[是为]:?|(?<=\D):")
_THEREFORE = re.compile(r"(?:so|thus|hence|therefore)\b,? ?|(?:所以|因此),? ?", re.IGNORECASE)
_NEGATION = re.compile(r"\b(?:not|never|no|if)\b|n't|[不没错]", re.IGNORECASE)
_YES_OR_NO = re.compile(
    r"(yes|no|true|false|是的?|不是|否|对|错)[,.!。;] ?(?!.*\b(?:yes|no|true|false)(?:[,.!;]|$))", re.I | re.S
)
_GLOSSED = re.compile(r"(.+?) \([a-z]+(?: [a-z]+){2,}\)")
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%Y年%m月%d日", "%B %d %Y", "%d %B %Y", "%b %d %Y", "%d %b %Y")


def read_options(text: str) -> tuple[frozenset[str], str] | None:
    """The letters that `text` begins with, and the words that follow them."""
    text = bare(text)
    match = _OPTIONS.fullmatch(text.upper() if re.fullmatch(r"\(?[a-j]\)?", text) else text)
    if not match or _ARTICLE.match(text):
        return None
    return frozenset(re.findall(r"[A-J]", match[1])), match[2]


def chosen(claim: Claim) -> tuple[frozenset[str], str] | None:
    """The options that a claim picks. They are an empty set if it wavers, and None if it names no option."""
    for phrase in phrases(claim):
        if options := read_options(phrase):
            letters, label = options
            if claim.form == "prose" and label and not re.search(r"[.):\n]", phrase.partition(label)[0] + label[0]):
                continue  # the letter is a sentence's subject, which may say anything of it
            own_words = NAMED_OPTION.split(label)[0]
            wavers = _LISTED.search(label) or _REJECTED.search(own_words) or is_unsure(label) or is_unsure(phrase)
            return (frozenset() if wavers else letters), label
    return (frozenset(), "") if is_unsure(claim.text) or OR.search(claim.text) else None


def phrases(claim: Claim) -> list[str]:
    """The few parts of a claim that may be its answer: all of it, its opening, or what its conclusion says it is."""
    text = plain(claim.text)
    if not (lines := sentences(text)):
        return []
    found = [text, without_explanation(text)]
    if claim.form != "whole" and not any(map(is_unsure, lines)) and not (OR.search(text) or DISOWNS.search(text)):
        found += [match[1] for match in (_YES_OR_NO.match(text), _GLOSSED.fullmatch(bare(text))) if match]
    if len(lines) == 1 or _THEREFORE.match(lines[-1]):
        last = _THEREFORE.sub("", without_explanation(lines[-1]), count=1)
        subject, *rest = _IS.split(last)
        if not (is_unsure(last) or OR.search(last) or _NEGATION.search(subject) or DISOWNS.search(subject)):
            found += [match[1]] if (match := _IS_RIGHT.match(last)) else rest[:1] if len(rest) == 1 else []
    return found


def spelling(text: str) -> str:
    """What is left of a text without case, spacing, quotes and a leading article. A date is spelled one way."""
    text = " ".join(text.casefold().split())
    core = text.strip(" *.。!\"'《》「」")
    core = re.sub(r"^\(([^()]*)\)$", r"\1", core)
    core = re.sub(r"^(?:the|an?) (?=\w\w)|(?<=\b[a-z])\.(?![\d])", "", core)
    core = re.sub(rf"^(\d\d?)(?:st|nd|rd|th)? (?:of )?({MONTHS})$", r"\2 \1", core)
    if len(core) < 25 and re.search(r"\d{4}", core):
        for layout in _DATES:
            with suppress(ValueError):
                return datetime.strptime(re.sub(r"(?<=\d)(?:st|nd|rd|th)|,| of", "", core), layout).date().isoformat()
    # A space only matters between two letters or digits.
    return re.sub(r"(?<![a-z\d]) | (?![a-z\d])|(?<=\d) (?=[a-z])", "", core) or text
