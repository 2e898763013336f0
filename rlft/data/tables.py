"""Rows of cells under a header, from CSV, TSV or a spreadsheet. Every cell stays text."""

import csv
import itertools
import logging
import re
from collections.abc import Iterable, Iterator

from rlft.data.rows import IsHeader, Row, Rows
from rlft.errors import UserError

logger = logging.getLogger(__name__)

Records = Iterable[tuple[str, list[str]]]  # (source, cells)

MAX_TITLE_LINES = 20
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,\d+")
_QUOTING = 'Put the whole cell in "quotes", and double each " inside it.'


def delimited_rows(lines: Iterator[str], name: str, usual: str, is_header: IsHeader) -> Rows:
    head = list(itertools.islice(lines, MAX_TITLE_LINES))
    titles, delimiter = _find_header(head, usual, is_header)
    spaced = f"{delimiter} " in "".join(head[titles : titles + 1])  # then that space is part of the delimiter
    reader = csv.reader(
        itertools.chain(head[titles:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )

    def records() -> Records:
        line = titles + 1
        try:
            for cells in reader:
                if (last := titles + reader.line_num) > line and _swallows_rows(cells, delimiter, spaced):
                    raise UserError(
                        f"{name}:{line}: a quote here is closed on line {last}, which makes one cell of what look "
                        f"like {last - line + 1} rows. {_QUOTING} If it is one cell, save the file as JSONL."
                    )
                yield f"{name}:{line}", cells
                line = last + 1
        except csv.Error as error:
            raise UserError(f"{name}:{line}: broken quoting ({error}). {_QUOTING}") from None

    return table_rows(records(), delimiter)


def _swallows_rows(cells: list[str], delimiter: str, spaced: bool) -> bool:
    """Whether each line of a record would be a whole row without the quotes, as when two stray ones pair up."""
    lines = [line for line in delimiter.join(cells).splitlines() if line.strip()]
    # Prose has commas too, so those need more lines as evidence, and do not count before a space.
    enough, prose = (2, False) if delimiter == "\t" else (4, not spaced)
    widths = (line.count(delimiter) - prose * line.count(f"{delimiter} ") + 1 for line in lines)
    is_indented = any(line.startswith("\t") for line in lines)
    return len(cells) > 1 and len(lines) >= enough and not is_indented and all(n == len(cells) for n in widths)


def table_rows(records: Records, delimiter: str | None = None) -> Rows:
    """The first record is the header. A spreadsheet has no delimiter."""
    header: list[str] = []
    names: list[str] = []
    watch_commas = delimiter == ";"  # as spreadsheets save where the comma is the decimal mark
    for source, cells in records:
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
    if any(not name and any(names[:place]) and any(names[place:]) for place, name in enumerate(names)):
        logger.warning("%s: a column has no name in the header, so it is not read.", source)
    return names


def _table_row(header: list[str], cells: list[str], stripped: list[str], source: str, delimiter: str | None) -> Row:
    width = len(header)
    while not header[width - 1]:
        width -= 1
    if len(cells) < width or any(stripped[width:]):
        quoting = f'Give every column a cell, and put a cell that contains {delimiter!r} in "quotes".'
        raise UserError(
            f"{source}: this row has {len(cells)} cells, but the header has {width}. "
            + (quoting if delimiter else "Name every column in the header.")
        )
    row = dict(zip(header, cells, strict=False))
    row.pop("", None)
    return row
