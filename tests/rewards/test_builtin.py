import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForSequenceClassification

from rlft.arguments.parsing import parse
from rlft.arguments.reward import RewardArguments
from rlft.errors import UserError
from rlft.rewards.builtin import Format
from rlft.runtime.workers import in_background
from tests.episodes import reply_to
from tests.tiny import SHAPE, TEMPLATE, make_tokenizer

GSM8K = "She sold 48/2 = <<48/2=24>>24 clips.\n#### 72"
ANSWERS = [
    (GSM8K, "72", 1),
    (GSM8K, GSM8K, 1),
    (GSM8K, "24", 0),
    (GSM8K, "48 + 24 makes 72 clips.", 1),
    (GSM8K, "#### Step 1\nHalf is 24.\n#### Step 2\nIn all, \\boxed{72}.\nDone in 2 steps.", 1),
    (GSM8K, "#### 72\nThat took 2 steps.", 1),
    (GSM8K, "<think>\\boxed{72}?</think> <answer>24</answer>", 0),
    (GSM8K, "<think>24</think> <answer>She sold 72 clips</answer> in 2 months", 1),
    (GSM8K, "<think>24</think> <answer>She sold 72 clips</answer> 5", 0),
    (GSM8K, "First \\boxed{24}, but on reflection \\boxed{72}", 1),
    (GSM8K, "<answer>24, 72</answer>", 0),
    (GSM8K, "$\\boxed{24}$ or $\\boxed{72}$", 0),
    (GSM8K, "\\boxed{72}, that is \\boxed{7", 1),
    (GSM8K, ".72", 0),
    (GSM8K, "\\boxed{72!}", 0),
    (GSM8K, "答案是 72", 1),
    (GSM8K, "", 0),
    ("2\\pi", "<answer>2π</answer>", 1),
    ("1, 2", "\\boxed{2} and \\boxed{1}", 1),
    ("#### 1,234", "The answer is $1234.00$", 1),
    ("18", "#### $18", 1),
    ("-3", "3", 0),
    ("007", "007", 1),
    (72, "\\boxed{72}", 1),
    (0, "0", 1),
    (0.00001, "\\boxed{10^{-5}}", 1),
    ("\\frac{1}{2}", "It is 0.5", 1),
    ("1/2", "<answer>\\dfrac{2}{4}</answer>", 1),
    ("2\\sqrt{3}", "\\boxed{\\sqrt{12}}", 1),
    ("2\\sqrt{3}", "\\boxed{2}", 0),
    ("Expanding gives $\\boxed{x^2+2x+1}$.", "<answer>(x+1)^2</answer>", 1),
    ("\\boxed{\\{1,2\\}}", "\\boxed{\\{2, 1\\}}", 1),
    ("Paris", "The answer is paris.", 1),
    ("Paris", "\\boxed{\\text{Paris}}", 1),
    ("Paris", "\\boxed{Pairs}", 0),
    ("Jean-Paul", "\\boxed{jean-paul}", 1),
    ("B", "<answer>(B)</answer>", 1),
    ("B", "A", 0),
    ("B", "The answer is **B)** Paris", 1),
    ("B", "B. Paris\nC. Rome", 0),
    ("B", "Not B. Rome", 0),
    ("2024-01-02", "The answer is 2024-01-02.", 1),
    ("2024-01-02", "2024-02-01", 0),
    ("1/2/2024", "2/4/2024", 0),
    ("January 5, 2024", "March 5, 2024", 0),
    ("Apollo 11", "<answer>apollo 11</answer>", 1),
    ("Apollo 11", "Gemini 11", 0),
    ("The answer is 11", "\\boxed{11}", 1),
    ("€5.50", "5.5", 1),
    ("1e-3", "\\boxed{\\frac{1}{1000}}", 1),
    ("1E-07", "0.0000001", 1),
    ("1E-07", "2e-7", 0),
    (["1", "one"], "One", 1),
    (None, "1", None),
]


def test_accuracy_through_the_real_path_from_a_background_thread(job):
    rows = [{"prompt": reply or "-", "answer": gold} for gold, reply, _ in ANSWERS]
    made = job("accuracy", rows=rows)

    samples = [
        reply_to(prompt, [5], reply, "stop") for prompt, (_, reply, _) in zip(made.prompts, ANSWERS, strict=True)
    ]
    scores = in_background(made.rewards.score, samples, 0, 1).result()
    assert [(gold, reply, score) for (gold, reply, _), [score] in zip(ANSWERS, scores, strict=True)] == ANSWERS


def test_accuracy_needs_a_gold_answer(job):
    with pytest.raises(UserError, match=r"needs a gold answer.*\['prompt', 'anwser'\]"):
        job("accuracy", rows=[{"prompt": "Q", "anwser": "1"}])


@given(st.lists(st.sampled_from(["<think>", "</think>", "<answer>", "</answer>", "\n", "x"]), max_size=3), st.data())
def test_format_matches_its_definition(noise, data):
    parts = ["<think>", "a", "</think>", " ", "<answer>", "b", "</answer>"]
    for piece in noise:
        parts.insert(data.draw(st.integers(0, len(parts))), piece)
    text = "".join(parts)
    assert Format()([text]) == [bool(re.fullmatch(r"(?s)<think>.*</think>\s*<answer>.*</answer>", text))]


def test_format_counts_a_think_tag_that_the_template_wrote(job):
    reply = "a</think><answer>1</answer>"
    assert job("format").score(reply) == [[0, 0, 0]]
    assert job("format", tokenizer=make_tokenizer(TEMPLATE + "<think>\n")).score(reply) == [[1, 1, 1]]


def test_length_and_repetition_values(job):
    rows = [{"prompt": "Q", "answer": "1"}]
    made = job("cosine", "soft_overlong", rows=rows, max_completion_length=8, soft_cache_length=4)
    cosine, overlong = made.score("1   ", "1       ", "", "2   ", "2     ")
    assert cosine == pytest.approx([0.75, 0.5, -0.5, -0.25, -0.25 + 0.25 * 0.5**0.5])
    assert overlong == [0, -1, 0, 0, -0.5]
    assert job("repetition", rows=rows, repetition_n_grams=2).score("a b A B a", "a b c", "a") == [[-0.5, 0, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(reward_weights=[1, 2]), "2 values for 1 rewards"),
        (dict(cosine_max_len=5), "no effect unless --reward_funcs includes cosine"),
        (dict(external_plugins=["nowhere.py"]), "no such file"),
    ],
)
def test_conflicting_options(job, options, message):
    with pytest.raises(UserError, match=message):
        job("format", **options)


@pytest.mark.parametrize("pad_token_id", [0, None])
def test_a_reward_model_scores_each_row_as_it_would_alone(job, tmp_path, pad_token_id):
    shape = SHAPE | dict(num_labels=1, pad_token_id=pad_token_id, max_position_embeddings=100)
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model("llama", **shape)).eval()
    tokenizer = make_tokenizer("{% for m in messages %}[{{ m['content'] }}]{% endfor %}")
    model.save_pretrained(tmp_path / "rm")
    tokenizer.save_pretrained(tmp_path / "rm")
    made = job("format", reward_model=[str(tmp_path / "rm")], rows=[{"prompt": "Q"}])
    replies = ["a", "a longer one"]
    alone = [model(torch.tensor([tokenizer.encode(f"[Q][{reply}]")])).logits.item() for reply in replies]
    assert made.score(*replies, "x" * 100)[1] == pytest.approx([*alone, None], abs=1e-5)


def test_a_language_model_is_refused_as_a_reward_model(job, model_dir):
    with pytest.raises(UserError, match="not a sequence classifier"):
        job("format", reward_model=[model_dir])


def test_a_rubric_is_kept_as_text(tmp_path):
    (tmp_path / "rubric.txt").write_text("Grade the rhyme.")
    options = {
        "reward_funcs": "judge",
        "judge_base_url": "http://127.0.0.1/v1",
        "judge_prompt": tmp_path / "rubric.txt",
    }
    assert parse(RewardArguments, options).judge_prompt == "Grade the rhyme."
