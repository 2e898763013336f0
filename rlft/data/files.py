"""Streams the rows of one local file, each with its place in the file and its values as written.

`datasets` is not used here: its type inference turns the answer 007 into 7 and 2024-01-02 into a timestamp, and it
cannot say which line is broken.
"""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

import pyarrow

from rlft.data.columnar import columnar_rows
from rlft.data.documents import rows_within
from rlft.data.rows import IsHeader, Rows, numbered
from rlft.data.sheets import sheet_rows
from rlft.data.tables import delimited_rows
from rlft.errors import UserError

MAX_ROW_CHARS = 2**26
_CHUNK_CHARS = 2**20
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")

_open_zstd = partial(pyarrow.input_stream, compression="zstd")
_TEXT = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_COLUMNAR = (".parquet", ".arrow", ".feather")
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}
SUFFIXES = (*_COLUMNAR, *_TEXT, ".xlsx", ".zip")


def format_of(path: PurePath) -> str | None:
    """One of SUFFIXES, if the file can be read. Text may be compressed."""
    suffix, inner = path.suffix.lower(), PurePath(path.stem).suffix.lower()
    if suffix in _OPENERS and inner in _TEXT:
        return inner
    return suffix if suffix in SUFFIXES else None


def read_file(path: Path, is_header: IsHeader, sheet: str | None = None) -> Rows:
    """The file's rows. `is_header` recognises a table's column names."""
    if (suffix := format_of(path)) is None:
        raise UserError(f"{path}: cannot read this kind of file. Save it as one of {', '.join(SUFFIXES)}.")
    if sheet and suffix != ".xlsx":
        raise UserError(f"{path} is a single file, so it has no subset {sheet!r}.")
    try:
        if suffix in _COLUMNAR:
            yield from columnar_rows(path, suffix)
        elif suffix == ".xlsx":
            yield from sheet_rows(path, sheet, is_header)
        elif suffix == ".zip":
            yield from _zipped_rows(path, is_header)
        else:
            with _OPENERS.get(path.suffix.lower(), partial(open, mode="rb"))(path) as file:
                yield from _text_rows(file, suffix, str(path), is_header)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"{path}: cannot read it ({getattr(error, 'strerror', None) or error}).") from None


def _zipped_rows(path: Path, is_header: IsHeader) -> Rows:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(names) != 1 or (suffix := PurePath(names[0]).suffix.lower()) not in _TEXT:
            raise UserError(f"{path} holds {names[:10]}, not one text file. Unpack it, and name the folder.")
        try:
            file = archive.open(names[0])
        except RuntimeError as error:  # a password, or a method of compression that Python lacks
            raise UserError(f"{path}: cannot read it ({error}). Unpack it first.") from None
        with file:
            yield from _text_rows(file, suffix, str(path), is_header)


def _text_rows(binary: Any, suffix: str, name: str, is_header: IsHeader) -> Rows:
    is_table = suffix in (".csv", ".tsv")
    with io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape", newline="" if is_table else None) as file:
        if is_table:
            csv.field_size_limit(MAX_ROW_CHARS)
            yield from delimited_rows(_lines(file, name), name, "\t" if suffix == ".tsv" else ",", is_header)
        elif suffix == ".txt":
            lines = enumerate(_lines(file, name), 1)
            yield from ((f"{name}:{number}", {"text": text.rstrip("\n")}) for number, text in lines if text.strip())
        else:
            yield from _json_rows(file, name, is_header)


def _lines(file: IO[str], name: str) -> Iterator[str]:
    for number, text in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(text) > MAX_ROW_CHARS:
            raise UserError(f"{name}:{number}: this line has more than {MAX_ROW_CHARS:,} characters.")
        yield _require_utf8(text, name, number)


def _require_utf8(text: str, name: str, first_line: int) -> str:
    if (not text.isascii() or "\0" in text) and (bad := _NOT_UTF8.search(text)):
        line = first_line + text.count("\n", 0, bad.start())
        raise UserError(
            f"{name}:{line}: this is not UTF-8 text, or has a NUL byte. Save the file with the UTF-8 encoding."
        )
    return text


def _json_rows(file: IO[str], name: str, is_header: IsHeader) -> Rows:
    objects = _json_objects(file, name)
    head = list(itertools.islice(objects, 2))
    if len(head) == 1 and (inner := rows_within(head[0][1], name, is_header)) is not None:
        return numbered(inner, name)
    return itertools.chain(head, objects)


def _json_objects(file: IO[str], name: str) -> Rows:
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
        return f"this row has more than {MAX_ROW_CHARS:,} characters. If it holds many rows, save them as JSONL."
    line += error.doc.count("\n", start, error.pos)
    near = error.doc[max(start, error.pos - 20) : error.pos + 20]
    return f"this row is not valid JSON ({error.msg.removesuffix(' at')} on line {line}, near {near!r})."
