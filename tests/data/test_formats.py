"""The same rows, as each tool saves them."""

import bz2
import datetime
import gzip
import json
import lzma
import re
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from datasets import Dataset, Features, Json, List

from rlft.data.files import read_file
from rlft.data.layouts import has_prompt_column
from rlft.errors import UserError

ROWS = [{"question": 'Say "café",\ntwice', "answer": "007"}, {"question": "When?", "answer": "2024-01-02"}]
FRAME = pd.DataFrame(ROWS, index=[7, 3])
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def read(path, sheet=None):
    return [row for _, row in read_file(Path(path), has_prompt_column, sheet)]


def write_stream(path):
    table = pa.Table.from_pylist(ROWS)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(JSONL)),
    "a.jsonl.bz2": lambda path: path.write_bytes(bz2.compress(JSONL)),
    "a.jsonl.xz": lambda path: path.write_bytes(lzma.compress(JSONL)),
    "a.jsonl.zst": lambda path: path.write_bytes(pa.compress(JSONL, "zstd", asbytes=True)),
    "a.csv.gz": lambda path: FRAME.to_csv(path),
    "a.csv.zip": lambda path: FRAME.to_csv(path),
    "a.xlsx": lambda path: FRAME.to_excel(path),
    "a.feather": lambda path: FRAME.reset_index(drop=True).to_feather(path),
    "a.arrow": write_stream,
    "default.json": lambda path: FRAME.to_json(path),
    "index.json": lambda path: FRAME.to_json(path, orient="index"),
    "split.json": lambda path: FRAME.to_json(path, orient="split"),
    "table.json": lambda path: FRAME.to_json(path, orient="table", index=False),
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "data.json": lambda path: path.write_text(json.dumps({"data": ROWS}, indent=2)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_values_are_as_written_in_a_file_and_in_its_folder(tmp_path, load, name):
    WRITERS[name](tmp_path / name)
    assert read(tmp_path / name) == ROWS
    assert [prompt.reference for prompt in load(str(tmp_path))[0]] == ["007", "2024-01-02"]


@pytest.mark.parametrize("name", [name for name in WRITERS if not name.endswith(".json")])
def test_a_file_that_was_cut_short_is_refused(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=name):
        read(path)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "Q"}]},
        {"conversation": [{"human": "Q", "assistant": "A"}]},
        {"prompt": "Q", "tests": [{"input": "1", "output": "2"}]},
        {"chosen": [{"role": "user", "content": "Q"}], "rejected": [{"role": "user", "content": "Q"}]},
    ],
)
def test_a_file_of_one_row_is_not_taken_apart(write, row):
    assert read(write([row], "a.json")) == [row]


def test_what_lies_beside_the_rows_is_named(write, tmp_path, caplog):
    assert read(write([{"version": 2, "rows": ROWS}])) == ROWS
    assert "and not version" in caplog.text
    with pytest.raises(UserError, match="under train and test"):
        read(write([{"train": ROWS, "test": ROWS}]))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("train.jsonl", JSONL)
        archive.writestr("test.jsonl", JSONL)
    with pytest.raises(UserError, match="not one text file"):
        read(tmp_path / "a.zip")


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_two_stray_quotes_do_not_swallow_the_rows_between_them(write, name, delimiter):
    questions = [f"Question {i}" for i in range(40)]
    questions[4], questions[35] = '"Open', 'A nail of 5"'
    table = "".join(f"{text}{delimiter}1\n" for text in ["question", *questions])
    with pytest.raises(UserError, match=r":6: a quote here is closed on line 37"):
        read(write(table, name))


@pytest.mark.parametrize("separator", ",\t")
def test_cells_of_several_lines_are_not_taken_for_rows(tmp_path, separator):
    rows = [{"question": "Code", "answer": "def f():\n\treturn 1"}, {"question": "a, b\nc, d\ne, f\ng", "answer": "1"}]
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", sep=separator, index=False)
    assert read(tmp_path / "a.csv") == rows


def test_json_fields_of_arrow_are_decoded(tmp_path):
    rows = [{"messages": [{"role": "user", "content": "Q"}, {"role": "tool", "content": {"a": None}}]}]
    Dataset.from_list(rows, Features(messages=List(Json()))).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == rows


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row[:2])
            if row[2:]:
                sheet.cell(sheet.max_row, 2).number_format = row[2]
    book.save(path)
    return str(path)


def test_typed_cells_become_the_text_that_was_typed(tmp_path):
    cells = {
        "42": (42.0, "General"),
        "007": (7, "000"),
        "0.3": (0.1 + 0.2, "General"),
        "12.5%": (0.125, "0.0%"),
        "1.6e-19": (1.6e-19, "0.00E+00"),
        "2024-01-02": (datetime.date(2024, 1, 2), "m/d/yy"),
        "3:30": (datetime.time(3, 30), "h:mm"),
        "26:05:09": (datetime.timedelta(hours=26, seconds=309), "[h]:mm:ss"),
        "TRUE": (True, "General"),
        "": (None, "General"),
    }
    rows = [("My questions",), (), ("question", "answer"), *(("Q", *cell) for cell in cells.values())]
    assert [row["answer"] for row in read(workbook(tmp_path / "a.xlsx", Sheet=rows))] == list(cells)


@pytest.mark.parametrize(("cell", "message"), [("=1+1", "B2 has a formula and no result"), ("#N/A", "the error #N/A")])
def test_a_cell_without_a_value_is_refused(tmp_path, cell, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(workbook(tmp_path / "a.xlsx", Sheet=[("question", "answer"), ("Q", cell)]))


def test_every_sheet_is_read_or_named(tmp_path, load, caplog):
    path = workbook(tmp_path / "a.xlsx", Notes=[("Read me",)], Rows=[("question",), ("a",)])
    assert read(path) == [{"question": "a"}] and "Not reading the sheets Notes" in caplog.text
    workbook(path, train=[("question",), ("a",)], test=[("question",), ("b",)])
    with pytest.raises(UserError, match="has the sheets train, test"):
        read(path)
    assert [prompt.source for prompt in load(f"{path}:test")[0]] == [f"{path}:test row 2"]
