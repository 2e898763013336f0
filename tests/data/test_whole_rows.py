"""Nothing that a row gives is silently left out of its prompt, or misread."""

import json
import re
import shlex

import pandas as pd
import pytest

from rlft.arguments.data import DataArguments
from rlft.data.layouts import unread_columns
from rlft.data.replies import REPLY_COLUMNS
from rlft.errors import UserError
from tests.tiny import TEMPLATE, make_tokenizer

NAN = float("nan")
ASKED = [{"role": "user", "content": 'It\'s "Q"\n'}]
ANSWERED = [*ASKED, {"role": "assistant", "content": "A"}]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
OPEN = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("as_text", [json.dumps, repr])
def test_lists_in_csv_cells(tmp_path, load, as_text):
    row = {"prompt": ASKED, "reward_model": {"ground_truth": "4"}, "images": []}
    pd.DataFrame([{name: as_text(value) for name, value in row.items()}]).to_csv(tmp_path / "a.csv")
    [prompt], _ = load(str(tmp_path / "a.csv"))
    assert (prompt.messages, prompt.reference) == (ASKED, "4")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "conversations": [{"from": "human", "value": "raw"}], "reward_model": {"ground_truth": "A"}},
        {"messages": [{"role": "user", "content": [{"type": "text", "value": ASKED[0]["content"]}]}], "answer": "A"},
        {"messages": [{"from": "human", "content": ASKED[0]["content"]}, {"role": "model", "parts": [{"text": "A"}]}]},
        {"messages": ASKED, "solution": NAN, "answer": "A", "system": NAN, "tools": NAN, "image": NAN},
        {"prompt": ASKED[0]["content"], "choices": ["Q"], "context": "", "history": NAN, "answer": "A"},
    ],
)
def test_the_prompt_and_the_gold_answer_are_found(write, load, row):
    [prompt], _ = load(write([row]))
    assert (prompt.messages, prompt.reference) == (ASKED, "A")


@pytest.mark.parametrize(
    ("row", "gold"),
    [
        ({"messages": ANSWERED, "label": True}, "A"),
        ({"messages": ANSWERED, "label": False}, None),
        ({"prompt": "Q", "completion": "A", "label": "0"}, None),
        ({"prompt": "Q", "completion": "A", "label": False, "solution": "B"}, "B"),
        ({"prompt": "Q", "label": True}, True),
        ({"messages": ANSWERED, "label": "B"}, "B"),
    ],
)
def test_ktos_label_and_the_reply_that_it_condemns_are_no_gold_answer(write, load, row, gold):
    assert load(write([row]))[0][0].reference == gold


@pytest.mark.parametrize(
    ("row", "joined"),
    [
        ({"prompt": "Add.", "input": "2+2"}, "Add.\n\n2+2"),
        ({"instruction": "Who?", "context": "Ann {x}."}, "Ann {x}.\n\nWho?"),
        ({"question": "Pick", "choices": ["x", "y"]}, "Pick\n\nA. x\nB. y"),
        ({"question": "Pick", "options": "['x', 'y']"}, "Pick\n\nA. x\nB. y"),
        ({"question": "Pick", "choices": {"text": ["x", "y"], "label": ["1", "2"]}}, "Pick\n\n1. x\n2. y"),
        ({"Question": "Pick", "A": "x", "B": "y", "C": "z"}, "Pick\n\nA. x\n\nB. y\n\nC. z"),
    ],
)
def test_a_refusal_shows_how_to_join_a_prompts_columns_or_leave_one_out(write, load, row, joined):
    with pytest.raises(UserError, match="the model would not see it") as refusal:
        load(path := write([row]))
    formats = [shlex.split(text)[0] for text in re.findall("--prompt_format ('.*?')", str(refusal.value))]
    prompts = [load(path, prompt_format=each)[0][0] for each in formats]
    assert [prompt.messages[0]["content"] for prompt in prompts] == [joined, next(iter(row.values()))]
    assert row.items() <= prompts[0].columns.items()


def test_a_bad_prompt_format(write, load):
    with pytest.raises(UserError, match="needs the column 'qestion'"):
        load(write([{"question": "Q"}]), prompt_format="{qestion}")
    for text in ("question", "{question} \\boxed{}", "{question"):
        assert "--prompt_format needs column names" in next(DataArguments(prompt_format=text).problems())


def test_columns_that_play_no_part_are_known():
    assert unread_columns(["id", "problem", "solution", "answer", "system", "hint"]) == ["id", "answer", "hint"]
    assert unread_columns(["query", "solution", "response"], REPLY_COLUMNS) == ["solution"]
    assert unread_columns(["messages", "solution"], REPLY_COLUMNS) == ["solution"]


@pytest.mark.parametrize(
    ("template", "text", "rendered"),
    [
        (CHATML, OPEN, OPEN),
        (CHATML, OPEN + "Let me think.", OPEN + "Let me think."),
        (CHATML, "<|im_start|>user\nQ<|im_end|>", OPEN),
        (CHATML, "What is <|im_end|> for?", OPEN.replace("Q", "What is <|im_end|> for?")),
        (TEMPLATE, "<s>user: Q</s>assistant: ", "<s>user: Q</s>assistant: "),
    ],
)
def test_a_prompt_with_chat_markers_is_wrapped_once(write, load, template, text, rendered):
    tokenizer = make_tokenizer(template)
    assert tokenizer.decode(load(write([{"prompt": text}]), tokenizer=tokenizer)[0][0].token_ids) == rendered


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "[INST] Q [/INST]"}, "not as this model's template writes them"),
        ({"prompt": OPEN, "system": "S"}, "can take no system prompt"),
        ({"prompt": "[{'role': 'user', 'content': 'Q'}\n {'role': 'user', 'content': 'Q'}]"}, "not valid JSON"),
        ({"prompt": "<image>Q", "image_path": "a.png"}, "column 'image_path' holds images"),
        ({"prompt": "Is <image> a cat?", "file": "a.png"}, "the tag <image>"),
        ({"messages": [{"role": "user", "content": "Q\n<image>"}]}, "the tag <image>"),
        ({"messages": [{"role": "user", "content": "Q", "images": ["x"]}]}, "a message has images"),
        ({"prompt": "Q", "tools": [{"name": "get_weather"}]}, "has no place for tools"),
        (
            {"messages": [*ASKED, {"role": "tool_call", "content": {"name": "f"}}, {"role": "tool", "content": "1"}]},
            "leaves a tool call out",
        ),
    ],
)
def test_what_the_model_would_not_see_is_refused(write, load, row, message):
    with pytest.raises(UserError, match=message):
        load(write([row]), tokenizer=make_tokenizer(CHATML))


def test_a_role_that_the_template_skips_is_refused(write, load):
    tokenizer = make_tokenizer(TEMPLATE.replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(UserError, match="leaves a system message out"):
        load(write([{"prompt": "Q"}]), tokenizer=tokenizer, system="S")


def test_text_about_tags_and_lists_stays_text(write, load):
    texts = ["What does <image> do in SVG?", '[{"from": "Oslo", "value": 3}]']
    assert [prompt.messages[0]["content"] for prompt in load(write([{"prompt": t} for t in texts]))[0]] == texts


def test_several_gold_answers_from_a_csv_cell_and_as_squad_writes_them(write, load):
    cell = write("question,answers\nQ,\"['Paris', 'Lutetia']\"\n", "data.csv")
    squad = write([{"question": "Q", "answers": {"text": ["Paris", "Lutetia"], "answer_start": [0, 9]}}])
    assert [prompt.reference for prompt in load(cell, squad)[0]] == [["Paris", "Lutetia"]] * 2


def test_lettered_choices_refuse_an_index_as_their_gold_answer(write, load):
    path, joined = write([{"question": "Q", "choices": ["x", "y"], "answer": 1}]), "{question} {choices}"
    with pytest.raises(UserError, match="holds the index 1"):
        load(path, prompt_format=joined)
    assert load(path, prompt_format=joined, columns={"answer": "answer_index"})[0][0].columns["answer_index"] == 1
