import csv
import io
import json
import re
import tempfile
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlft.data import files
from rlft.data.layouts import has_prompt_column
from rlft.errors import UserError

ROWS = [{"question": 'Say "café",\ntwice', "answer": "007"}, {"question": "When?", "answer": "2024-01-02"}]
CSV = 'question,answer\n"Say ""café"",\ntwice",007\nWhen?,2024-01-02\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
text = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=12)


def read(path):
    return list(files.read_file(Path(path), has_prompt_column))


def read_text(content, name):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content.encode())
        return [(int(source.rpartition(":")[2]), row) for source, row in read(Path(folder, name))]


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.jsonl", JSONL, [1, 2]),
        ("a.jsonl", "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n"), [2, 4]),
        ("a.json", JSONL, [1, 2]),
        ("a.JSON", json.dumps(ROWS, indent=2), [2, 6]),
        ("a.jsonl", json.dumps(ROWS), [1, 1]),
        ("a.csv", CSV, [2, 4]),
        ("a.csv", 'question, answer\n"Say ""café"",\ntwice", 007\nWhen?, "2024-01-02"\n', [2, 4]),
        ("a.csv", "\ufeff" + CSV + ",\n\n", [2, 4]),
        ("a.csv", 'My questions;\n\n question ;answer;\n"Say ""café"",\ntwice";007;\nWhen?;2024-01-02;', [4, 6]),
        ("a.tsv", 'question\tanswer\n"Say ""café"",\ntwice"\t007\nquestion\tanswer\nWhen?\t2024-01-02\n', [2, 5]),
    ],
)
def test_values_stay_as_written_and_know_their_line(name, content, lines):
    assert read_text(content, name) == list(zip(lines, ROWS, strict=True))


def test_decimal_commas_stay_and_get_one_warning(caplog):
    rows = read_text("question;answer\nQ;2\nHalf?;0,5\nA fifth?;0,2\n", "a.csv")
    assert [row["answer"] for _, row in rows] == ["2", "0,5", "0,2"]
    assert len(caplog.messages) == 1 and "a.csv:3: if 0,5 is a decimal" in caplog.messages[0]


def test_json_types_are_not_unified_across_rows(write):
    rows = [{"prompt": "a", "x": 1, "y": {"a": 1}}, {"prompt": "b", "x": 1.5, "y": {"b": 2**70}}, {"prompt": "c"}]
    assert json.dumps([row for _, row in read(write(rows))]) == json.dumps(rows)


@given(st.lists(st.dictionaries(text, text | st.integers() | st.lists(text)), max_size=6), st.integers(1, 40))
def test_json_is_read_alike_wherever_its_chunks_end(rows, chunk):
    with patch.object(files, "_CHUNK_CHARS", chunk):
        jsonl = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        assert read_text(jsonl, "a.jsonl") == list(enumerate(rows, 1))
        assert [row for _, row in read_text(json.dumps(rows, indent=1), "a.json")] == rows


@given(st.lists(st.tuples(text.filter(str.strip), text), max_size=6), st.sampled_from(",;\t|"))
def test_any_table_round_trips(rows, delimiter):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("prompt", "answer"), *rows])
    assert [tuple(row.values()) for _, row in read_text(table.getvalue(), "a.csv")] == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"question": "cut\n' + JSONL, "a.jsonl:3: this row is not valid JSON"),
        ("a.jsonl", JSONL + '{"question": "x"\n' + JSONL, "a.jsonl:3: this row is not valid JSON"),
        ("a.jsonl", JSONL + '"text"\n', "a.jsonl:3: a row must be a JSON object"),
        ("a.jsonl", '{"a":' * 100_000, "a.jsonl:1: "),
        ("a.json", json.dumps(ROWS)[:-1], "a.json:1: the file ends before its closing ]"),
        ("a.jsonl", b"{}\n" + JSONL.encode("cp1252"), "a.jsonl:2: this is not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "a.csv:1: this is not UTF-8"),
        ("a.csv", CSV + "How much?,1,234\n", "a.csv:5: this row has 3 cells, but the header has 2"),
        ("a.csv", CSV + '"Open,1\nWhy?,2\n', "a.csv:5: broken quoting"),
        ("a.csv", CSV + "Total,\n", "a.csv:5: the last row looks like a spreadsheet's total"),
        ("a.csv", "question,answer,answer\n", "a.csv:1: the header names 'answer' twice"),
        ("a.parquet", CSV, "not a readable Parquet file"),
        ("a.xls", CSV, "Save it as one of .parquet"),
        ("a.xlsx", CSV, "not a readable Excel workbook"),
        ("a.arrow", CSV, "not a readable Arrow file"),
        ("a.csv.gz", CSV, "a.csv.gz: cannot read it"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_named_with_its_line(write, name, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(write(content, name))


def test_a_row_past_the_limit_is_refused(write, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_CHARS", 1000)
    monkeypatch.setattr(files, "_CHUNK_CHARS", 100)
    with pytest.raises(UserError, match=r"jsonl:2: this row has more than 1,000 characters"):
        read(write([{"prompt": "a"}, {"prompt": "a" * 10_000}]))


def test_parquet_rows_are_numbered(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.Table.from_pylist(ROWS), path)
    assert read(path) == [(f"{path} row 1", ROWS[0]), (f"{path} row 2", ROWS[1])]
