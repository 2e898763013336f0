"""Decides what kind of thing a gold answer is, and holds each kind's rule."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any, ClassVar

from rlft.rewards.answers.finding import Claim, Claims, final_answer
from rlft.rewards.answers.notation import FUNCTIONS, OR, bare, is_unsure, plain, sentences, without_explanation
from rlft.rewards.answers.prose import asserts, conclusion, mentioned, stated
from rlft.rewards.answers.quantities import NUMBER, Quantity, quantity_of, read_quantity, same_quantity
from rlft.rewards.answers.units import Unit, read_unit
from rlft.rewards.answers.words import NAMED_OPTION, chosen, phrases, read_options, spelling

# A verdict, or the pairs of expressions that must all be equal for the answer to be right.
Verdict = bool | tuple[tuple[str, str], ...]

_WORD = re.compile(
    rf"(?<![\\\w{{^])(?!(?:{FUNCTIONS}|and)\b)(?:[A-Za-z]{{3,}}|[Ii][stfn]|[Ss]o|of|[Tt]o|be|[Aa][st]|by|[Ww]e|on)"
    r"(?![\w}^]):?|(?:(?![α-ωΑ-Ω或和])[^\W\0-\x7f])+:?"
)
_SEPARATOR = re.compile(r",? ?(?:\band\b|\bor\b|[或和]) ?")
_SIGN_OF_MATHS = re.compile(
    r"[\\^=<>]|[\w)] ?[-+*/] ?[\w(]|^-\w|\d ?[a-zα-ω(!]|\d\)?, ?\(?-?\d|\d (?:and|or) -?\d|\w\(\w|\|\w"
)
# Years, times, versions and phone numbers; then names such as H2O, R2-D2 and AC/DC.
_IDENTIFIER = re.compile(r"\d+(?:[-:./]\d+)+(?: ?[ap]\.?m)?|[^\\^=]*(?:[A-Za-z]\d|[A-Z]{2})[^\\^=]*")
_ARITHMETIC = re.compile(r"(?:[\d\s.,()+*/x-]|\\times|\\cdot|\\div)*")
_TRAILING_UNIT = re.compile(
    r"(?:(?<=[\d})])|(?<=pi))(?: ?(°[CF]?)| ((?!or |and )[^\W\d]{2,}(?:[ /][^\W\d]+){0,2}(?: ?\^\{?\d\}?)?))$"
)
_TEXT_UNIT = re.compile(r"\\(?:text|mathrm) ?\{[ ~]*([mgsLNJ])\}(?=(?:\^\{?\d\}?)?$)")
_LONG_NAMES = {"m": "meter", "g": "gram", "s": "second", "L": "liter", "N": "newton", "J": "joule"}
_SAME_CLAUSE = re.compile(r"(?!(?:and|as|but|if)\b)[a-z]+ [a-z][^\n,;(.]*|≈ ?[\d.]+")  # it describes the answer
_EXPLAINS = re.compile(
    r"\b(?:because|since|expla|check|verif|reason|step|wrong|incorrect|where|while|(?:is|are|does|do) ?n[o']t)"
    r"|因为|由于|解[析释]|理由|验[证算]|错误|不[正符是]",
    re.IGNORECASE,
)
_SHORT_PHRASE = re.compile(r"[\W_]*(?!thank)([a-z\d]+(?: [a-z\d]+)?|[\u4e00-\u9fff]{1,4})[^\w:!]*", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Gold:
    """A gold answer. Unless a subclass applies it is text, which a reply must spell the same."""

    kind: ClassVar[str] = "text"
    text: str

    def check(self, answer: Claims) -> Verdict:
        wanted = spelling(plain(self.text))
        if len(answer) > 1 and spelling(plain(", ".join(claim.text for claim in answer))) == wanted:
            return True
        return all(wanted in map(spelling, phrases(claim)) for claim in answer)

    def is_contested(self, rest: str) -> bool:
        """What follows an answer may name another one only to explain it, or on its way back to it."""
        last: list[bool] = []
        if (clause := _SAME_CLAUSE.match(rest := plain(rest))) and not (is_unsure(clause[0]) or OR.search(clause[0])):
            rest = rest[clause.end() :]
        for line in sentences(rest):
            named = self.named(line)
            if not (named and all(named)) and (is_unsure(line.rstrip("?")) or (named and OR.search(line))):
                return True
            last = named or last
        return bool(last) and not any(last) and not _EXPLAINS.search(rest)

    def named(self, sentence: str) -> list[bool]:
        """For each thing in a sentence that could be an answer of this kind, whether it is this one."""
        phrase = _SHORT_PHRASE.fullmatch(sentence)
        return [spelling(phrase[1]) == spelling(self.text)] if phrase else []


@dataclass(frozen=True, eq=False)
class Choice(Gold):
    """The reply picks these options and no other."""

    kind = "choice"
    letters: frozenset[str]
    label: str  # the option's own words, if the gold answer has them

    def check(self, answer: Claims) -> Verdict:
        picks = [pick for claim in answer if (pick := chosen(claim))]
        if not picks:
            return bool(self.label) and Gold(self.label).check(answer)
        for _, label in picks:  # "E. coli" is not "E. faecalis"
            if label and (spelling(label) != spelling(self.label) if self.label else self.is_contested(f", {label}")):
                return False
        sets = {letters for letters, _ in picks}
        one_by_one = {frozenset(letter) for letter in self.letters}
        return all(claim.text for claim in answer) and sets in ({self.letters}, one_by_one)

    def named(self, sentence: str) -> list[bool]:
        letters = NAMED_OPTION.findall(sentence)
        return [letter in self.letters and self.letters <= set(letters) for letter in letters]


@dataclass(frozen=True, eq=False)
class Number(Gold):
    """Every quantity that the reply puts forward has this value, in the gold answer's unit."""

    kind = "number"
    quantity: Quantity

    def check(self, answer: Claims) -> Verdict:
        pairs = []
        for claim in answer:
            text = plain(claim.text)
            text = conclusion(text) if claim.form == "prose" else text
            if "/" in self.text or "frac" in self.text:
                text = re.sub(r"(?<=[\d}]) ?≈.*", "", text)
            if (quantities := stated(text)) is not None:
                if not (quantities and all(same_quantity(self.quantity, each) for each in quantities)):
                    return False
                continue
            if len(answer) > 1 and read_options(text):  # it also names the option that has this value
                continue
            expression, unit = _expression(claim)
            expression = expression.rpartition("=")[2]
            # A sum that is not worked out may be the question again.
            is_maths = re.search(r"[\d\\]", expression) and not _ARITHMETIC.fullmatch(expression)
            if not (is_maths and _agree(self.quantity.unit, unit)):
                return False
            pairs.append((str(self.quantity.value), expression))
        return tuple(pairs) or any(not read_options(plain(claim.text)) for claim in answer)

    def is_contested(self, rest: str) -> bool:
        """A scale or a unit may stand outside the box."""
        match = NUMBER.match("1 " + plain(rest[:40].partition("\n")[0]))
        own = quantity_of(match) if match else None
        is_known = own and (own.value != 1 or (own.unit and own.unit.is_known))
        is_changed = own and is_known and not same_quantity(Quantity(Fraction(1), self.quantity.unit), own)
        return bool(is_changed) or super().is_contested(rest)

    def named(self, sentence: str) -> list[bool]:
        return [same_quantity(self.quantity, each) for each in mentioned(sentence)]


class Measure(Number):
    kind = "quantity"


class Expression(Gold):
    """The reply is the same mathematical object."""

    kind = "expression"

    def check(self, answer: Claims) -> Verdict:
        wanted, unit = _expression(Claim(self.text, "whole"))
        parts = [_expression(claim) for claim in answer]
        if not all(text and _agree(unit, own_unit) for text, own_unit in parts):
            return False
        texts = [text for text, _ in parts]
        if "," in wanted or "\\pm" in wanted:  # several boxes may be the parts of one answer
            texts = [", ".join(dict.fromkeys(texts))]
        return tuple((wanted, text) for text in texts if text.replace(" ", "") != wanted.replace(" ", "")) or True

    def named(self, sentence: str) -> list[bool]:
        is_own = "".join(plain(self.text).split()) in "".join(sentence.split())
        return [is_own] if re.search(r"[\d\\^=]", sentence) else super().named(sentence)


def _agree(gold: Unit | None, given: Unit | None) -> bool:
    return not (gold and given) or gold == given


def _expression(claim: Claim) -> tuple[str, Unit | None]:
    """The maths in a claim, and its unit. In a sentence that is the last stretch without words."""
    text = plain(_TEXT_UNIT.sub(lambda unit: f" {_LONG_NAMES[unit[1]]}", claim.text))
    text = conclusion(text) if claim.form == "prose" else text
    if is_unsure(text):
        return "", None
    text = bare(" ".join(text.split()) if claim.form == "whole" else without_explanation(text))
    text, unit = re.sub(r"(?<=[\d}]) ?≈ ?-?[\d.]+", "", text), None
    if (tail := _TRAILING_UNIT.search(text)) and (unit := read_unit(tail[1] or tail[2])):
        text = text[: tail.start()]
    stretches = [bare(part).lstrip(", ") for part in _WORD.split(text)]
    stretches = [part for part in stretches if re.search(r"[\w\\]", part)]
    if len(stretches) > 1 or (stretches and claim.form != "whole"):
        before, _, after = text.rpartition(stretches[-1])
        if len(stretches) == 1 or not (claim.form == "whole" or OR.search(stretches[-2])):
            text = stretches[-1] if asserts(before) and re.match(r"\W*(?:$|where|for|in )", after) else ""
    return _SEPARATOR.sub(", ", text).replace("°", "").strip(), unit


def gold_answers(cell: Any) -> list[Gold]:
    """The acceptable answers in a dataset's cell."""
    if isinstance(cell, list):
        return [gold for item in cell for gold in gold_answers(item)]
    if cell is None or (isinstance(cell, float) and not math.isfinite(cell)):
        return []
    gold = _read_gold(str(cell))
    return [gold] if gold else []


@lru_cache(maxsize=4096)
def _read_gold(cell: str) -> Gold | None:
    claims, _ = final_answer(cell)
    text = ", ".join(claim.text for claim in claims)
    if text.isascii() and text.isdigit():
        return Number(text, Quantity(Fraction(text), None))
    written = bare(plain(text))
    if not written:
        return Gold(text) if text else None
    is_solution = claims[0].form == "prose" and "=" in written and len(sentences(written)) > 1 and text[-1] in ".。"
    if is_solution and _WORD.search(written) and (found := stated(conclusion(written))) and len(found) == 1:
        return Number(str(found[0].value), Quantity(found[0].value, None))
    if (options := read_options(written)) and _is_choice(written, *options):
        return Choice(text, *options)
    if quantity := read_quantity(written):
        return (Measure if quantity.unit else Number)(text, quantity)
    return Expression(text) if _is_maths(_expression(Claim(text, "whole"))[0], written) else Gold(text)


def _is_choice(written: str, letters: frozenset[str], label: str) -> bool:
    if label:
        return bool(re.match(r"\(?[A-J][.):]", written))
    return not written.isalpha() or list(written.upper()) == sorted(letters)  # "ACD" is, and "DAD" is not


def _is_maths(expression: str, written: str) -> bool:
    if _IDENTIFIER.fullmatch(written) or not _SIGN_OF_MATHS.search(expression):
        return False
    return not _WORD.search(expression) or bool(re.search(r"\\[a-z]{2}|\^", expression))
