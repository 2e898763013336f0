"""Rows from an Excel workbook. A cell becomes the text that it would be in a CSV file."""

import datetime
import itertools
import logging
import re
import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

from rlft.data.rows import IsHeader, Rows
from rlft.data.tables import MAX_TITLE_LINES, Records, table_rows
from rlft.errors import UserError

logger = logging.getLogger(__name__)

_LITERALS = re.compile(r'"[^"]*"|\\.')  # in a number format


def sheet_rows(path: Path, name: str | None, is_header: IsHeader) -> Rows:
    # openpyxl gives a formula or its stored result, and both are needed to tell a missing result from an empty cell.
    try:
        with closing(_open(path, data_only=True)) as values, closing(_open(path, data_only=False)) as formulas:
            headers = {sheet.title: _header_line(sheet, is_header) for sheet in values.worksheets}
            name = name or _only_table(path, headers)
            if name not in headers:
                raise UserError(f"{path} has no sheet {name!r}. Its sheets are {', '.join(headers)}.")
            yield from table_rows(_records(values[name], formulas[name], headers[name] or 1, f"{path}:{name}"))
    except (UserError, OSError):
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise UserError(f"{path}: not a readable Excel workbook ({error}). Save it as .xlsx or .csv.") from None


def _open(path: Path, data_only: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it would lose on saving
        book = openpyxl.load_workbook(path, read_only=True, data_only=data_only)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs state too few rows
    return book


def _header_line(sheet: Any, is_header: IsHeader) -> int | None:
    lines = enumerate(itertools.islice(sheet.values, MAX_TITLE_LINES), 1)
    return next((line for line, cells in lines if is_header([str(cell).strip() for cell in cells])), None)


def _only_table(path: Path, headers: dict[str, int | None]) -> str:
    tables = [name for name, line in headers.items() if line] or list(headers)
    if len(tables) > 1:
        raise UserError(f"{path} has the sheets {', '.join(tables)}. Choose one, or several as a/b: {path}:{tables[0]}")
    if others := [name for name in headers if name not in tables]:
        logger.warning("Not reading the sheets %s of %s, which have no prompt column.", ", ".join(others), path)
    return tables[0]


def _records(values: Any, formulas: Any, first_line: int, name: str) -> Records:
    width = 0
    rows = zip(values.iter_rows(min_row=first_line), formulas.iter_rows(min_row=first_line), strict=True)
    for line, (cells, written) in enumerate(rows, first_line):
        for cell, formula in zip(cells, written, strict=True):
            if cell.data_type == "e":
                raise UserError(f"{name}: cell {cell.coordinate} holds the error {cell.value}. Mend or empty it.")
            if cell.value is None and formula.data_type == "f" and cell.data_type != "str":
                raise UserError(
                    f"{name}: cell {formula.coordinate} has a formula and no result. Save the file from a spreadsheet "
                    "program, or as .csv if the cell is text that begins with =."
                )
        texts = [_cell_text(cell.value, cell.number_format or "") for cell in cells]
        while texts and not texts[-1]:
            texts.pop()
        width = width or len(texts)
        yield f"{name} row {line}", texts + [""] * (width - len(texts))


def _cell_text(value: Any, number_format: str) -> str:
    """Numbers keep Excel's 15 digits, however few it shows. Dates are in ISO 8601, since their look is the locale's."""
    shown = _LITERALS.sub("", number_format)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if "%" in shown:
            return f"{value * 100:.15g}%"
        if isinstance(value, int) and re.fullmatch("0+", shown):
            return str(value).zfill(len(shown))
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    if isinstance(value, datetime.datetime):
        return str(value.date() if value.time() == datetime.time() else value)
    if isinstance(value, datetime.time):
        text = value.isoformat("auto" if "s" in shown else "minutes")
        return text if "hh" in shown else text.removeprefix("0")
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + f":{seconds:02}" * ("s" in shown)
    return "" if value is None else _unescaped(str(value))


def _unescaped(text: str) -> str:
    """Excel stores a control character, such as a carriage return, as _x000D_."""
    return re.sub("_x00([01][0-9A-F])_", lambda match: chr(int(match[1], 16)), text)
