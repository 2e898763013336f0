"""Expressions, equations, sets and tuples. These need sympy, which runs in a process that can be killed."""

import logging
import re
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import verify

from rlft.rewards.answers.notation import FUNCTIONS
from rlft.rewards.answers.quantities import same_value

_DIGITS = 400
_MAX_DEPTH = 12  # of brackets; the parser's time grows steeply with it
# By default the parser would drop the m of 2m as a unit, and take R and r for one symbol.
_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_PIECES = re.compile(r"\\?[{}]|[()\[\],;]")
_NAMED = re.compile(r"([A-Za-z](?:_\{?\w+\}?)?) ?=")


def make_verifier() -> Callable[[tuple[str, str]], bool]:
    """math-verify runs without its own time limits, which cannot interrupt C code."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    _same("\\frac{x}{2}", "0.5x")  # build the parser outside any time limit
    return lambda pair: _same(*pair)


def _same(gold: str, given: str) -> bool:
    """Collections are compared item by item: in order within brackets, and in any order otherwise."""
    (brackets, expected), (own_brackets, actual) = _items(gold), _items(given)
    if len(expected) == 1 or len(actual) == 1:
        return _same_object(_parse(gold), _parse(given))
    if len(expected) != len(actual):
        return "\\pm" in gold + given and _same_object(_parse(gold), _parse(given))
    names = {match[1][0] for item in expected if (match := _NAMED.match(item))}
    by_place = len(names) > 1 and "=" not in given  # x=2, y=3 against (2, 3)
    if brackets not in ("", "{}") or by_place:
        fits = own_brackets == brackets or (by_place and own_brackets == "()")
        fits |= not own_brackets and (brackets == "()" or len(expected) > 2)  # [1, 2] is an interval
        return fits and all(map(_same, expected, actual))
    for item in expected:
        twin = next((other for other in actual if _same(item, other)), None)
        if twin is None:
            return False
        actual.remove(twin)
    return own_brackets in ("", "{}")


def _items(text: str) -> tuple[str, list[str]]:
    """The brackets around a list, if it has any, and its items."""
    depth, cuts, closes = 0, dict[int, list[int]](), []
    for piece in _PIECES.finditer(text):
        if piece.group() in ",;":
            cuts.setdefault(depth, []).append(piece.start())
        else:
            depth += 1 if piece.group()[-1] in "([{" else -1
            closes += [piece] if depth == 0 else []
    opening = _PIECES.match(text)
    start, end, brackets, commas = 0, len(text), "", cuts.get(0, [])
    if not commas and opening and closes and closes[0].end() == len(text):
        start, end, commas = opening.end(), closes[0].start(), cuts.get(1, [])
        brackets = opening.group()[-1] + text[-1]
    edges = zip([start, *(comma + 1 for comma in commas)], [*commas, end], strict=True)
    return brackets, [text[a:b].strip() for a, b in edges]


@lru_cache(maxsize=1024)
def _parse(text: str) -> Any:
    """The parsed text with its decimals made exact, or None."""
    depths = accumulate(1 if bracket in "([{" else -1 for bracket in re.findall(r"[][(){}]", text))
    if max(depths, default=0) > _MAX_DEPTH or re.search(r"\d_", text):  # the parser would drop the base of 101_2
        return None
    text = re.sub(rf"(?<![\\A-Za-z])({FUNCTIONS})(?![A-Za-z])", r"\\\1", text.replace("infinity", "\\infty"))
    text = re.sub(r"\\inf\b", r"\\infty", re.sub(r"\\sqrt (\d+)", r"\\sqrt{\1}", text))
    text = re.sub(r"\^(-?\d+|-[a-z])", r"^{\1}", text).replace("<=", "\\le ").replace(">=", "\\ge ")
    text = re.sub(r"(?<![\w.])(\d+\.?\d*)[eE]([-+]?\d+)", r"(\1\\cdot 10^{\2})", text).replace("%", "\\%")
    try:
        parsed = latex2sympy(text, normalization_config=_NORMALIZATION, conversion_config=_CONVERSION)
        exact = {number: sympy.Rational(str(number)) for number in parsed.atoms(sympy.Float)}
        return parsed.xreplace(exact) if exact else parsed
    except Exception:  # the parser raises nothing more specific
        return None


def _same_object(gold: Any, given: Any) -> bool:
    if gold is None or given is None:
        return False
    is_equation = [isinstance(each, sympy.Eq) for each in (gold, given)]
    if is_equation == [False, True] and not _is_name(given.lhs):
        return False  # math-verify would read 2x = 5 as 5
    expected, actual = _constant(gold), _constant(given)
    if expected is not None and actual is not None and (not all(is_equation) or gold.lhs == given.lhs):
        return _same_constant(expected, actual)
    # math-verify's own tolerances are absolute. With exact numbers and this many digits, they pay nothing unequal.
    return verify(gold, given, numeric_precision=_DIGITS, allow_set_relation_comp=True, timeout_seconds=None)


def _is_name(side: Any) -> bool:
    return isinstance(side, sympy.Symbol | sympy.core.function.AppliedUndef)


def _constant(expression: Any) -> Any:
    """The finite number that an expression is, or assigns to a name. Otherwise None."""
    if isinstance(expression, sympy.Eq) and _is_name(expression.lhs):
        expression = expression.rhs
    if not isinstance(expression, sympy.Expr) or expression.is_Matrix or expression.free_symbols:
        return None
    expression = expression.doit()
    return expression if expression.is_number and expression.is_finite else None


def _same_constant(a: Any, b: Any) -> bool:
    """Their difference cancels as far as it is computed, or one is the other rounded."""
    try:
        if (a - b).evalf(15, maxn=_DIGITS, strict=True) == 0:
            return True
    except sympy.PrecisionExhausted:
        return bool(a.equals(b))  # a part may have cancelled, and not the whole
    values = [each if each.is_Rational else each.evalf(30) for each in (a, b)]
    if not (a.is_Rational or b.is_Rational) or not all(v.is_real and 1e-300 < abs(v) < 1e300 for v in values):
        return False
    return same_value(*(Fraction(str(value)) for value in values))
