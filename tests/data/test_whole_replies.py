"""Every token of a reply is trained or its row is refused, on the chat templates that models ship with."""

import json
from importlib.resources import files

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlft.arguments.data import DataArguments
from rlft.data.examples import UNTRAINED, Encoder, load_examples
from rlft.data.layouts import BadRow
from rlft.data.template import Template
from rlft.errors import UserError
from tests.tiny import EOS, make_tokenizer

TEMPLATES = files("trl") / "chat_templates"
ASK = {"role": "user", "content": "Hi"}
INLINE = "<think>\nHmm so\n</think>\n\nYes"
TOKENIZER = make_tokenizer()


def encoder(name, **options):
    TOKENIZER.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    return Encoder(Template(DataArguments(**options), TOKENIZER), [EOS], 10_000)


def trained(examples):
    return "".join(TOKENIZER.decode([i for i in example["labels"] if i != UNTRAINED]) for example in examples)


def said(content, **more):
    return {"role": "assistant", "content": content, **more}


def tool(name, **properties):
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}}


CALLS = [{"name": "weather", "arguments": {"city": "Tromsø"}}, {"name": "add", "arguments": {"a": 1, "b": [2]}}]
TOOLS = [tool("weather", city="string"), tool("add", a="integer", b="array")]
RESULT = {"role": "tool", "content": "ok"}
DIALECTS = {
    "transformers": lambda call: [said("", tool_calls=[{"type": "function", "function": call}]), RESULT],
    "openai": lambda call: [
        said(None, tool_calls=[{"id": "1", "function": call | {"arguments": json.dumps(call["arguments"])}}]),
        RESULT | {"tool_call_id": "1"},
    ],
    "openai's first": lambda call: [said(None, function_call=call), RESULT | {"role": "function"}],
    "ms-swift": lambda call: [{"role": "tool_call", "content": json.dumps(call)}, RESULT | {"role": "tool_response"}],
    "sharegpt": lambda call: [
        {"from": "function_call", "value": json.dumps(call)},
        {"from": "observation", "value": "ok"},
    ],
}


def tool_rows(dialect):
    turns = [[ASK, *DIALECTS[dialect](call), said("Done")] for call in CALLS]
    return [{"messages": each, "tools": [its]} for each, its in zip(turns, TOOLS, strict=True)]


def save(rows, path):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path)
    elif path.suffix == ".csv":
        pd.DataFrame(rows).map(json.dumps).to_csv(path)
    else:
        path.write_text(json.dumps(rows))
    return str(path)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.parquet"])
def test_tool_data_trains_alike_from_every_dialect_and_format(tmp_path, dialect, name):
    qwen = encoder("qwen2_5")
    rows, _ = load_examples(DataArguments(dataset=(save(tool_rows(dialect), tmp_path / name),)), qwen, qwen.sft)
    assert [rows[0], rows[1]] == [qwen.sft(row) for row in tool_rows("transformers")]
    assert '{"name": "weather", "arguments": {"city": "Tromsø"}}' in trained(rows[0])


def test_anthropics_blocks_and_calls_after_a_reply():
    blocks = [{"type": "text", "text": "Wait"}, {"type": "tool_use", "name": "add", "input": CALLS[1]["arguments"]}]
    result = {"role": "user", "content": [{"type": "tool_result", "content": "ok"}]}
    calls = [{"role": "tool_call", "content": CALLS[1]}]
    expected, *others = (
        encoder("qwen2_5").sft({"messages": [ASK, *turns, said("Done")]})
        for turns in (
            [said("Wait", tool_calls=CALLS[1:]), RESULT],
            [said(blocks), result],
            [said("Wait"), *calls, RESULT],
        )
    )
    assert others == [expected, expected]


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseekv3"])
def test_templates_that_take_arguments_as_text(name):
    assert '{"city": "Tromsø"}' in trained(encoder(name).sft({"messages": [ASK, said("", tool_calls=CALLS[:1])]}))


REASONED = [
    {"messages": [ASK, said(INLINE)]},
    {"messages": [ASK, said("Yes", reasoning_content="Hmm so")]},
    {"messages": [ASK, said("Yes", thinking="Hmm so")]},
    {"input": "Hi", "content": "Yes", "reasoning_content": "Hmm so"},
]


@pytest.mark.parametrize("row", REASONED)
@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseek_r1_distill_v2", "qwen3", "qwen2_5"])
def test_reasoning_is_trained_wherever_it_is_written(name, row):
    [example] = encoder(name).sft(row)
    text = TOKENIZER.decode(example["input_ids"])
    assert text.endswith(INLINE + "</s>") and text.count("<think>") == 1
    assert trained([example]).endswith("Hmm so\n</think>\n\nYes</s>")


def test_no_template_loses_a_part_of_a_reply():
    names = [file.name.removesuffix(".jinja") for file in TEMPLATES.iterdir() if file.name.endswith(".jinja")]
    replies = [
        (said("Lead<think>Hmm so</think>Yes"), ["Lead", "Hmm so", "Yes"]),
        (said("Yes", reasoning_content="Hmm so"), ["Hmm so", "Yes"]),
        (said("Wait", tool_calls=CALLS), ["Wait", "weather", "Troms", "add"]),
    ]
    outcomes = []
    for name in sorted(name for name in names if "_training" not in name and "_v" not in name):
        its = encoder(name)
        for reply, parts in replies:
            try:
                text = trained(its.sft({"messages": [ASK, reply]}))
            except BadRow:
                text = None
            assert text is None or all(part in text for part in parts), name
            outcomes.append(text is not None)
    assert sum(outcomes) > 0.7 * len(outcomes)


@pytest.mark.parametrize(
    ("name", "options", "method", "row", "message"),
    [
        ("qwen3", {"enable_thinking": False}, "sft", REASONED[1], "no place for this reply's reasoning"),
        (
            "deepseek_r1_distill",
            {},
            "rm",
            {"prompt": "Hi", "chosen": INLINE, "rejected": "No"},
            "leaves out the reply's",
        ),
        ("qwen3", {}, "sft", {"messages": [ASK, said("Yes")], "response": "No"}, "are two replies"),
        ("qwen3", {}, "sft", {"messages": [ASK, said("Yes", weight=0)]}, "no reply is left"),
        ("qwen3", {}, "sft", {"messages": [ASK, {"role": "tool_call", "content": "f(1)"}]}, "not valid JSON"),
    ],
)
def test_refusals(write, name, options, method, row, message):
    its = encoder(name, **options)
    with pytest.raises(UserError, match=message):
        load_examples(DataArguments(dataset=(write([row]),)), its, getattr(its, method))


def test_pairs_as_anthropics_transcripts_in_csv_cells_and_after_a_rendered_prompt():
    qwen, history = encoder("qwen2_5"), [ASK, said("Hello"), {"role": "user", "content": "Sure?"}]
    transcript = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Sure?\n\nAssistant: "
    rendered = TOKENIZER.apply_chat_template(history, tokenize=False, add_generation_prompt=True)
    expected, *others = (
        qwen.dpo(row)
        for row in (
            {"prompt": history, "chosen": "Yes", "rejected": "No"},
            {"chosen": transcript + "Yes", "rejected": transcript + "No"},
            {"prompt": repr(history), "chosen": repr([said("Yes")]), "rejected": json.dumps([said("No")])},
            {"prompt": rendered, "chosen": "Yes", "rejected": "No"},
        )
    )
    assert others == [expected] * 3
