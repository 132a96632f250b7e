"""The rows of parquet and Arrow files, a few megabytes at a time whatever the size of their row groups or batches."""

import json
import mmap
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from selftaught.errors import UserError, explained
from selftaught.files.compressed import open_on_disk

PARQUET, ARROW_FILE = b"PAR1", b"ARROW1"
_BATCH_BYTES, _BATCH_ROWS = 2**21, 1024

Choice = Callable[[list[str]], list[str]]
"""The columns to read, given those of the file."""


def read_rows(path: Path, form: str, choose: Choice = list, decoded: bool = False) -> Iterator[dict[str, Any]]:
    """`form` is parquet or arrow. With `decoded`, a column that `datasets` wrote as a ClassLabel gives its names."""
    from pyarrow import ArrowException

    faults = ArrowException, OSError, UnicodeError, OverflowError
    with open_on_disk(path) as file, explained(f"Cannot read {path} as {form}", *faults):
        if not file.read(1):
            raise UserError(f"Cannot read {path} as {form}: it is empty. Restore it or remove it.")
        schema, batches = (_parquet if form == "parquet" else _arrow)(file, choose)
        if twice := [name for name, count in Counter(schema.names).items() if count > 1]:
            raise UserError(f"Cannot read {path} as {form}: the key {twice[0]} is a duplicate, and one would be lost.")
        features = _features(schema) if decoded else {}
        for batch in batches:
            rows = batch.to_pylist()
            for name in features.keys() & batch.schema.names:
                for row in rows:
                    row[name] = _decoded(row[name], features[name])
            yield from rows


def _batch_rows(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, rows * _BATCH_BYTES // max(size, 1)))


def _parquet(file: BinaryIO, choose: Choice) -> tuple[Any, Iterator[Any]]:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)

    def batches() -> Iterator[Any]:
        columns = choose(table.schema_arrow.names)
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            rows = _batch_rows(group.num_rows, group.total_byte_size)
            # pyarrow takes the dots in a name for a path, and may add the column that they lead to.
            yield from (each.select(columns) for each in table.iter_batches(rows, [number], columns, use_threads=False))

    return table.schema_arrow, batches()


def _arrow(file: BinaryIO, choose: Choice) -> tuple[Any, Iterator[Any]]:
    """The file is mapped, so only the columns chosen are read, and the pages that were read are given back."""
    import pyarrow

    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if mapped[: len(ARROW_FILE)] == ARROW_FILE:
        reader = pyarrow.ipc.open_file(pyarrow.py_buffer(mapped))
        stored = map(reader.get_batch, range(reader.num_record_batches))
    else:
        stored = reader = pyarrow.ipc.open_stream(pyarrow.py_buffer(mapped))

    def batches() -> Iterator[Any]:
        columns, resident = choose(reader.schema.names), 0
        for batch in (each.select(columns) for each in stored):
            rows = _batch_rows(len(batch), batch.get_total_buffer_size())
            for start in range(0, len(batch), rows):
                part = batch.slice(start, rows)
                part.validate(full=True)  # pyarrow would follow a damaged offset out of the file
                yield part
                if (resident := resident + part.nbytes) >= _BATCH_BYTES:
                    mapped.madvise(mmap.MADV_DONTNEED)
                    resident = 0

    return reader.schema, batches()


def _features(schema: Any) -> dict[str, Any]:
    """The columns that need decoding, as `datasets` describes them. Importing it would add a second to the start."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: each for name, each in features.items() if any(map(str(each).count, ("'ClassLabel'", "'Json'")))}
    return {}


def _decoded(value: Any, feature: Any) -> Any:
    if isinstance(feature, list):
        feature = {"feature": feature[0]}
    if value is None or not isinstance(feature, dict):
        return value
    if feature.get("_type") == "ClassLabel" and isinstance(value, int):
        return feature["names"][value] if 0 <= value < len(feature["names"]) else None
    if feature.get("_type") == "Json" and isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
    if isinstance(value, list):
        return [_decoded(each, feature.get("feature")) for each in value]
    if isinstance(value, dict):
        return {key: _decoded(each, feature.get(key)) for key, each in value.items()}
    return value
