"""Streams the rows of one local file, each with its place in the file and its values as written.

`datasets` is not used here: its type inference turns the answer 007 into 7 and 2024-01-02 into a timestamp, and it
cannot say which line is broken.
"""

import csv
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from rlft.errors import UserError

logger = logging.getLogger(__name__)

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # (source, row)
IsHeader = Callable[[list[str]], bool]

MAX_ROW_CHARS = 2**26
_CHUNK_CHARS = 2**20
_MAX_TITLE_LINES = 20
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,\d+")

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def read_file(path: Path, is_header: IsHeader) -> Rows:
    """The file's rows. `is_header` recognises a table's column names."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{path}: cannot read this kind of file. Save it as one of {', '.join(SUFFIXES)}.")
    try:
        if suffix == ".parquet":
            yield from _parquet_rows(path)
            return
        table = suffix in (".csv", ".tsv")
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="" if table else None) as file:
            yield from _table_rows(file, str(path), is_header) if table else _json_rows(file, str(path))
    except OSError as error:
        raise UserError(f"{path}: cannot read it ({error.strerror or error}).") from None


def _require_utf8(text: str, name: str, first_line: int) -> str:
    if (not text.isascii() or "\0" in text) and (bad := _NOT_UTF8.search(text)):
        line = first_line + text.count("\n", 0, bad.start())
        raise UserError(
            f"{name}:{line}: this is not UTF-8 text, or has a NUL byte. Save the file with the UTF-8 encoding."
        )
    return text


def _json_rows(file: IO[str], name: str) -> Rows:
    """Objects one after another, as in JSONL, or in one array. Either way only a chunk is held in memory."""
    decode, skip = json.JSONDecoder().raw_decode, _BETWEEN_ROWS.match
    text, at, line, in_array, ended = "", 0, 1, False, False
    while True:
        start = skip(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        at, first = start, text[start : start + 1]
        if first == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
            continue
        if first and first != "{":
            found = text[at : at + 40].partition("\n")[0]
            raise UserError(f'{name}:{line}: a row must be a JSON object like {{"prompt": "..."}}, not {found!r}.')
        if ended and not first:
            break
        try:
            row, at = decode(text, start)
        except (ValueError, RecursionError) as error:
            if ended or len(text) - start > MAX_ROW_CHARS:
                raise UserError(f"{name}:{line}: {_json_problem(error, start, line, ended)}") from None
            # The row may just be cut by the end of the chunk. Doubling keeps the retries linear in its size.
            more = file.read(max(_CHUNK_CHARS, len(text) - start))
            text, at, ended = _require_utf8(text[start:] + more, name, line), 0, not more
            continue
        yield f"{name}:{line}", row
        line += text.count("\n", start, at)
    if in_array:
        raise UserError(f"{name}:{line}: the file ends before its closing ]. It may have been cut short.")


def _json_problem(error: Exception, start: int, line: int, ended: bool) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"cannot read this row ({error})."
    if not ended and (error.pos > len(error.doc) - 16 or error.msg.startswith("Unterminated")):
        return f"this row has more than {MAX_ROW_CHARS:,} characters."
    line += error.doc.count("\n", start, error.pos)
    near = error.doc[max(start, error.pos - 20) : error.pos + 20]
    return f"this row is not valid JSON ({error.msg.removesuffix(' at')} on line {line}, near {near!r})."


def _table_rows(file: IO[str], name: str, is_header: IsHeader) -> Rows:
    """Every cell stays text."""
    csv.field_size_limit(MAX_ROW_CHARS)
    lines: Iterable[str] = (_require_utf8(text, name, number) for number, text in enumerate(file, 1))
    head = list(itertools.islice(lines, _MAX_TITLE_LINES))
    titles, delimiter = _find_header(head, "\t" if name.lower().endswith(".tsv") else ",", is_header)
    spaced = f"{delimiter} " in "".join(head[titles : titles + 1])  # then that space is part of the delimiter
    reader = csv.reader(
        itertools.chain(head[titles:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    header: list[str] = []
    names: list[str] = []
    line = titles + 1
    watch_commas = delimiter == ";"  # as spreadsheets save where the comma is the decimal mark
    try:
        for cells in reader:
            source, line = f"{name}:{line}", titles + reader.line_num + 1
            if not "".join(cells).strip():
                continue
            if not header:
                header = _column_names(cells, source)
            elif (names := [cell.strip() for cell in cells]) != header:  # joined files repeat their header
                if watch_commas and (number := next(filter(_DECIMAL_COMMA.fullmatch, names), None)):
                    logger.warning(
                        "%s: if %s is a decimal, write it with a point. Cells are not converted.", source, number
                    )
                    watch_commas = False
                yield (last := source), _table_row(header, cells, names, source, delimiter)
    except csv.Error as error:
        raise UserError(
            f'{name}:{line}: broken quoting ({error}). Put the whole cell in "quotes", and double each " inside it.'
        ) from None
    if names and names[0].lower().rstrip(":s") in ("total", "grand total") and "" in names:
        raise UserError(f"{last}: the last row looks like a spreadsheet's total, not a prompt. Delete it.")


def _find_header(head: list[str], usual: str, is_header: IsHeader) -> tuple[int, str]:
    """How many title lines precede the header, and the delimiter under which it names a prompt column."""
    for number, text in enumerate(head):
        splits = {d: next(csv.reader([text], delimiter=d), []) for d in (usual, ",", ";", "\t", "|")}
        for delimiter, cells in splits.items():
            if is_header([cell.strip() for cell in cells]):
                return number, delimiter
        widest = max(splits, key=lambda d: len(splits[d]))
        if sum(bool(cell.strip()) for cell in splits[widest]) > 1 and not text.startswith("#"):
            return number, widest  # several cells, so no title: the caller will list these names in its error
    return 0, usual


def _column_names(cells: list[str], source: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    if repeated := sorted({name for name in names if name and names.count(name) > 1}):
        raise UserError(f"{source}: the header names {', '.join(map(repr, repeated))} twice. Rename one.")
    return names


def _table_row(header: list[str], cells: list[str], stripped: list[str], source: str, delimiter: str) -> Row:
    width = len(header)
    while not header[width - 1]:
        width -= 1
    if len(cells) < width or any(stripped[width:]):
        raise UserError(
            f"{source}: this row has {len(cells)} cells, but the header has {width}. "
            f'Give every column a cell, and put a cell that contains {delimiter!r} in "quotes".'
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _parquet_rows(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_CHUNK_CHARS, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            yield from numbered(rows, str(path))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: not a readable Parquet file ({error}).") from None


def numbered(rows: Iterable[Row], name: str) -> Rows:
    """Sources for formats that have no lines."""
    return ((f"{name} row {number}", row) for number, row in enumerate(rows, 1))
