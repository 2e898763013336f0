"""The cases in the .jsonl files are model-labelled."""

import itertools
import json
import random
import time
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import Path

import pytest
import trl
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError

from rlft.rewards.answers import AnswerChecker, gold_answers
from rlft.rewards.answers.reasoning import after_reasoning, ending_of, left_open
from tests.episodes import reply_to
from tests.tiny import TEMPLATE, make_tokenizer

seeded = settings(derandomize=True, deadline=None, max_examples=60)
FORMS = ["{}", "So we get $\\boxed{{{}}}$.", "<answer>{}</answer>", "The answer is {}.", "答案是{}。", "#### {}"]
# No two answers of one kind are equal.
UNEQUAL = {
    "number": "0|1|-1|2|12|21|1.2|0.12|1/3|0.33|3 1/2|31/2|1e-7|2e-7|1.6e-19|1e-99|6.02e23|6.02e22|1,000|1001|5 million"
    "|5 billion|3万|3亿|123456789012345678901|123456789012345678902",
    "quantity": "3 hours|3 minutes|3 kg|3 g|3 m|3 m^2|3 m/s|3 km/h|$3|€3|3%|3°C|3°F|3 apples|3 pears|4 kg"
    "|3千米|3 mW|3 MW",
    "choice": "A|B|C|D|E|I|A, C|ABD|(F)",
    "expression": "2x|x^2|x+1|1-x|2\\pi|\\sqrt{2}|2\\sqrt{3}|e^{-50}|e^{-60}|10^{-20}x|10^{-30}x|R-r|r-R|(1, 4)|(4, 1)"
    "|[1, 4]|(1, 4, 5)|2, 3|x<7|x \\le 7|y=3x|3+4i|\\infty|2^{-30}",
    "text": "Paris|Pairs|yes|no|red|1939-1945|1861-1867|5 March|5 April|12 Angry Men|12 Monkeys|3:30|1:10|H2O|H2O2"
    "|2024-01-02|2024-02-01|44 BC|44 AD|北京|南京|Apollo 11|Gemini 11",
}
UNEQUAL = {kind: answers.split("|") for kind, answers in UNEQUAL.items()}


@pytest.fixture(scope="module")
def check():
    with closing(AnswerChecker(max_workers=1)) as checker:
        yield checker


def paid(check, pairs):
    """The pairs of a gold answer and a reply that score."""
    scores = check([reply for _, reply in pairs], [gold for gold, _ in pairs])
    assert not check.given_up
    return [pair for pair, score in zip(pairs, scores, strict=True) if score]


@pytest.mark.parametrize("name", ["answers.jsonl", "more_answers.jsonl", "hedges.jsonl"])
def test_labelled_cases(check, name):
    cases = [json.loads(line) for line in Path(__file__).with_name(name).read_text().splitlines()]
    pairs = [(case["gold"], case["reply"]) for case in cases]
    assert paid(check, pairs) == [pair for pair, case in zip(pairs, cases, strict=True) if case["right"]]


def test_answers_that_only_look_alike_and_those_that_only_look_different(check):
    wrong = [
        ("12", "<think>Maybe \\boxed{12}. No wait"),
        ("1.6e-19", "\\boxed{1.0 \\times 10^{-99}}"),
        ("B", "B. London is wrong, so I pick C"),
    ]
    golds = ["1939-1945", "5 March", "12 Angry Men", "3:30", "5 million", "3 hours", "3万"]
    replies = ["1861-1867", "5 April", "12 Monkeys", "1:10", "5 billion", "3 minutes", "3亿"]
    wrong += [(gold, form.format(reply)) for gold, reply in zip(golds, replies, strict=True) for form in FORMS]
    right = [
        ("42", "答案是42。"),
        ("B", "答案：B"),
        ("B", "Answer: B\n\nParis is the capital. A is wrong, and C is in Italy."),
        ("B", "Answer: B. Paris is the capital of France."),
        ("(1, 4), (5, 4)", "\\boxed{(1, 4)} and \\boxed{(5, 4)}"),
        ("(1, 4), (5, 4)", "The points are $\\boxed{(5, 4)}$ and $\\boxed{(1, 4)}$."),
        ("She has 2 + 3 = 5 pens. Each costs $4, so she pays $20.", "\\boxed{20}"),
    ]
    forms = {"7/2": "3 1/2", "30": "30°", "6.02e23": "6.02 \\times 10^{23}", "12.5": "12.5\\%"}
    right += [(gold, form.format(reply)) for gold, reply in forms.items() for form in FORMS]
    assert paid(check, wrong + right) == right


@pytest.mark.parametrize("kind", UNEQUAL)
def test_an_answer_is_paid_for_itself_and_for_no_other_of_its_kind(check, kind):
    answers = UNEQUAL[kind]
    assert {answer: gold_answers(answer)[0].kind for answer in answers} == dict.fromkeys(answers, kind)
    pairs = [(gold, form.format(answer)) for gold in answers for answer in answers for form in FORMS]
    assert paid(check, pairs) == [(gold, form.format(gold)) for gold in answers for form in FORMS]


@pytest.mark.parametrize("kind", UNEQUAL)
def test_a_hedge_is_paid_for_neither_candidate(check, kind):
    hedges = [form.format(f"{{0}}{word}{{1}}") for form in FORMS[::2] for word in (" or ", "或")]
    hedges += ["The answer is {0} or {1}.", "\\boxed{{{0}}} or \\boxed{{{1}}}", "\\boxed{{{0}}}\n\\boxed{{{1}}}"]
    hedges += ["<answer>{0}</answer><answer>{1}</answer>", "Answer: {0}\nAnswer: {1}", "\\boxed{{{0}}}, or maybe {1}"]
    hedges += ["\\boxed{{{0}}}. {1} works too.", "Answer: {0}\nOr {1}", "<answer>{0}</answer> unless it is {1}"]
    hedges += ["\\boxed{{{0}}} or maybe {1}"]
    hedges += ["\\boxed{{{0}}}. It could also be {1}.", "It might be {0}. It might be {1}."]
    candidates = random.Random(0).sample(list(itertools.permutations(UNEQUAL[kind], 2)), 40)
    assert not paid(check, [(gold, hedge.format(*two)) for two in candidates for gold in two for hedge in hedges])


def test_no_constant_reply_earns_two_answers_of_a_kind(check):
    pieces = ["", " ", "0", "1", "3", "x", "B", "A", "I", "no", "%", ".", ", ", "=", "-", "/", "\\pm ", "\\infty", "$"]
    pieces += [
        "10^{-99}",
        "\\frac{0}{0}",
        "\\mathbb{R}",
        "\\text{}",
        "\\dots",
        "nan",
        "x=x",
        "0=1",
        "\n",
        " and ",
        "{}",
    ]
    rng = random.Random(0)
    constants = pieces + ["".join(rng.choices(pieces, k=rng.randint(2, 4))) for _ in range(60)]
    replies = [form.format(constant) for constant in constants for form in FORMS[:4]]
    for kind, answers in UNEQUAL.items():
        earned = paid(check, [(gold, reply) for reply in dict.fromkeys(replies) for gold in answers])
        for reply, golds in itertools.groupby(earned, lambda pair: pair[1]):
            # A bare number is taken to be in the question's unit, so it earns that number in any unit.
            values = {gold_answers(gold)[0].quantity.value if kind == "quantity" else gold for gold, _ in golds}
            assert len(values) == 1 or "%" in reply, (reply, values)


@seeded
@given(st.integers(1, 10**15), st.integers(-60, 60), st.integers(-1, 1), st.sampled_from(FORMS))
def test_the_last_digit_counts_at_any_size(check, digits, exponent, error, form):
    assume(len(str(digits)) < 15)
    reply = form.format(f"{digits + error} \\times 10^{{{exponent}}}")
    assert check([reply], [f"{digits}e{exponent}"]) == [error == 0]


@seeded
@given(st.fractions(-50, 50, max_denominator=10**6), st.sampled_from([0, 1, Fraction(1, 10**9)]), st.integers(1, 9))
def test_fractions_are_compared_exactly(check, value, error, factor):
    other = value + error
    reply = f"\\boxed{{\\frac{{{other.numerator * factor}}}{{{other.denominator * factor}}}}}"
    assert check([reply], [str(value)]) == [error == 0]


@seeded
@given(st.text('0123456789 \n.,-/^_=$%*{}()[]\\<>#:"eExAB万答或²½٣', max_size=12), st.sampled_from(FORMS))
def test_any_text_gets_a_score(check, text, form):
    scores = check([form.format(text)] * 5, ["7", "7 kg", "B", "Paris", text])
    assert set(scores[:4]) <= {0, 1} and scores[4] in (0, 1, None)


def test_huge_replies_take_little_time(check):
    units = [
        "9",
        "{",
        "\\boxed{",
        "\\boxed{1}",
        "<think>",
        "</answer>",
        "<answer>1</answer>",
        "answer: ",
        "1, ",
        "$",
        " ",
    ]
    units += [
        "#### ",
        "1 or ",
        "(",
        "\\text{",
        "1 km ",
        "a",
        "答案是",
        "wait, ",
        "1=",
        "1.",
        "\n",
        "*",
        "米",
        "1 ",
        "x+",
    ]
    for unit, (size, form) in itertools.product(units, [(3900, FORMS[1]), (3900, FORMS[3]), (300_000, FORMS[0])]):
        reply, start = form.format(unit * (size // len(unit))), time.process_time()
        assert check([reply] * 3, ["7", "B", "Paris"]) == [0, 0, 0]
        assert time.process_time() - start < 1.5, (unit, size, form)


def test_an_answer_that_hangs_sympy_scores_0_and_the_rest_go_on():
    replies = ["\\boxed{9^{9^{9^{9}}}}", "\\boxed{" + "\\sqrt{" * 500 + "2" + "}" * 501, "\\boxed{\\sqrt{4}}"]
    with closing(AnswerChecker(seconds=1.5)) as check:
        assert check(replies, ["2"] * 3) == [0, 0, 1]
        assert 0 in check.given_up


def shipped_templates():
    """For each chat template that TRL ships and that writes reasoning: its prompt, and a reply that reasons."""
    question = {"role": "user", "content": "Q"}
    reply = {"role": "assistant", "content": "SPOKEN"} | dict.fromkeys(["reasoning_content", "thinking"], "PONDERED")
    tokenizer = make_tokenizer()
    for path in sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja")):
        if "training" not in path.name and ("reasoning_content" in (text := path.read_text()) or ".thinking" in text):
            with suppress(TemplateError, TypeError):
                options = dict(chat_template=text, tokenize=False, enable_thinking=True)
                prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, **options)
                whole = tokenizer.apply_chat_template([question, reply], **options)
                if whole.startswith(prompt) and "PONDERED" in whole:
                    yield path.name, prompt, whole[len(prompt) : whole.index("SPOKEN") + len("SPOKEN")]


def test_reasoning_is_found_in_the_markup_of_real_templates():
    names = []
    for name, prompt, reply in shipped_templates():
        names.append(name)
        opening = left_open(prompt)
        assert after_reasoning(opening + reply).strip() == "SPOKEN", name
        assert after_reasoning(opening + reply.partition("PONDERED")[0] + "\\boxed{12}") == "", name
        assert after_reasoning(f"{opening}{ending_of(opening)}12") == "12", name
    assert all(any(family in name for name in names) for family in ("qwen3", "gptoss", "glm", "muse", "inkling"))


@pytest.mark.parametrize(
    "opening", ["<think>\n", "<seed:think>", "[THINK]", "<|channel>thought\n", "<|open|>think<|sep|>"]
)
def test_reasoning_that_the_template_opened_is_not_graded(job, opening):
    made = job(
        "accuracy", "cosine", rows=[{"prompt": "Q", "answer": "12"}], tokenizer=make_tokenizer(TEMPLATE + opening)
    )
    accuracy, cosine = made.score("Maybe \\boxed{12}. No wait", f"Maybe 11.{ending_of(opening)}12")
    assert accuracy == [0, 1] and cosine[0] < 0 < cosine[1]


def test_a_trajectorys_last_turn_has_its_own_opening(job):
    made, encode = job("accuracy", rows=[{"prompt": "Q", "answer": "12"}]), make_tokenizer().encode
    replies = [{"role": "assistant", "content": "a"}, {"role": "tool", "content": "b"}, {"role": "assistant"}]
    samples = [
        reply_to(
            made.prompts[0], encode(f"a{seam}12"), "12", "stop", replies=replies, reply_ids=[encode("a"), encode("12")]
        )
        for seam in ("tool: b assistant: ", "tool: b <|channel>thought\n")
    ]
    assert made.rewards.score(samples, 0, 1) == [[1], [0]]


def test_a_reply_that_was_cut_off_only_counts_with_a_marked_answer(job):
    made = job("accuracy", rows=[{"prompt": "Q", "answer": "12"}])
    texts = ["First, 3 * 4 = 12. Then we", "It is \\boxed{12}. To check, we", "12"]
    assert made.rewards.score([reply_to(made.prompts[0], [5], text, "length") for text in texts], 0, 1) == [
        [0],
        [1],
        [1],
    ]
