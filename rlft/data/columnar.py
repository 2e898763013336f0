"""Rows from Parquet and Arrow, without what those formats add to nested values."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow.ipc
import pyarrow.parquet

from rlft.data.rows import Row, Rows, numbered
from rlft.errors import UserError

BATCH_ROWS = 1024


def columnar_rows(path: Path, suffix: str) -> Rows:
    try:
        with pyarrow.OSFile(str(path)) as file:
            if suffix == ".parquet":
                reader = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                batches = reader.iter_batches(BATCH_ROWS)
            elif file.read_at(6, 0) == b"ARROW1":  # pandas writes Arrow's file format, and `datasets` its stream
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                file.seek(0)
                batches = pyarrow.ipc.open_stream(file)
            yield from numbered(batch_rows(batches), str(path))
    except (pyarrow.ArrowException, ValueError) as error:
        kind = "Parquet" if suffix == ".parquet" else "Arrow"
        raise UserError(f"{path}: not a readable {kind} file ({error}).") from None


def batch_rows(batches: Iterable[Any]) -> Iterator[Row]:
    for batch in batches:
        changed = [(field, _feeds_template(field)) for field in batch.schema]
        changed = [(field, sparse) for field, sparse in changed if sparse or "arrow.json" in str(field.type)]
        for start in range(0, len(batch), BATCH_ROWS):
            for row in batch.slice(start, BATCH_ROWS).to_pylist():
                for field, sparse in changed:
                    row[field.name] = _as_written(row[field.name], field.type, sparse)
                yield row


def _feeds_template(field: Any) -> bool:
    """Tools, and messages with more than text in them. A template would print the keys that Arrow filled in."""
    kind = str(field.type)
    is_chat = ("role: " in kind or "from: " in kind) and (kind.count("struct<") > 1 or "map<" in kind)
    return is_chat or field.name.strip().lower() in ("tools", "chat_template_kwargs")


def _as_written(value: Any, kind: Any, sparse: bool) -> Any:
    """Decodes JSON fields. With `sparse`, drops nulls: a struct has the keys of every row, and cannot omit one."""
    if value is None:
        return None
    if isinstance(kind, pyarrow.JsonType):
        return json.loads(value)
    if isinstance(kind, pyarrow.StructType):
        kept = (field for field in kind if not sparse or value[field.name] is not None)
        return {field.name: _as_written(value[field.name], field.type, sparse) for field in kept}
    if isinstance(kind, pyarrow.MapType):
        return {key: _as_written(item, kind.item_type, sparse) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type, sparse) for item in value]
    return value
