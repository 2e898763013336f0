import json
import re

import pytest
from tokenizers.processors import TemplateProcessing

from rlft.arguments.data import TemplateArguments
from rlft.arguments.parsing import parse
from rlft.errors import UserError
from tests.tiny import BOS, TEMPLATE, make_tokenizer


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


LAYOUTS = {
    "messages": ({"messages": chat("Q", "A")}, chat("Q")),
    "messages and solution": ({"messages": chat("Q", "other"), "solution": "A"}, chat("Q")),
    "messages in a CSV cell": ({"messages": json.dumps(chat("Q")), "answer": "A"}, chat("Q")),
    "text parts": ({"messages": chat([{"type": "text", "text": "Q"}], "A")}, chat("Q")),
    "sharegpt": ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, chat("Q")),
    "sharegpt pairs": (
        {"system": "S", "conversation": [{"assistant": "2", "human": "1"}, {"human": "Q", "assistant": "A"}]},
        chat("1", "2", "Q", system="S"),
    ),
    "alpaca": ({"instruction": "Do", "input": "this", "output": "A"}, chat("Do\nthis")),
    "alpaca without input": ({"instruction": "Q", "input": "", "output": "A"}, chat("Q")),
    "query": ({"query": "Q", "response": "A", "history": [["1", "2"]]}, chat("1", "2", "Q")),
    "any case": ({"Question": "Q", "ANSWER": "A", "System_Prompt": "S"}, chat("Q", system="S")),
    "trl text": ({"prompt": "Q", "question": "raw", "completion": "A"}, chat("Q")),
    "trl chat": ({"prompt": chat("Q"), "completion": [{"role": "assistant", "content": "A"}]}, chat("Q")),
    "verl": ({"prompt": chat("Q"), "reward_model": {"ground_truth": "A", "style": "rule"}, "images": []}, chat("Q")),
    "empty solution": ({"problem": "Q", "solution": "", "answer": "A"}, chat("Q")),
}


@pytest.mark.parametrize(("row", "messages"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_gives_its_prompt_its_gold_answer_and_all_its_columns(write, load, tokenizer, row, messages):
    [prompt], _ = load(write([row]))
    assert (prompt.messages, prompt.reference, prompt.columns) == (messages, "A", row)
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert list(prompt.token_ids) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"task": "Q", "answer": "A"}, "no column is a prompt. The columns are ['task', 'answer']"),
        ({"question": "Q", "problem": "P"}, "question and problem could each be the prompt"),
        ({"prompt": " "}, "the prompt in column 'prompt' is empty"),
        ({"messages": [{"role": "assistant", "content": "A"}]}, "the prompt in column 'messages' is empty"),
        ({"messages": [{"role": "usr", "content": "Q"}]}, "unknown role 'usr'"),
        ({"messages": ["Q"]}, "a message must look like"),
        ({"messages": "[{'role': user}]"}, "column 'messages' holds text that is not valid JSON"),
        ({"prompt": {"text": "Q"}}, "expected text"),
        ({"prompt": "\ud83d"}, "the text has a broken character"),
        ({"prompt": "<image>Q", "images": ["cat.png"]}, "column 'images' holds images"),
        ({"messages": chat([{"type": "image_url", "image_url": "x"}])}, "a message has a part of type 'image_url'"),
    ],
)
def test_a_bad_row_is_named_or_skipped(write, load, row, message):
    path = write([{"prompt": "fine"}, row])
    with pytest.raises(UserError, match=re.escape(f"{path}:2: {message}")):
        load(path)
    assert [prompt.columns for prompt in load(path, strict=False)[0]] == [{"prompt": "fine"}]


def test_columns_are_renamed_first(write, load):
    path = write("Aufgabe;Lösung;solution\nQ;007;old\n", "a.csv")
    [prompt], _ = load(path, columns={"Aufgabe": "query", "Lösung": "solution"})
    assert prompt.columns == {"query": "Q", "solution": "007"}
    with pytest.raises(UserError, match="renames 'Losung', but no dataset has it"):
        load(path, columns={"Aufgabe": "query", "Losung": "solution"})


def test_a_rows_system_prompt_wins_over_the_option(write, load):
    path = write([{"prompt": "Q"}, {"prompt": "Q", "system": "own"}, {"messages": chat("Q", system="own")}])
    prompts, _ = load(path, system=parse(TemplateArguments, {"system": write("From a file.\n", "system.txt")}).system)
    assert [prompt.messages for prompt in prompts] == [chat("Q", system=s) for s in ("From a file.", "own", "own")]
    assert (
        load(path, system=parse(TemplateArguments, {"system": "Write to notes.txt"}).system)[0][0].messages[0][
            "content"
        ]
        == "Write to notes.txt"
    )
    with pytest.raises(UserError, match=r"--system missing\.txt"):
        load(path, system=parse(TemplateArguments, {"system": "missing.txt"}).system)


def test_template_variables_come_from_options_then_rows(write, load):
    tokenizer = make_tokenizer(
        "{{ messages[0].content }} {{ enable_thinking }} {{ tone }} {{ tools[0].name if tools }}"
    )
    path = write([{"prompt": "Q"}, {"prompt": "Q", "chat_template_kwargs": {"tone": "b"}, "tools": '[{"name": "f"}]'}])
    prompts, _ = load(path, tokenizer=tokenizer, enable_thinking=False, chat_template_kwargs={"tone": "a"})
    assert [tokenizer.decode(prompt.token_ids) for prompt in prompts] == ["Q False a ", "Q False b f"]


def test_a_row_that_the_template_refuses_is_found_up_front(write, load):
    tokenizer = make_tokenizer("{{ raise_exception('no system role') if messages[0].role == 'system' }}" + TEMPLATE)
    with pytest.raises(UserError, match=r":2: the model's chat template refuses .* no system role"):
        load(write([{"prompt": "Q"}, {"prompt": "Q", "system": "S"}]), tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("template", "query", "rendered"),
    [(TEMPLATE, "Q", "<s>user: Q</s>assistant: "), (None, "Q", "<s>Q"), (None, "<s>Q", "<s>Q")],
)
def test_exactly_one_bos_with_and_without_a_template(write, load, template, query, rendered):
    tokenizer = make_tokenizer(template)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    assert tokenizer.encode("x")[0] == BOS
    [prompt], _ = load(write([{"prompt": query}]), tokenizer=tokenizer)
    assert tokenizer.decode(prompt.token_ids) == rendered
