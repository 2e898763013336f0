"""No prompt is on both sides, whatever the files hold and however they are edited."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlft.arguments.data import DataArguments
from rlft.data import load_prompts
from rlft.data.examples import Encoder, load_examples
from rlft.data.split import NO_PAST, Past, prompt_key
from rlft.data.template import Template
from rlft.errors import UserError
from tests.tiny import EOS

NUMBERS = st.lists(st.integers(0, 30), min_size=2, max_size=40).filter(lambda numbers: len(set(numbers)) > 1)


def rows(names):
    return [{"prompt": str(name), "response": "yes", "rejected": "no", "label": True} for name in names]


def sides(tokenizer, *dataset, past=NO_PAST, **options):
    train, held_out = load_prompts(DataArguments(dataset=dataset, **options), tokenizer, 1000, past)
    return *([prompt.messages[-1]["content"] for prompt in part or ()] for part in (train, held_out)), train.split


def examples(tokenizer, path, method, **options):
    data = DataArguments(dataset=(path,), **options)
    encoder = Encoder(Template(data, tokenizer), [EOS], 1000)
    return load_examples(data, encoder, getattr(encoder, method))


def save(folder, name, content):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in content))
    return str(folder / name)


@pytest.mark.parametrize(
    ("shuffle", "expected"),
    [
        (True, ["a3 a4 a5 a6 a7 a10 b0 b1 b2 b4 b5 b6 b8 b0 b1 b2", "a2 a8 b3 b7"]),
        (False, ["a0 a1 a2 a3 a4 a5 b0 b1 b2 b3 b4 b5 b6 b0 b1 b2", "a6 a7 b7 b8"]),
    ],
)
def test_distinct_prompts_are_split_as_the_first_release_split_them(write, tokenizer, shuffle, expected):
    a, b = (write(rows(f"{name}{i}" for i in range(count)), f"{name}.jsonl") for name, count in (("a", 12), ("b", 9)))
    *parts, _ = sides(tokenizer, f"{a}#8", f"{b}#12", split_dataset_ratio=0.3, data_seed=5, dataset_shuffle=shuffle)
    assert [" ".join(part) for part in parts] == expected


def test_the_key_that_checkpoints_hold_never_changes():
    assert prompt_key([{"role": "user", "content": " Hi\n"}], {}) == 0x10F621F6973F2A42


@given(NUMBERS, NUMBERS, st.floats(0.01, 0.9))
def test_equal_prompts_fall_on_one_side_and_no_row_is_lost(tokenizer, tmp_path_factory, first, second, ratio):
    folder = tmp_path_factory.mktemp("rows")
    chats = [{"messages": [{"role": "user", "content": str(number)}]} for number in second]
    files = save(folder, "a.jsonl", rows(first)), save(folder, "b.jsonl", chats)
    train, held_out, split = sides(tokenizer, *files, split_dataset_ratio=ratio)
    assert held_out and not {*train} & {*held_out}
    assert sorted(map(int, train + held_out)) == sorted(first + second)
    assert sides(tokenizer, *files, split_dataset_ratio=ratio, past=Past(split, True))[:2] == (train, held_out)


def test_the_same_rows_in_two_files_hold_out_the_share_that_was_asked_for(write, tokenizer):
    files = write(rows(range(200))), write(rows(range(200)), "copy.jsonl")
    train, held_out, _ = sides(tokenizer, *files, split_dataset_ratio=0.1)
    assert (len(train), len(held_out), {*train} & {*held_out}) == (360, 40, set())


@given(NUMBERS, NUMBERS, st.sampled_from(["", "#2", "#50"]), st.randoms())
def test_edits_keep_the_held_out_rows_in_their_order(tokenizer, tmp_path_factory, before, added, count, random):
    folder, options = tmp_path_factory.mktemp("rows"), dict(split_dataset_ratio=0.3)
    _, held_out, split = sides(tokenizer, save(folder, "a.jsonl", rows(dict.fromkeys(before))) + count, **options)
    after = [*held_out, *map(str, added), *(f"new {i}" for i in range(200))]
    random.shuffle(after)
    train, again, kept = sides(
        tokenizer, save(folder, "a.jsonl", rows(after)) + count, past=Past(split, True, 9), **options
    )
    assert again == held_out and not {*train} & {*held_out} and kept.since == 0


def test_a_held_out_row_that_is_taken_out_is_not_replaced_nor_trained_on_when_it_returns(write, tokenizer):
    options = dict(split_dataset_ratio=0.1)
    _, (gone, *others), split = sides(tokenizer, write(rows(range(50))), **options)
    for step, names in (4, [i for i in range(50) if i != int(gone)]), (8, range(50)):
        train, held_out, split = sides(tokenizer, write(rows(names)), past=Past(split, True, step), **options)
        assert (held_out, len(train), split.since) == (others, 45, 4) and gone not in train
    with pytest.raises(UserError, match="None of the 4 rows"):
        sides(tokenizer, write(rows(train)), past=Past(split, True), **options)


def test_rows_that_are_also_in_val_dataset_are_left_out_and_counted(write, tokenizer, monkeypatch):
    said = []
    monkeypatch.setattr("rlft.data.split.logger.warning", lambda text, *values: said.append(text % values))
    path, named = write(rows([0, 1, 2, 2, 3])), write("question\n2 \n3\n9\n", "val.csv")
    assert sides(tokenizer, path, val_dataset=(named,))[0] == ["0", "1"]
    assert said == ["3 rows of --dataset are left out of training, because their prompts are held out."]
    with pytest.raises(UserError, match="No row is left to train on"):
        sides(tokenizer, path, val_dataset=(path,))


@pytest.mark.parametrize("method", ["sft", "dpo", "kto", "rm"])
def test_every_method_knows_a_prompt_by_the_same_key(write, tokenizer, method):
    path = write(rows([*range(20), *range(20)]))
    train, held_out = examples(
        tokenizer, path, method, split_dataset_ratio=0.25, system="Be brief.", prompt_format="Do {prompt}."
    )
    assert (len(train), len(held_out)) == (30, 10)
    assert train.split.as_json() == sides(tokenizer, path, split_dataset_ratio=0.25)[2].as_json()


def test_a_pair_of_whole_conversations_is_known_by_their_prompt(write, tokenizer):
    def chat(number, reply):
        return [{"role": "user", "content": str(number)}, {"role": "assistant", "content": reply}]

    pairs = write([{"chosen": chat(i, "yes"), "rejected": chat(i, "no")} for i in range(8)], "pairs.jsonl")
    assert len(examples(tokenizer, pairs, "dpo", val_dataset=(write(rows([1, 2])),))[0]) == 6


def test_sft_never_trains_a_held_out_prompt_as_an_earlier_turn(write, tokenizer):
    longer = write([{"history": [[str(i), "yes"]], **rows(["more"])[0]} for i in range(3)], "longer.jsonl")
    counts = [len(examples(tokenizer, longer, each, val_dataset=(write(rows([1])),))[0]) for each in ("sft", "kto")]
    assert counts == [2, 3]


def test_a_later_run_keeps_each_prompt_on_its_side_and_splits_the_new_ones(write, tokenizer):
    trained, held_out, split = sides(tokenizer, write(rows(range(40))), split_dataset_ratio=0.25)
    path = write(rows(range(60)))
    train, scored, _ = sides(tokenizer, path, split_dataset_ratio=0.1, data_seed=1, past=Past(split))
    assert {*held_out} < {*scored} and {*trained} < {*train} and len(scored) == 12
    train, scored, _ = sides(tokenizer, path, past=Past(split))
    assert (len(train), scored) == (50, []) and not {*train} & {*held_out}
    with pytest.raises(UserError, match="has trained on these prompts"):
        sides(tokenizer, write(rows(trained)), split_dataset_ratio=0.1, past=Past(split))


def test_a_split_by_position_stays_as_it_was_until_the_data_changes(write, tokenizer):
    path, options = write(rows([*range(20), *range(20)])), dict(split_dataset_ratio=0.2)
    train, held_out, split = sides(tokenizer, path, past=Past(None, True), **options)
    assert (len(train), len(held_out)) == (32, 8) and {*train} & {*held_out}
    assert sides(tokenizer, path, past=Past(split, True), **options)[:2] == (train, held_out)
    train, again, _ = sides(tokenizer, write(rows([*range(21), *range(20)])), past=Past(split, True), **options)
    assert again == held_out and not {*train} & {*held_out}


def test_one_prompt_cannot_be_split_unless_an_environment_tells_its_rows_apart(write, tokenizer):
    with pytest.raises(UserError, match="has one prompt"):
        sides(tokenizer, write(rows(["Play"] * 10)), split_dataset_ratio=0.2)
    games = write([{"prompt": "Play", "env_config": {"seed": i}} for i in range(10)])
    assert [len(part) for part in sides(tokenizer, games, split_dataset_ratio=0.2)[:2]] == [8, 2]
