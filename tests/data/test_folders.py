"""Which files of a folder, a pattern or a hub dataset a job reads, and which it names."""

import logging
import tempfile
from pathlib import Path

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlft.data.layouts import has_prompt_column
from rlft.data.sources import Source, load_table
from rlft.data.splits import HELD_OUT_SPLITS, TRAINING_SPLITS
from rlft.errors import UserError

SHARDS = "data/train_sft-00000-of-00001 data/test_sft-00000-of-00001"


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def folder(root, names, card="# My data\n"):
    """Each file has one row, whose prompt is the file's name."""
    for name in names.split():
        (path := root / f"{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{{"prompt": "{name}"}}\n')
    (root / "README.md").write_text(card)
    return str(root)


def read(spec, splits=TRAINING_SPLITS):
    return " ".join(row["prompt"] for _, row in Source.parse(spec).rows(splits, has_prompt_column))


@pytest.mark.parametrize(
    ("names", "trained", "held_out"),
    [
        ("part-0 part-1 test", "part-0 part-1", "test"),
        ("data/part-0 data/part-1 data/test", "data/part-0 data/part-1", "data/test"),
        ("trainSet testSet", "trainSet", "testSet"),
        ("trainSet/a testSet/a", "trainSet/a", "testSet/a"),
        ("Train TEST valdata", "Train", "valdata"),
        ("训练集 测试集", "训练集", "测试集"),
        ("citation notice", "citation notice", "citation notice"),
        ("gsm8ktrain gsm8ktest", "gsm8ktrain", "gsm8ktest"),
        ("train holdout", "train", "holdout"),
        ("rows held_out", "rows", "held_out"),
        ("train more", "train", None),
        ("train/a more/b", "train/a", None),
        ("easy/a hard/b", "easy/a hard/b", "easy/a hard/b"),
        ("contest latest", "contest latest", "contest latest"),
        ("train/test_cases test/a", "train/test_cases", "test/a"),
        ("test", None, "test"),
        ("train", "train", None),
        ("train_test", None, None),
        (SHARDS, *SHARDS.split()),
    ],
)
def test_no_split_stands_in_for_another_and_every_file_is_read_or_named(tmp_path, caplog, names, trained, held_out):
    path = folder(tmp_path / "br[1]", names)
    for splits, expected in ((TRAINING_SPLITS, trained), (HELD_OUT_SPLITS, held_out)):
        caplog.clear()
        if expected is None:
            with pytest.raises(UserError, match=f"It has no {splits[0]}"):
                read(path, splits)
            continue
        with caplog.at_level(logging.INFO, "rlft"):
            assert read(path, splits) == expected
        assert all(name in expected.split() or f"{name}.jsonl" in caplog.text for name in names.split())


def test_files_that_cannot_be_read_are_named_once(tmp_path, load, caplog):
    (tmp_path / "more.pkl").touch()
    load(folder(tmp_path, "a") + "#1")
    assert caplog.text.count("Not reading more.pkl") == 1


STEMS = ["train", "train_a", "b_train", "training-1", "x/train", "a.train.2", "2train", "train10", "train9"]
FOLDERS = ["train/b", "train/a/c", "train_1/a", "x_train/a", "x/train/a", "training/a"]


@given(
    st.sampled_from([STEMS, FOLDERS, ["b", "a/b", "a-1", "A", "a"]]).flatmap(
        lambda n: st.sets(st.sampled_from(n), min_size=1)
    )
)
def test_files_come_in_the_order_that_datasets_gives_them(names):
    with tempfile.TemporaryDirectory() as root:
        folder(Path(root), " ".join(names))
        patterns = datasets.data_files.get_data_patterns(root)
        files = datasets.data_files.DataFilesList.from_patterns(patterns["train"], root)
        assert read(root).split() == [str(Path(file).relative_to(root)).removesuffix(".jsonl") for file in files]


def hub_rows(spec, splits=TRAINING_SPLITS):
    name, _, choice = spec.partition(":")
    return " ".join(row["prompt"] for row in load_table(name, choice, splits))


@pytest.mark.parametrize("read", [read, hub_rows])
def test_splits_with_names_of_their_own(tmp_path, read):
    splits = "".join(f"  - {{split: {name}, path: {name}*}}\n" for name in ("train_sft", "train_gen", "test_sft"))
    card = f"---\nconfigs:\n- config_name: default\n  data_files:\n{splits}---\n"
    path = folder(tmp_path / "repo", "train_sft train_gen test_sft", card)
    with pytest.raises(UserError, match=f"Choose one, like this: {path}:train_sft"):
        read(path)
    assert read(f"{path}:train_sft") == read(f"{path}:default@train_sft") == "train_sft"
    assert read(path, HELD_OUT_SPLITS) == read(f"{path}:test_sft") == "test_sft"
    with pytest.raises(UserError, match="no subset or split 'other'"):
        read(f"{path}:other")


def test_the_hub_loader_does_not_train_on_a_test_file_that_it_cannot_tell_apart(tmp_path):
    path = folder(tmp_path / "repo", "trainSet testSet")
    with pytest.raises(UserError, match=r"both trainSet\.jsonl and testSet\.jsonl"):
        hub_rows(path)
    assert hub_rows(f"{path}:train") == "testSet trainSet"


def test_a_saved_test_split_is_not_trained_on(tmp_path):
    datasets.DatasetDict(test=datasets.Dataset.from_list([{"prompt": "a"}])).save_to_disk(tmp_path / "saved")
    with pytest.raises(UserError, match="no train split, only test"):
        read(str(tmp_path / "saved"))
    assert read(str(tmp_path / "saved"), HELD_OUT_SPLITS) == read(str(tmp_path / "saved/test")) == "a"


def test_patterns(tmp_path):
    path = folder(tmp_path / "br[1]", "part-1 part-0 sub/part-2 test")
    assert read(f"{path}/part-*.jsonl") == "part-0 part-1"
    assert read(f"{path}/**/part-?.jsonl") == "part-0 part-1 sub/part-2"
    with pytest.raises(UserError, match=r"test\.jsonl, which is named as held-out"):
        read(f"{path}/*")
    with pytest.raises(UserError, match="no such file"):
        read(f"{path}/*.csv")
