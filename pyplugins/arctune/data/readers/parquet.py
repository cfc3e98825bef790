"""Parquet, also as Hugging Face data sets keep their labels, images and sound in it."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import IO, Any

from arctune.data.dataset import Kind
from arctune.data.decoding import check_image
from arctune.data.limits import CHUNK_BYTES, check_width
from arctune.data.members import Member
from arctune.data.readers import columns
from arctune.data.readers.archives import Allowance
from arctune.data.readers.media import MEDIA, Embedded, kind_of_file
from arctune.data.readers.numbers import Exact
from arctune.data.readers.table import Row, Table, plain_cell, take_rows
from arctune.errors import InputError
from arctune.utils.extras import import_extra

_MIDNIGHT = re.compile(r" 00:00:00(\.0+)?$")
_MEDIA_TYPES = {"Image": "images", "Audio": "audio"}
# A dictionary hides how large strings and bytes are, so few of them are decoded at once.
_MOST_ROWS, _MOST_ROWS_OF_BYTES = 1024, 64


def _features(schema: Any) -> dict[str, Any]:
    with suppress(KeyError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        # A list of labels is described by its item.
        items = {name: f[0] if isinstance(f, list) and f else f for name, f in features.items()}
        return {name: f.get("feature", f) for name, f in items.items() if isinstance(f, dict)}
    return {}


def _class_name(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_class_name(item, names) for item in value]
    if not isinstance(value, int) or value == -1:  # the mark of a row that has no label
        return "" if value == -1 else plain_cell(value)
    if not 0 <= value < len(names):
        return InputError(f"the label {value} is not one of the file's {len(names)} classes")
    return names[value]


def _kind_of_bytes(content: bytes, column: str) -> Kind:
    for kind, medium in MEDIA.items():
        if columns.is_named(column, [medium.column_names[0] - {"path", "file", "filename"}]):
            return kind
    try:
        check_image(Member.of(column, lambda: content), decode=False)
    except InputError:
        return "audio" if content.startswith((b"RIFF", b"fLaC", b"OggS", b"ID3", b"\xff")) else ""
    return "images"


def _as_wav(samples: list[Any], rate: int) -> bytes:
    soundfile = import_extra("soundfile", "audio", "Reading sound")
    soundfile.write(file := io.BytesIO(), samples, rate, "FLOAT", format="WAV")
    # The PEAK chunk has the time of writing, which would change the data's checksum.
    head, mark, rest = file.getvalue().partition(b"PEAK")
    return head + mark + rest[:8] + bytes(4) + rest[12:] if mark else head


def _converter(field: Any, feature: dict[str, Any]) -> Callable[[Any], Any]:
    """What turns a column's values into cells. Numbers stay as they are."""
    if isinstance(feature.get("names"), list):
        names = [str(name) for name in feature["names"]]
        return lambda value: _class_name(value, names)
    kind = _MEDIA_TYPES.get(str(feature.get("_type")))

    def convert(value: Any) -> Any:
        nonlocal kind
        if type(value) in (int, float) and value == value:
            return value
        path = ""
        if isinstance(value, dict):
            path = str(value.get("path") or "")
            if value.get("array") is not None and value.get("sampling_rate"):
                return Embedded("audio", _as_wav(value["array"], value["sampling_rate"]), path)
            if "bytes" in value:
                value = path if value["bytes"] is None else value["bytes"]
        if not isinstance(value, bytes):
            return plain_cell(value)
        kind = kind or kind_of_file(path) or _kind_of_bytes(value, field.name)
        # Older writers do not mark their strings as such.
        return Embedded(kind, value, path) if kind else plain_cell(value.decode(errors="replace"))

    return convert


def _values(column: Any, name: str, arrow: Any) -> list[Any]:
    """Python has no nanoseconds, and would spell a float32 label of 0.1 with 17 digits."""
    types = arrow.types
    if types.is_float32(column.type) and columns.is_named(name, columns.LABEL_NAMES[:2]):
        return [cell and float(cell) for cell in column.cast("string").to_pylist()]
    if types.is_duration(column.type):
        return [f"{count} {column.type.unit}" for count in column.cast("int64").to_pylist()]
    if types.is_temporal(column.type):
        return [cell and _MIDNIGHT.sub("", cell) for cell in column.cast("string").to_pylist()]
    return column.to_pylist()


def _batch_rows(metadata: Any, allowance: Allowance) -> int:
    groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
    size, most = 1, _MOST_ROWS
    for chunk in (group.column(i) for group in groups for i in range(group.num_columns)):
        size += max(chunk.total_uncompressed_size, 4 * chunk.num_values)
        most = _MOST_ROWS_OF_BYTES if chunk.physical_type == "BYTE_ARRAY" else most
    allowance.check(size)
    return max(1, min(most, CHUNK_BYTES // 4 * metadata.num_rows // size))


def read_parquet(file: IO[bytes], source: str, allowance: Allowance) -> Table:
    parquet = import_extra("pyarrow.parquet", "tables", "Reading Parquet")
    arrow = import_extra("pyarrow", "tables", "Reading Parquet")
    damage = (arrow.ArrowException, OSError)

    def damaged(error: Exception) -> InputError:
        if file.seek(0) == 0 and file.read(23) == b"version https://git-lfs":
            return InputError(f"{source} is only a pointer to its data; run `git lfs pull`")
        return InputError(f"{source} is damaged, cut short or not Parquet ({error})")

    try:
        reader = parquet.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
        schema = reader.schema_arrow
    except (*damage, ValueError) as error:
        raise damaged(error) from None
    names = schema.names
    check_width(len(names) - 1, source)
    size, features = _batch_rows(reader.metadata, allowance), _features(schema)
    converters = [_converter(field, features.get(field.name, {})) for field in schema]

    def read() -> Iterator[Row]:
        number = 0
        try:
            for batch in reader.iter_batches(size, use_threads=False):
                allowance.spend(batch.nbytes)
                values = map(partial(_values, arrow=arrow), batch.columns, names)
                for cells in zip(*map(map, converters, values), strict=True):
                    number += 1
                    if any(cell != "" for cell in cells):
                        yield number, list(cells)
        except InputError:
            raise
        except (*damage, ValueError, OverflowError) as error:
            raise damaged(error) from None

    rows = read()
    head = take_rows(rows)
    named = [i for i, name in enumerate(names) if "names" in features.get(name, ())]
    return Table(
        source=source,
        # pandas stores its index as a column, which in its CSV files has no name.
        names=["" if name.startswith("__index_level_") else name for name in names],
        sample=[[Exact(c) if type(c) in (int, float) else c for c in cells] for _, cells in head],
        rows=chain(head, rows),
        unit="row",
        label=named[0] if len(named) == 1 else None,
    )
