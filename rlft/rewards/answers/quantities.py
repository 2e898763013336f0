"""Numbers and quantities: reads them exactly, and compares them."""

import re
from decimal import Context, Decimal
from fractions import Fraction
from typing import NamedTuple

from rlft.rewards.answers.notation import bare
from rlft.rewards.answers.units import Unit, read_unit

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"k": 10**3, "bn": 10**9, "lakh": 10**5, "crore": 10**7, "百": 100, "千": 10**3, "万": 10**4, "亿": 10**8}
_MONEY_SCALES = {"K": 10**3, "M": 10**6, "m": 10**6, "B": 10**9}
_SCALE = r"(?ai:(?:dozen|hundred|thousand|[mb]illion|trillion|bn|lakh|crore)s?)\b|k\b|[百万亿]|千(?![米克瓦焦卡帕])"
_LINKING_WORDS = (
    "a|an|the|and|or|but|so|to|of|in|on|at|by|for|from|with|after|before|over|is|are|was|were|will|would|has|have|had"
    "|each|every|that|than|as|if|left|total|altogether|more|less|fewer|remain|remaining|long|old|tall|away|now|makes"
)
_UNIT_WORD = (
    rf"(?!(?:{_LINKING_WORDS})\b)(?:[A-Za-zμΩ°%¢$€£]+|\\Omega|(?:(?![或和到至了是为有共需用得])[\u4e00-\u9fff])+)"
)
_UNIT_PART = rf"{_UNIT_WORD}(?: ?\^ ?(?:\{{-?\d\}}|-?\d))?"
_SIGN = r"(?P<sign>[-+] ?|negative |minus |负)?(?P<money>[$€£¥₹] ?)?(?P<inner_sign>(?<=[$€£¥₹])-)?"
_FRACTION = (
    r"(?:(?P<whole>\d+)(?: |又| and |(?=\\)))?"
    r"(?P<fraction>\\frac ?(?:\{-?\d+\}|\d) ?(?:\{\d+\}|\d)|\d+ ?/ ?\d+(?!\.?\d))"
)
_DECIMAL = (
    r"(?P<digits>\d+(?:\.(?:\d+|(?=\\)))?|\.\d+)(?:\\(?:overline|bar) ?\{(?P<repeated>\d+)\})?"
    r"(?:(?:[eE]| ?(?:\\times|\\cdot|[x*]) ?10 ?\^ ?[{(]?)(?P<exponent>[-+]?\d{1,3})(?!\d)[})]?)?"
)
NUMBER = re.compile(
    rf"(?<![A-Za-z\d.]){_SIGN}(?:{_FRACTION}|{_DECIMAL})(?P<half> and a half)?(?P<scale>(?: ?(?:{_SCALE})){{0,3}})"
    rf"(?P<unit> ?(?:in$|{_UNIT_PART}(?:(?: ?/ ?| ?\\cdot ?| an? (?=hour)| ){_UNIT_PART}){{0,3}}))?"
)
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?!\d|,\d)")
_ENGLISH = [
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
    *("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"),
]
_CHINESE = ["", *"一二三四五六七八九"]
_SPELLED = {word: n if n <= 20 else (n - 18) * 10 for n, word in enumerate(_ENGLISH)} | {"零": 0, "两": 2}
_SPELLED |= {f"{_ENGLISH[n // 10 + 18]}-{_ENGLISH[n % 10]}": n for n in range(21, 100) if n % 10}
_SPELLED |= {_CHINESE[n // 10] * (n >= 20) + "十" * (n >= 10) + _CHINESE[n % 10]: n for n in range(1, 100)}
_MAY_BE_SPELLED = re.compile(r"\b(?<!no )(?<!the )(?<!this )(?<!that )[^\W\d][\w-]*\b(?! of\b)", re.IGNORECASE)
_PRECISE = Context(prec=30)


class Quantity(NamedTuple):
    value: Fraction
    unit: Unit | None


def same_value(a: Fraction, b: Fraction) -> bool:
    """They are equal, or one does not end and the other is it rounded to four significant digits or more."""
    decimals = (_PRECISE.divide(each.numerator, each.denominator).normalize(_PRECISE) for each in (a, b))
    short, long = sorted(decimals, key=_digits)
    if not 4 <= _digits(short) < 20 or _digits(long) < 15 or 1 in (a.denominator, b.denominator):
        return a == b
    return Context(prec=_digits(short)).plus(long) == short


def _digits(number: Decimal) -> int:
    return len(number.as_tuple().digits)


def same_quantity(gold: Quantity, given: Quantity) -> bool:
    """A unit that only one side names is taken to be the question's. A percentage may also be given as its fraction."""
    if gold.unit and given.unit:
        names = {frozenset(base.rstrip("CF") for base, _ in each.powers) for each in (gold.unit, given.unit)}
        is_degrees = names == {frozenset("°")} and ("°", 1) in gold.unit.powers | given.unit.powers
        counts_more = not gold.unit.is_known and gold.unit.powers <= given.unit.powers  # "12 red apples"
        if gold.unit.powers != given.unit.powers and not (is_degrees or counts_more):
            return False
        return same_value(gold.value, given.value * given.unit.factor / gold.unit.factor)
    expected, actual = (q.value / 100 if q.unit and ("%", 1) in q.unit.powers else q.value for q in (gold, given))
    return same_value(gold.value, given.value) or same_value(expected, actual)


def in_digits(text: str) -> str:
    """Without separators of thousands, and with number words read. Beside digits, "one" is a pronoun."""
    unread = "one" if re.search(r"\d", text := bare(text)) else ""
    text = _MAY_BE_SPELLED.sub(lambda m: m[0] if (w := m[0].lower()) == unread else str(_SPELLED.get(w, m[0])), text)
    return _THOUSANDS.sub(lambda match: re.sub(r"\D", "", match.group()), text)


def read_quantity(text: str) -> Quantity | None:
    """The quantity that is the whole of `text`."""
    match = NUMBER.fullmatch(re.sub(r"^\[(.*)\]$", r"\1", in_digits(text)))
    if not match or (re.search(r"\d[A-Za-z]$", match.group()) and not match["money"]):  # 2m and 2k may be algebra
        return None
    return quantity_of(match, strict=True)


def quantity_of(match: re.Match, strict: bool = False) -> Quantity | None:
    value = _value(match)
    words, money = (match["unit"] or "").strip(), (match["money"] or "").strip()
    if value is None:
        return None
    if money:
        value *= _MONEY_SCALES.get(words.partition(" ")[0], 1)
        return Quantity(value, read_unit(money))
    if not words:
        return Quantity(value, None)
    # In a sentence other words follow the unit: "3 hours driving", "5米长".
    ends = [len(words)] if strict else [i for i in range(min(len(words), 60), 0, -1) if _may_end(words, i)]
    names = [words[:end] for end in ends] + ([] if strict else [words[:end].lower() for end in ends])
    units = list(filter(None, map(read_unit, names)))
    return Quantity(value, next((unit for unit in units if unit.is_known), units[0])) if units else None


def _may_end(words: str, index: int) -> bool:
    return (
        index == len(words)
        or (words[index] == " " and not words[index:].startswith((" per", " /", " ^", " \\")))
        or (words[index] >= "\u4e00" and words[index] != "每")
    )


def _value(match: re.Match) -> Fraction | None:
    if match["fraction"]:
        parts = re.findall(r"\{(-?\d+)\}|(\d)" if "frac" in match["fraction"] else r"(\d+)()", match["fraction"])
        top, bottom = (int("".join(part)) for part in parts)
        if not bottom:
            return None
        value = int(match["whole"] or 0) + Fraction(top, bottom)
    else:
        number = Decimal(f"{match['digits']}e{match['exponent'] or 0}")
        is_float = "." in match["digits"] and _digits(number) in (16, 17)  # 0.30000000000000004 means 0.3
        value = Fraction(Context(prec=15).plus(number) if is_float else number)
        if repeated := match["repeated"]:
            value += Fraction(int(repeated), 10 ** len(repeated) - 1) / 10 ** len(match["digits"].partition(".")[2])
    value += Fraction(bool(match["half"]), 2)
    for scale in re.findall(_SCALE, match["scale"]):
        value *= _SCALES[scale.lower().removesuffix("s")]
    return -value if match["inner_sign"] or (match["sign"] or "+").strip() != "+" else value
