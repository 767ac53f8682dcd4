"""The options that the writers of files share, and the plan that they make of them."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

from cmr.connectors.destinations import Overwrite
from cmr.connectors.folder import FolderWriter
from cmr.connectors.single_file import SingleFileWriter
from cmr.errors import UsageError
from cmr.formats.compression import codec_of
from cmr.formats.writing import Format, Layout
from cmr.plan.nodes import Node, Write
from cmr.services.routing import absolute
from cmr.task.sizing import check_count

_MOST_KEYS = 16


class FileOptions(TypedDict, total=False):
    overwrite: Overwrite
    single_file: bool
    max_rows_per_file: int | None
    max_file_bytes: int | None


class TableFileOptions(FileOptions, total=False):
    partition_by: str | Sequence[str] | None


def file_output(
    rows: Node,
    dest: str | os.PathLike[str],
    format_of: Callable[[str | None], Format],
    compression: str | None,
    **options: Unpack[TableFileOptions],
) -> Write:
    if unknown := options.keys() - TableFileOptions.__optional_keys__:
        raise TypeError(f"A writer got an unexpected keyword argument {min(unknown)!r}.")
    keys, path = _keys(rows, options.get("partition_by")), absolute(dest)
    layout = Layout(keys, _limit(options, "max_rows_per_file"), _limit(options, "max_file_bytes"))
    overwrite = _overwrite(options.get("overwrite", False), keys)
    if options.get("single_file"):
        if layout != Layout():
            raise UsageError(
                "single_file=True writes one file, so it takes no partition_by, "
                "max_rows_per_file or max_file_bytes."
            )
        if os.fspath(dest).endswith("/"):
            raise UsageError(f"{dest} names a folder. single_file needs a file's path.")
        format = _by_suffix(path, format_of, compression)
        return Write((rows,), SingleFileWriter(path, format, bool(overwrite)))
    format = format_of(compression)._replace(layout=layout)
    if keys:
        from cmr.plan.partitions import by_partition  # It imports Polars.

        rows = by_partition(rows, keys)
    merges = not keys and not _has_stated_parts(rows)
    return Write((rows,), FolderWriter.of(path, format, overwrite=overwrite, merges=merges))


def _keys(rows: Node, given: Any) -> tuple[str, ...]:
    keys = [given] if isinstance(given, str) else [] if given is None else given
    if not (isinstance(keys, list | tuple) and all(isinstance(key, str) for key in keys)):
        raise UsageError(f"partition_by takes a column's name or a list of them, not {given!r}.")
    if keys and not rows.tabular:
        raise UsageError("partition_by needs columns. Use write_parquet, or gb.from_dataset.")
    if len(set(keys)) < len(keys) or len(keys) > _MOST_KEYS:
        raise UsageError(f"partition_by takes up to {_MOST_KEYS} different columns, not {given!r}.")
    if hidden := [key for key in keys if key[:1] in ("", ".", "_")]:
        raise UsageError(
            f"Readers pass over folders named as the partition column {hidden[0]!r} is. Rename it."
        )
    return tuple(keys)


def _limit(options: Any, name: str) -> int | None:
    return None if options.get(name) is None else check_count(options[name], name, 1)


def _overwrite(given: Any, keys: Sequence[str]) -> Overwrite:
    if not isinstance(given, str):
        return bool(given)
    if given != "partitions":
        raise UsageError(f'overwrite is True, False or "partitions", not {given!r}.')
    if not keys:
        raise UsageError('overwrite="partitions" needs partition_by.')
    return "partitions"


def _by_suffix(
    path: str, format_of: Callable[[str | None], Format], compression: str | None
) -> Format:
    format, named = format_of(compression), codec_of(path)
    if named is None or format.suffix == ".parquet":
        return format
    if not named.compress or codec_of(format.suffix) not in (None, named):
        written = f"compression={compression!r}" if compression else "cmr"
        raise UsageError(f"{path} is named as {named.name}, which {written} does not write.")
    return format_of(named.name)


def _has_stated_parts(rows: Node) -> bool:
    """Whoever asks for a number of parts gets a file for each."""
    while (
        not rows.states_parts and len(rows.inputs) == 1 and not (rows.reads_all or rows.scrambles)
    ):
        rows = rows.input
    return rows.states_parts
