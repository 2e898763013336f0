"""One spelling for what Markdown, LaTeX and Unicode write in many ways, and the words that all kinds look for."""

import re
import unicodedata
from collections.abc import Callable
from functools import reduce

FUNCTIONS = r"(?:sqrt|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|pi|infinity|inf)"
MONTHS = "january|february|march|april|may|june|july|august|september|october|november|december"
_SYMBOLS = str.maketrans(
    dict.fromkeys("−–—‐‑", "-")
    | {"×": "\\times ", "·": "\\cdot ", "⋅": "\\cdot ", "÷": "/", "⁄": "/", "π": "\\pi ", "√": "\\sqrt "}
    | {"∞": "\\infty ", "≤": "\\le ", "≥": "\\ge ", "≠": "\\ne ", "±": "\\pm ", "∪": "\\cup ", "∈": "\\in "}
    | {"’": "'", "“": '"', "”": '"', "、": ", ", "；": "; "}
)
_WRAPPER = r"\\(?:text(?:bf|it|rm|tt|normal)?|math(?:rm|bf|it)|mbox|fbox|boxed) ?\{((?:[^{}]|\{[^{}]*\})*)\}"


def rewriter(*rules: tuple[str, str]) -> Callable[[str], str]:
    """A function that applies each pattern and its replacement in turn."""
    compiled = [(re.compile(pattern), replacement) for pattern, replacement in rules]
    return lambda text: reduce(lambda text, rule: rule[0].sub(rule[1], text), compiled, text)


_without_markup = rewriter(
    (r"\{,\}|,\\! ?", ","),
    (r"(?<=[\w)] )\*\*(?= \w)|(?<=[A-Za-z\d)])\*\*(?=[\d(]|-\d|[a-z]\b)", "^"),
    (r"\*\*|`|\\(?:left|right|[bB]igg?[lr]?|displaystyle|boxed(?= \w))(?![a-zA-Z])|(?<!\\)\\[!()\[\]]|\$\$", ""),
    # A pair of dollar signs encloses maths, unless these are two prices.
    (r"(?<!\\)\$(?!\d[\d,.]* [a-z]{2})((?:[^$\n\\]|\\.){1,500})\$(?!\d)", r"\1"),
    (r"(?<!\\)\\[ ,;:]|\\q?quad|(?<=[\d{])~", " "),
    (_WRAPPER, r" \1"),
    (_WRAPPER, r" \1"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\([%$&#])", r"\1"),
    (r"\^ ?(?:\\circ|\{\\circ\})|\\(?:text)?degree", "°"),
    (r"\^\{? ?(st|nd|rd|th)\b\}?", r"\1"),
    (r"(?<!\S)_+([^\s_]+)_+(?!\w)", r"\1"),
    (r"(?<=[_^])\{(\w)\}(?!\w)", r"\1"),
    (r"\\varnothing|∅", r"\\emptyset"),
    (r"\\approx", "≈"),
    (r"[^\S\n]+", " "),
)
_RAISED = re.compile(r"[⁰¹²³⁴-⁹⁻⁺]+")
_VULGAR = re.compile(r"(?=[¼-¾⅐-⅞])")
_CHINESE_COMMA = re.compile(r"，(?!\d{3}(?!\d))")

_EXPLANATION = re.compile(
    r",? \(?(?:because|since|as it|as the|given that|rather than|instead of)\b|, (?:as|not|and not)\b"
    r"|, (?:which|where)\b(?!.*\d ?= ?\$?\d)|,? ?(?:因为|由于|而不是)",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=。)|\n")
_DOUBT = re.compile(
    r"\b(?:maybe|perhaps|possibly|otherwise|either|unless|alternatively|doubt|if not"
    r"|also (?:correct|right|possible|works|fits)|(?:works|fits) (?:too|as well|equally)"
    r"|(?:could|might|may) (?:also )?be(?! \w{2,}ed))\b|\bone of \d|(?:\bnot|n't) (?:think|believe|know|sure)"
    r"|^\W*(?:or\b|或)|可能是|也许|或许|说不定|不确定|不知道|\?$",
    re.IGNORECASE,
)
DISOWNS = re.compile(  # the sentence reports a value that is not its own answer
    r"\b(?:wrong|incorrect|mistake|worst|least likely|false that|suppose|assume|nobody|fails|cannot answer|reject"
    r"|(?<!I )(?:think|believe|say|claim)s?)\b|假设|错误|人认为|以为",
    re.IGNORECASE,
)
OR = re.compile(r"\bor\b|或", re.IGNORECASE)


def plain(text: str) -> str:
    if not text.isascii():
        text = _RAISED.sub(r"^{\g<0>}", _VULGAR.sub(" ", _CHINESE_COMMA.sub(", ", text)))
        text = unicodedata.normalize("NFKC", text.translate(_SYMBOLS)).translate(_SYMBOLS)
    return _without_markup(text).strip()


def bare(text: str) -> str:
    """Without the marks that end a sentence or set off a phrase."""
    return text.lstrip(" \n*:").rstrip(" \n*.。,;")


def without_explanation(text: str) -> str:
    """Reasons hold numbers and letters of their own. One that comes first, or that offers a rival, is left in."""
    reason = _EXPLANATION.search(text, 1)
    return text[: reason.start()] if reason and not is_unsure(text[reason.end() :]) else text


def sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def is_unsure(sentence: str) -> bool:
    return bool(_DOUBT.search(sentence))
