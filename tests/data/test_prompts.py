import tracemalloc
from pathlib import Path
from unittest.mock import patch

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import Qwen2Tokenizer

from rlft.arguments.data import DataArguments
from rlft.data.layouts import Chat
from rlft.data.sources import Source, load_table
from rlft.data.splits import TRAINING_SPLITS
from rlft.data.template import Template
from rlft.errors import UserError

CARD = """---
configs:
- config_name: easy
  data_files:
  - {split: train, path: easy/train.csv}
  - {split: test, path: easy/test.csv}
- config_name: hard
  data_files: hard/*.csv
---
"""


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def repository(write):
    """A folder laid out as a hub dataset with two subsets."""
    write("question,answer\neasy,007\nblank,NA\n", "repo/easy/train.csv")
    write("question,answer\ntest,1\n", "repo/easy/test.csv")
    write("question,answer\nhard,2\n", "repo/hard/0.csv")
    return str(Path(write(CARD, "repo/README.md")).parent)


def numbered(count):
    return [{"prompt": str(i)} for i in range(count)]


def queries(prompts):
    return [prompt.messages[-1]["content"] for prompt in prompts]


@pytest.mark.parametrize(
    ("spec", "source"),
    [
        ("openai/gsm8k", Source("openai/gsm8k")),
        ("hf::openai/gsm8k:main/socratic#50", Source("openai/gsm8k", ("main", "socratic"), 50)),
        ("data/a.jsonl#3", Source("data/a.jsonl", (), 3)),
    ],
)
def test_specs(spec, source):
    assert Source.parse(spec) == source


def test_an_existing_path_is_taken_literally(write, load):
    assert len(load(write(numbered(5), "a:b#2.jsonl"))[0]) == 5
    assert len(load(write(numbered(5), "a:b.jsonl") + "#2")[0]) == 2


@pytest.mark.parametrize(
    ("suffix", "message"),
    [("#0", "the count after #"), ("#1e3", "the count after #"), (":main", "no subset"), ("l", "Did you mean .*jsonl")],
)
def test_bad_specs(write, load, suffix, message):
    with pytest.raises(UserError, match=message):
        load(write(numbered(2)) + suffix)


def test_several_datasets_join_and_keep_their_own_columns(write, load):
    prompts, held_out = load(write([{"prompt": "a", "x": 1}]), write("question,answer\nb,2\n", "b.csv"))
    assert (queries(prompts), prompts.columns, held_out) == (["a", "b"], ("prompt", "x", "question", "answer"), None)
    assert prompts[-1].source.endswith("b.csv:2")


def test_count_samples_by_seed(write, load):
    path = write(numbered(100)) + "#10"
    first, again, other = (queries(load(path, data_seed=seed)[0]) for seed in (1, 1, 2))
    assert first == again != other
    assert len(set(first)) == 10
    assert queries(load(path, dataset_shuffle=False)[0]) == [str(i) for i in range(10)]


def test_repeated_rows_never_leak_into_the_held_out_share(write, load):
    train, held_out = load(write(numbered(10)) + "#50", split_dataset_ratio=0.2)
    assert (len(train), len(held_out)) == (48, 2)
    assert sorted({*queries(train)} | {*queries(held_out)}) == queries(load(write(numbered(10)))[0])
    assert not {*queries(train)} & {*queries(held_out)}


def test_overlong_prompts_are_dropped_at_the_exact_limit_and_counted(write, load):
    path = write([{"prompt": "é" * size} for size in (*range(1, 41), 2_000_000)])
    limit = len(load(path, limit=200)[0][19].token_ids)
    prompts, _ = load(path, max_length=limit)
    assert (len(prompts), prompts.dropped) == (20, 21)
    with pytest.raises(UserError, match="every prompt has more than 5 tokens"):
        load(path, limit=5)


@given(st.lists(st.text(st.characters(exclude_categories=["Cs"])), min_size=1, max_size=4))
def test_the_cheap_length_bound_never_underestimates(tokenizer, texts):
    template = Template(DataArguments(), tokenizer)
    chat = Chat([{"role": "user", "content": text} for text in texts], None, {})
    assert template.most_tokens(chat, 10**6) >= len(template.encode(chat))


PIECES = [" the", " clips", "clips", " sold.", " Zq,", " ", "  ", "\n", " 12", "'s", " é", "?"]


@pytest.fixture(scope="module")
def subwords(tokenizer):
    trained = Qwen2Tokenizer().train_new_from_iterator(["".join(PIECES) * 3], 400, show_progress=False)
    trained.chat_template = tokenizer.chat_template
    return trained


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=300).map("".join))
def test_the_bound_by_words_never_underestimates(subwords, text):
    template, chat = Template(DataArguments(), subwords), Chat([{"role": "user", "content": text}], None, {})
    assert template.most_tokens(chat, 8) >= len(template.encode(chat))


def test_rows_with_more_bytes_than_the_limit_are_not_rendered_if_their_words_fit(write, load, subwords):
    path = write([{"prompt": f"{i}" + " the clips" * 50} for i in range(100)])
    with patch.object(Template, "render", autospec=True, side_effect=Template.render) as render:
        assert len(load(path, limit=200, tokenizer=subwords)[0]) == 100
    assert render.call_count == 1


def test_loading_tokenises_no_short_row_and_holds_no_rows(write, load, monkeypatch):
    path, calls, tokenize = write([{"prompt": f"{i} " + "x" * 800} for i in range(20_000)]), [], Template.tokenize
    monkeypatch.setattr(Template, "tokenize", lambda self, texts: calls.extend(texts) or tokenize(self, texts))
    tracemalloc.start()
    prompts, _ = load(path)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(prompts), len(calls)) == (20_000, 1)
    assert held < 2**20 and peak < Path(path).stat().st_size / 2


def test_editing_the_file_or_a_row_does_not_change_a_running_job(write, load):
    prompts, _ = load(write([{"prompt": "a", "tests": [1]}]))
    write(numbered(3))
    prompts[0].columns["tests"].clear()
    assert prompts[0].columns == {"prompt": "a", "tests": [1]}


def test_a_folder_in_hub_layout(repository, load):
    train, held_out = load(f"{repository}:easy/hard", val_dataset=(f"{repository}:easy",))
    assert (queries(train), queries(held_out)) == (["easy", "blank", "hard"], ["test"])
    assert (train[0].reference, train[0].source) == ("007", f"{repository}/easy/train.csv:2")
    with pytest.raises(UserError, match=r"(?s)cannot load this folder.*easy.*hard"):
        load(f"{repository}:medium")


def test_the_hub_loader_keeps_csv_cells_as_text(repository):
    assert [row["answer"] for row in load_table(repository, "easy", TRAINING_SPLITS)] == ["007", "NA"]


def test_plain_and_saved_folders(write, load, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("rlft.data.sources.logger.warning", lambda *parts: warnings.append(parts[1]))
    write("prompt\nodd one out\n", "plain/c.csv")
    write(numbered(2), "plain/a.jsonl")
    write(numbered(1), "plain/b.jsonl")
    datasets.DatasetDict(train=datasets.Dataset.from_list(numbered(4))).save_to_disk(tmp_path / "saved")
    assert queries(load(str(tmp_path / "plain"), str(tmp_path / "saved"))[0]) == list("0100123")
    assert warnings == ["c.csv"]


def test_a_hub_id_that_cannot_be_loaded(load, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="cannot load it from the hub, and no local file has this name"):
        load("data/train")
