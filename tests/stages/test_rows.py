"""Which tokens a row becomes, and which of them are trained."""

import json

import pytest
from tokenizers import processors

from rlft.arguments.offline import OfflineData
from rlft.data import load_prompts
from rlft.data.examples import UNTRAINED, Encoder, load_examples
from rlft.data.template import Template
from rlft.errors import UserError
from tests.tiny import BOS, END, EOS, TEMPLATE, make_tokenizer

PROMPT = "<s>system: Be brief.</s>user: Hi</s>assistant: "
OWN_END = TEMPLATE.replace("</s>", "<end>\n{{ '' }}")
FORGETS_THOUGHTS = TEMPLATE.replace("m['content']", "m['content'] if loop.last else m['content'].split('|')[-1]")
OPENS_THOUGHTS = TEMPLATE.replace("assistant: {%", "assistant: <think>{%").replace(
    "m['content']", "m['content'].split('</think>')[-1]"
)


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def reply(text):
    return [{"role": "assistant", "content": text}]


@pytest.fixture
def load(tmp_path):
    def load(method, *rows, template=TEMPLATE, stops=(EOS,), every_turn=True, limit=200, **options):
        tokenizer = make_tokenizer(template)
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        data = OfflineData(dataset=(str(path),), **options)
        encoder = Encoder(Template(data, tokenizer), stops, limit, every_turn)
        load.grpo_prompt = lambda: list(load_prompts(data, tokenizer, limit)[0][0].token_ids)
        return load_examples(data, encoder, getattr(encoder, method))[0]

    return load


def texts(example):
    decode = make_tokenizer().decode
    return [decode([i for i in ids if i != UNTRAINED]) if isinstance(ids, list) else ids for ids in example.values()]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Hi", "Yes")},
        {"messages": chat("Hi", "Yes"), "problem": "Hi", "solution": "No"},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
        {"query": "Hi", "response": "Yes", "solution": "No"},
        {"Question": "Hi", "Answer": "Yes"},
        {"instruction": "Hi", "input": "", "output": "Yes"},
        {"prompt": "Hi", "completion": "Yes</s>"},
        {"prompt": chat("Hi"), "completion": reply("Yes")},
    ],
)
def test_sft_trains_the_reply_and_its_end_in_every_layout(load, row):
    [example] = load("sft", row, system="Be brief.")[0]
    assert texts(example) == [PROMPT + "Yes</s>", "Yes</s>"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Hi", "Yes"), "rejected_response": "No"},
        {"messages": chat("Hi", "Yes"), "rejected_messages": chat("Hi", "No")},
        {"messages": json.dumps(chat("Hi", "Yes")), "rejected_messages": json.dumps(chat("Hi", "No"))},
        {"query": "Hi", "response": "Yes", "rejected_response": "No", "rejected_messages": None},
        {"prompt": "Hi", "chosen": "Yes", "rejected": "No"},
        {"prompt": chat("Hi"), "chosen": reply("Yes"), "rejected": reply("No")},
        {"prompt": "Hi", "chosen": chat("Hi", "Yes"), "rejected": chat("Hi", "No")},
        {"chosen": chat("Hi", "Yes"), "rejected": chat("Hi", "No")},
    ],
)
def test_pairs_in_every_layout(load, row):
    assert texts(load("dpo", row, system="Be brief.")[0][0]) == [PROMPT, "Yes</s>", "No</s>"]
    assert texts(load("rm", row, system="Be brief.")[0][0]) == [PROMPT + "Yes</s>", PROMPT + "No</s>", 0]


def test_labels_may_be_words_or_digits(load):
    rows = load("kto", *({"query": "Hi", "response": "Yes", "label": x} for x in (True, False, 1, 0, "false", "True")))
    assert [rows[i][0]["label"] for i in range(6)] == [True, False, True, False, False, True]


@pytest.mark.parametrize(
    ("template", "stops", "written", "trained"),
    [
        (TEMPLATE, [EOS], "Yes", "Yes</s>"),
        (None, [EOS], "Yes", "Yes</s>"),
        (OWN_END, [EOS, END], "Yes", "Yes<end>"),
        (OWN_END, [EOS], "Yes", "Yes</s>"),  # sampling would run past the template's own end
        (OPENS_THOUGHTS, [EOS], "<think>Hm</think>Yes", "Hm</think>Yes</s>"),
        (OPENS_THOUGHTS, [EOS], "Yes", "\n</think>\n\nYes</s>"),
    ],
)
def test_the_prompt_is_grpos_and_the_reply_ends_where_sampling_stops(load, template, stops, written, trained):
    row = {"query": "Hi", "response": written, "label": True}
    prompt, completion, _ = load("kto", row, template=template, stops=stops, system="Be brief.")[0][0].values()
    assert prompt == load.grpo_prompt()
    assert (prompt + completion).count(BOS) == 1
    assert make_tokenizer().decode(completion) == trained


def test_every_reply_of_a_chat_is_trained_unless_told_otherwise(load):
    messages = chat("a", "B", "c", "D")
    whole = "<s>user: a</s>assistant: B</s>user: c</s>assistant: D</s>"
    assert [*map(texts, load("sft", {"messages": messages})[0])] == [[whole, "B</s>D</s>"]]
    assert [*map(texts, load("sft", {"messages": messages}, every_turn=False)[0])] == [[whole, "D</s>"]]
    messages[1]["loss"] = False
    assert [*map(texts, load("sft", {"messages": messages})[0])] == [[whole, "D</s>"]]


def test_a_reply_that_history_rewrites_is_trained_as_it_would_be_sampled(load):
    examples = load("sft", {"messages": chat("a", "hm|B", "c", "hm|D")}, template=FORGETS_THOUGHTS)[0]
    assert [*map(texts, examples)] == [
        ["<s>user: a</s>assistant: hm|B</s>", "hm|B</s>"],
        ["<s>user: a</s>assistant: B</s>user: c</s>assistant: hm|D</s>", "hm|D</s>"],
    ]


@pytest.mark.parametrize(
    ("method", "row", "message"),
    [
        ("sft", {"query": "Hi"}, "there is no reply"),
        ("sft", {"messages": chat("Hi", " ")}, "is empty"),
        ("sft", {"query": "Hi", "answer": "1", "solution": "2"}, "answer and solution could each be the reply"),
        ("sft", {"query": "Hi", "response": ["a", "b"]}, "must hold one reply"),
        ("sft", {"query": "Hi", "response": "\ud800"}, "broken character"),
        ("dpo", {"query": "Hi", "response": "Yes"}, "no rejected reply"),
        ("dpo", {"chosen": "Hi Yes", "rejected": "Hi No"}, "answers no prompt"),
        ("dpo", {"chosen": chat("Hi", "Yes"), "rejected": chat("Ho", "No")}, "last message only"),
        ("rm", {"chosen": chat("Hi", "Yes"), "rejected": chat("Hi")}, "does not end with the assistant's"),
        ("rm", {"prompt": "Hi", "chosen": "a", "rejected": "b", "margin": "wide"}, "must hold a number"),
        ("kto", {"query": "Hi", "response": "Yes"}, "'label' must hold true or false, and is missing"),
        ("kto", {"query": "Hi", "response": "Yes", "label": -1}, "and is -1"),
    ],
)
def test_a_bad_row_is_named_or_skipped(load, method, row, message):
    good = {"query": "Hi", "response": "Yes", "rejected_response": "No", "label": True}
    with pytest.raises(UserError, match=rf"rows\.jsonl:2: .*{message}"):
        load(method, good, row)
    assert len(load(method, good, row, strict=False)) == 1


def test_an_overlong_row_is_dropped_and_counted_never_cut(load):
    rows = [{"prompt": "Hi", "chosen": "Yes", "rejected": "o" * size} for size in (1, 30, 10**6)]
    kept = load("dpo", *rows, limit=40)
    assert (len(kept), kept.dropped) == (1, 2)
    with pytest.raises(UserError, match="every row has more than 10 tokens"):
        load("dpo", *rows, limit=10)
