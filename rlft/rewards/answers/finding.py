"""Finds what a text puts forward as its final answer, whatever kind of thing that is."""

import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from rlft.rewards.answers.reasoning import after_reasoning

MAX_CHARS = 4000  # of an answer, and of the text that is read around a marked one
_MAX_MARKS = 64  # boxes or tags that are read, from the last one back


class Claim(NamedTuple):
    """One candidate. A reply that hedges makes several, and is only right if all of them are."""

    text: str
    # "whole": the answer alone, as in a box. "lead": it comes first, as after "answer:". "prose": it is not marked.
    form: Literal["whole", "lead", "prose"]


Claims = tuple[Claim, ...]
Answer = tuple[Claims, str]  # with what the text goes on to say
_Span = tuple[int, int, str]  # where a mark begins and ends, and what it holds

_BRACE = re.compile(r"(?<!\\)[{}]")
_BOX = re.compile(r"\\boxed ?\{")
_OPEN_BOX = re.compile(r"\\boxed ?\{[^{}]*$")
_TAGS = (("<answer>", "</answer>"), ("<SOLUTION>", "</SOLUTION>"))
_CUE = re.compile(
    r"(?=[tmfcabr])(?:\b(?:the|my) )?(?:final[ _]|correct )?(?<!wrong )(?<!incorrect )"
    r"(?:(?<![a-z])answers?|(?:correct|best|right) (?:option|choice)s?)\b[ *\"]{0,4}"
    r"(?:(?:is|are|would be|should be|must be|will be)\b[ *]{0,4}[:：]?|[:：=]|(?<=final answer)[ *]{0,4}(?=\n))"
    r"|\bI(?:'ll| will| would|'d)? (?:pick|choose|select|go with)\b"
    r"|(?<!错误)答案[ *]{0,4}(?:(?:应该|应|就)?[是为选][:：]?|[:：】])|答[:：]|(?:故|应|所以|因此|我)选择?[:：]?",
    re.IGNORECASE,
)
_LINE = re.compile(
    r"(?<=\":)\s*(?:\"([^\"]*)\"|([^,}\n]*))"  # a value in JSON
    r"|[\s*:：]*(\\\[.*?\\\]|\$\$.*?\$\$"  # display maths
    r"|.*?(?:(?=(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bMrs)\.\**\s|[。\n])|$))",  # a sentence; "B." and "Dr." end none
    re.DOTALL,
)
_WORKING = re.compile(r"(?:to \w+ th|first\b,|let\b|we (?:need|can|first)|step \d|首先|设|解)", re.IGNORECASE)
_COMMENT = re.compile(r"[a-z]{2,} [a-z]|[a-z]{5}|(?:正确|合理|对)的")  # as in "this answer is reasonable"
_RETRACTION = re.compile(
    r"(?:(?<=[.!?\n,;])|\bbut)\s{0,3}(?:no(?=,)|wait|actually|scratch that|correction|oops)\b ?[,.:!]"
    r"|\b(?:that|this|it|which)(?: answer)?(?:'s| is| was) (?:wrong|incorrect|not (?:right|correct)|a mistake)"
    r"|^[\s$*\\)\]]{0,9}is (?:wrong|incorrect|not)\b|(?<=[。，\n])(?:等等|不对)",
    re.IGNORECASE,
)
_BEFORE = re.compile(r"(?:(\S+),? or|(\S+)或者?|(?:^|\n|[,:] |is |are )(-?[\d.]+)[,;]|\bnot|n't|不是)[\s$*\\(\[]*$")
_RIVAL_ENDINGS = ("or", "或", "或者", ",", ";", "not", "n't", "不是")  # saves most replies that search
# Between two marked answers, these words show that the first was only a step, or has been corrected.
_MOVES_ON = re.compile(
    r"\b(?:so|thus|hence|therefore|then|next|now|step|total|in all|final(?:ly)?|but|however|wait|actually|correct\w*"
    r"|mistake|wrong|instead|gives|get)\b|所以|因此|最终|最后|综上|总共|一共|更正|不对|故",
    re.IGNORECASE,
)
_HEDGES = re.compile(r"\b(?:or|also|maybe|perhaps|might|alternatively|otherwise|if)\b|或|也|可能", re.IGNORECASE)


def final_answer(text: str, cut_off: bool = False) -> Answer:
    """A reply that was cut off has reached no conclusion, so there only a marked answer counts."""
    text = after_reasoning(text).strip()
    if text.isdigit():
        return _as_it_is(text)
    for opening, closing in _TAGS:
        if answer := _marked(text, _blocks(text, opening, closing), _narrowed):
            return answer
    answer = _narrowed(text, "prose")
    return ((), "") if cut_off and answer[0][0].form == "prose" else answer


def _narrowed(text: str, form: Literal["whole", "prose"] = "whole") -> Answer:
    if text.isdigit():
        return _as_it_is(text)
    if "#" in text and (answer := _marked(text, _hash_lines(text), _narrowed)):
        return answer
    if "\\" in text and (answer := _marked(text, _boxes(text), _as_it_is)):
        return answer
    if form == "whole" and len(text) > MAX_CHARS:
        return _as_it_is(text)
    text = _RETRACTION.split(text[-MAX_CHARS:])[-1]
    return _marked(text, _statements(text), _as_lead) or ((Claim(text.strip(), form),), "")


def _as_it_is(text: str) -> Answer:
    return (Claim(text.strip() if len(text) <= MAX_CHARS else "", "whole"),), ""


def _as_lead(text: str) -> Answer:
    return (Claim(text, "lead"),), ""


def _marked(text: str, spans: Iterator[_Span], read: Callable[[str], Answer]) -> Answer | None:
    """The last of `spans`, which run backwards, with every rival that the text leaves standing beside it."""
    if (last := next(spans, None)) is None:
        return None
    start, end, inside = last
    claims, rest = read(inside)
    for _, (begins, ends, earlier) in zip(range(_MAX_MARKS), spans, strict=False):
        gap = text[max(ends, start - 300) : start]
        if earlier != inside and _MOVES_ON.search(gap) and not _HEDGES.search(gap[-60:]):
            break
        claims, start = read(earlier)[0] + claims, begins
    lead_in = text[max(0, start - 40) : start]
    if lead_in.rstrip(" \n$*\\([").endswith(_RIVAL_ENDINGS) and (before := _BEFORE.search(lead_in)):
        claims = (Claim("".join(before.groups("")), "prose"), *claims)
    if (after := text[end : end + MAX_CHARS]).strip(" \n$*.。\\)]"):
        *taken_back, after = _RETRACTION.split(after)
        if taken_back:
            return _narrowed(after, "prose")
        if read is not _as_lead and (later := next(_statements(after), None)) and not _COMMENT.match(later[2]):
            claims += (Claim(later[2], "lead"),)
        rest += _OPEN_BOX.sub("", after)
    return claims if len(claims) == 1 else tuple(dict.fromkeys(claims)), rest


def _blocks(text: str, opening: str, closing: str) -> Iterator[_Span]:
    start = len(text) if ">" in text else 0
    while (end := text.rfind(closing, 0, start)) >= 0 and (start := text.rfind(opening, 0, end)) >= 0:
        yield start, end + len(closing), text[start + len(opening) : end].strip()


def _hash_lines(text: str) -> Iterator[_Span]:
    """GSM8K's closing line, and any like it that comes right before."""
    before, mark, after = text.rpartition("####")
    line, _, rest = after.strip().partition("\n")
    is_heading = rest and (not line[0].isdigit() or " " in line.strip())  # in Markdown
    if not (mark and line) or is_heading:
        return
    yield len(before), len(text) - len(rest), line.strip()
    before, mark, line = before.rpartition("####")
    if mark and len(line.split()) == 1 and line.strip()[0].isdigit():
        yield len(before), len(before) + len(mark + line), line.strip()


def _boxes(text: str) -> Iterator[_Span]:
    limit = len(text)
    while (start := text.rfind("\\boxed", 0, limit)) >= 0:
        if box := _BOX.match(text, start):
            depth = 1
            for brace in _BRACE.finditer(text, box.end(), limit):
                depth += 1 if brace.group() == "{" else -1
                if depth == 0:
                    yield start, brace.end(), text[box.end() : brace.start()]
                    break
        limit = start


def _statements(text: str) -> Iterator[_Span]:
    """What follows "the answer is" and its like, up to the end of the line or the next such words."""
    cues = list(_CUE.finditer(text))[-_MAX_MARKS:]
    limits = [*(cue.start() for cue in cues[1:]), len(text)]
    lines = ((cue, _LINE.match(text, cue.end(), limit)) for cue, limit in zip(cues, limits, strict=False))
    spans = [(cue.start(), line.end(), "".join(line.groups("")).strip()) for cue, line in lines if line]
    spans = [span for span in spans if span[2] and not _WORKING.match(span[2])]
    return reversed([span for span in spans if not _COMMENT.match(span[2])] or spans)
