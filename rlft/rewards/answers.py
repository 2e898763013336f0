"""Finds the final answer in a text, and decides whether it equals the gold one."""

import logging
import math
import os
import re
import threading
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from rlft.rewards.runners import Failed, Worker, in_background

CHECK_SECONDS = 10.0  # per answer: sympy never returns from some, such as 9^9^9^9
_TAIL_CHARS = 4000  # how much of the end of a text is searched for an answer that has no marker
_PAIRS_PER_WORKER = 16

_INTEGER = re.compile(r"-?(?:[1-9]\d{0,2}(?:,\d{3}){1,5}|\d{1,18})", re.ASCII)
_SCIENTIFIC = re.compile(r"-?\d{1,18}(?:\.\d{1,18})?[eE][-+]?\d\d?", re.ASCII)
_DECIMAL = re.compile(r"-?\d{1,18}\.\d{1,120}", re.ASCII)
# Dates, and names such as Apollo 11. As maths, 2024-01-02 would equal 2024-02-01, and Apollo 11 any 11.
_LABEL = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\d(?:[ T][\d:]+)?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    r"|(?:\d\d? )?(?:[A-Z][A-Za-z]{2,}[ -])+\d+(?:, \d{4})?"
)
_CHOICE = re.compile(r"(?<![\w.])([A-J])[.):]\**(?= )")
_BRACE = re.compile(r"(?<!\\)[{}]")
_LISTED = re.compile(r"(?:[ ,;$]|\\[()]|and|or)*")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox) ?\{([^{}]*)\}")
_MATHS = re.compile(r"[\d\\^=+<>√π∞]|(?<![^\W\d]{2})[-*/]")
_PROSE = re.compile(
    r"(?<![\\a-z{])(?!sqrt|sin|cos|tan|log|exp|abs|xyz)[a-z]{3,}|\b(?:is|it|so|of|to|be)\b"  # English words
    r"|(?![α-ω])[^\W\d\0-\x7f²³½¼¾]"  # letters of other scripts
    r"|\\boxed|\\[(\[]|\$[^$]+\$",  # maths that has its own delimiters
    re.IGNORECASE,
)
_ANSWER_IS = re.compile(r"answer(?: is:?|:)", re.IGNORECASE)


class Answer(NamedTuple):
    text: str
    marked: bool  # the text is the answer alone, not a passage that contains it


def final_answer(text: str) -> Answer:
    """What follows the reasoning, narrowed to the last <answer> block, a closing `####` line, or the last box."""
    text, marked = text.rpartition("</think>")[2], False
    _, opened, inside = text.rpartition("</answer>")[0].rpartition("<answer>")
    if opened:
        text, marked = inside, True
    if "####" in text:
        lines = text.rpartition("####")[2].strip().splitlines()
        if len(lines) == 1 or (lines and _INTEGER.fullmatch(lines[0].strip())):  # anything else is a Markdown heading
            text, marked = lines[0], True
    if boxes := _last_boxes(text):
        text, marked = ", ".join(boxes), True
    text = text.strip()[-_TAIL_CHARS:]
    # math-verify would read the e of 1e-3 as Euler's number.
    return Answer(format(Decimal(text), "f") if _SCIENTIFIC.fullmatch(text) else text, marked)


def _last_boxes(text: str) -> list[str]:
    """The last whole box, with those listed right before it: "\\boxed{1} or \\boxed{2}" is not the answer 2."""
    boxes: list[str] = []
    for part in reversed(text.split("\\boxed{")[1:]):
        depth, end = 1, None
        for brace in _BRACE.finditer(part):
            depth += 1 if brace.group() == "{" else -1
            if depth == 0:
                end = brace.start()
                break
        if boxes and (end is None or not _LISTED.fullmatch(part, end + 1)):
            break
        if end is not None:
            boxes.append(part[:end].strip())
    return list(dict.fromkeys(reversed(boxes)))


def gold_answers(value: Any) -> list[Answer]:
    """The acceptable answers in a dataset's cell."""
    if isinstance(value, list):
        return [answer for item in value for answer in gold_answers(item)]
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return []
    text = final_answer(format(Decimal(repr(value)), "f") if isinstance(value, float) else str(value)).text
    return [Answer(text, True)] if text else []


def _plain(text: str) -> str:
    return " ".join(_TEXT_COMMAND.sub(r"\1", text).split()).strip(" *$€£¥`").rstrip(" *$€£¥.")


def quick_verdict(gold: Answer, answer: Answer) -> bool | None:
    """The verdict where no algebra is needed, which is most of the time. Otherwise None."""
    expected, given = _plain(gold.text), _plain(answer.text)
    if expected == given or not given:
        return bool(given) or gold.text == answer.text
    if not _MATHS.search(expected) or _LABEL.fullmatch(expected):
        return _same_words(expected, _ANSWER_IS.split(given)[-1])
    if _INTEGER.fullmatch(expected) and _INTEGER.fullmatch(given):
        return int(expected.replace(",", "")) == int(given.replace(",", ""))
    if _DECIMAL.fullmatch(expected) and _DECIMAL.fullmatch(given) and abs(float(expected)) < 1e-3:
        return math.isclose(float(expected), float(given), rel_tol=1e-3)  # math-verify rounds to six places
    return None


def _same_words(expected: str, given: str) -> bool:
    expected, given = (text.strip(" *.!()\"'") for text in (expected, given))
    if _CHOICE.match(given) and _CHOICE.findall(given) == [expected]:  # "B) Paris" picks B, unless it lists others
        return True
    return bool(expected) and expected.casefold() == given.casefold()


def make_verifier() -> Callable[[tuple[Answer, Answer]], bool]:
    """math-verify without its own time limits, which cannot interrupt C code: the caller kills the process instead."""
    from math_verify import parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)

    def read(answer: Answer) -> list:
        # math-verify only reads LaTeX between delimiters; of a bare 2\sqrt{3} it would take the 2.
        bare = not _PROSE.search(_TEXT_COMMAND.sub("", answer.text)) and (answer.marked or "\n" not in answer.text)
        text = f"\\boxed{{{answer.text.rstrip('.').strip('*$€£¥ ')}}}" if bare else answer.text
        return parse(text, parsing_timeout=None)

    def equal(pair: tuple[Answer, Answer]) -> bool:
        return verify(read(pair[0]), read(pair[1]), timeout_seconds=None)

    equal((Answer("\\frac{1}{2}", True), Answer("It is $0.5$", False)))  # build the parser outside any time limit
    return equal


class AnswerChecker:
    """Compares completions with gold answers. Those that need algebra are shared among worker processes."""

    def __init__(self, max_workers: int | None = None, seconds: float = CHECK_SECONDS) -> None:
        per_rank = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._max_workers = max_workers or max(1, min(8, per_rank))
        self._seconds = seconds
        self._workers: list[Worker] = []
        self._in_use = threading.Lock()  # schedulers call from many threads
        self.given_up: list[int] = []  # completions of the last call that scored 0 because their check was stopped

    def __call__(self, completions: Sequence[str], golds: Sequence[Any]) -> list[float | None]:
        answers = map(final_answer, completions)
        pairs = [[(gold, given) for gold in gold_answers(cell)] for given, cell in zip(answers, golds, strict=True)]
        verdicts = {pair: quick_verdict(*pair) for options in pairs for pair in options}
        with self._in_use:
            self._verify([pair for pair, verdict in verdicts.items() if verdict is None], verdicts)
        self.given_up = [i for i, options in enumerate(pairs) if any(verdicts[pair] is None for pair in options)]
        return [float(any(verdicts[pair] for pair in options)) if options else None for options in pairs]

    def _verify(self, todo: list, verdicts: dict) -> None:
        def drain(worker: Worker) -> None:
            for pair in queue:
                worker.wait_until_ready()  # a checker that cannot start is an error, not a wrong answer
                try:
                    verdicts[pair] = worker.call(pair, self._seconds)
                except Failed:
                    continue

        queue = iter(todo)
        wanted = min(self._max_workers, math.ceil(len(todo) / _PAIRS_PER_WORKER))
        self._workers += [Worker(make_verifier, exit_seconds=0) for _ in range(wanted - len(self._workers))]
        for future in [in_background(drain, worker) for worker in self._workers[: len(todo)]]:
            future.result()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()
