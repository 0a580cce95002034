"""Streams the images of Parquet shards, and copies the shards without some rows."""

import io
import json
from collections.abc import Generator, Iterator, Sequence, Set
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from a4d.datasets.locations import BUFFER_BYTES, open_file
from a4d.datasets.members import Member, format_size_error, read_member_content

READ_BATCH_BYTES, WRITE_BATCH_BYTES = 4 << 20, 128 << 20
MAX_READ_BATCH_ROWS = 64  # dictionary encoding makes repeated images look small


def read_members(path: str, max_bytes: int) -> Generator[Member, None, None]:
    """Yield the images in every binary column, within structs and lists too. A row with none yields one member."""
    with _open_parquet(path) as shard:
        features = json.loads((shard.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = features.get("info", {}).get("features", {})
        fields = [field for field in shard.schema_arrow if _contains_binary(field.type)]
        columns = [field.name for field in fields]
        if not columns:
            return
        audio_columns = {column for column in columns if '"_type": "Audio"' in json.dumps(features.get(column))}
        has_single_cell = len(fields) == 1 and (_is_file_cell(fields[0].type) or not fields[0].type.num_fields)
        for group_index, indices in _list_row_groups(shard):
            row_bytes = _compute_mean_row_bytes(shard, group_index)
            if row_bytes > max_bytes:
                yield from (Member(index, error=format_size_error(row_bytes, max_bytes)) for index in indices)
                continue
            batch_size = min(max(READ_BATCH_BYTES // row_bytes, 1), MAX_READ_BATCH_ROWS)
            batches = shard.iter_batches(batch_size, [group_index], columns, use_threads=False)
            for index, row in zip(indices, (row for batch in batches for row in batch.to_pylist()), strict=True):
                cells = [
                    (label, cell)
                    for column in columns
                    for label, cell in _find_cells(column, row[column])
                    if column not in audio_columns
                ]
                for label, cell in cells:
                    yield Member(index, *_read_cell(label, cell, max_bytes), None if has_single_cell else label)
                if not cells:
                    yield Member(index)


def write_shard(path: str, output: IO[bytes], members: Sequence[Member], dropped: Set[str | int]) -> None:
    """Copy the rows of `members` that are not in `dropped`, with the schema, its metadata and the compression."""
    kept = {member.name for member in members} - dropped
    with _open_parquet(path) as shard:
        codec = shard.metadata.row_group(0).column(0).compression if shard.num_row_groups else "UNCOMPRESSED"
        compression = "none" if codec == "UNCOMPRESSED" else codec
        with pq.ParquetWriter(output, shard.schema_arrow, compression=compression) as writer:
            for group_index, indices in _list_row_groups(shard):
                if kept.isdisjoint(indices):  # it may be corrupt or too large to read
                    continue
                start, batch_size = indices.start, WRITE_BATCH_BYTES // _compute_mean_row_bytes(shard, group_index)
                for batch in shard.iter_batches(min(max(batch_size, 1), len(indices)), [group_index]):
                    if any(mask := [index in kept for index in range(start, start + len(batch))]):
                        writer.write_batch(batch.filter(pa.array(mask)))
                    start += len(batch)


@contextmanager
def _open_parquet(path: str) -> Iterator[Any]:
    with open_file(path) as file:
        # Without `buffer_size`, pyarrow loads a row group's whole column.
        yield pq.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)


def _list_row_groups(shard: Any) -> Iterator[tuple[int, range]]:
    """Yield the index and the row indices of each row group that has rows."""
    start = 0
    for group_index in range(shard.num_row_groups):
        if row_count := shard.metadata.row_group(group_index).num_rows:
            yield group_index, range(start, start + row_count)
            start += row_count


def _compute_mean_row_bytes(shard: Any, group_index: int) -> int:
    """Parquet records the uncompressed size of a row group, but not that of each row."""
    group = shard.metadata.row_group(group_index)
    return max(group.total_byte_size // group.num_rows, 1)


def _contains_binary(data_type: Any) -> bool:
    if pa.types.is_dictionary(data_type):
        return _contains_binary(data_type.value_type)
    if isinstance(data_type, pa.BaseExtensionType):
        return _contains_binary(data_type.storage_type)
    if data_type in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(data_type):
        return True
    return any(_contains_binary(data_type.field(index).type) for index in range(data_type.num_fields))


def _is_file_cell(data_type: Any) -> bool:
    return pa.types.is_struct(data_type) and {field.name for field in data_type} == {"bytes", "path"}


def _find_cells(label: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each binary value and each Hugging Face `{"bytes", "path"}` cell, with a label such as `images[2]`."""
    if isinstance(value, bytes) or (isinstance(value, dict) and value.keys() == {"bytes", "path"}):
        yield label, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _find_cells(f"{label}.{key}", item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _find_cells(f"{label}[{index}]", item)


def _read_cell(label: str, cell: Any, max_bytes: int) -> tuple[bytes | None, str | None]:
    if isinstance(cell, bytes):  # the column's name acts as a suffix, as img2dataset's `jpg` does
        return read_member_content(f".{label}", len(cell), io.BytesIO(cell).read, max_bytes)
    if cell["bytes"] is not None:
        return cell["bytes"], None
    if cell["path"] is None:
        return None, None
    return None, f"not scored: the cell has no bytes, only path={cell['path']!r}; score that file"
