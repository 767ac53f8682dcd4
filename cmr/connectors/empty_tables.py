"""The columns of a Parquet output whose table has none, because its function emitted nothing.

Few programs open a file with no columns, and none a folder whose files disagree. So they are
borrowed from the output that is replaced, or from a neighbouring partition.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

import polars as pl

from cmr.errors import Error
from cmr.formats.parquet.footer import parsing
from cmr.formats.parquet.reading import open_files
from cmr.formats.parquet.types import PLACEHOLDER
from cmr.formats.splits import InputFile
from cmr.services.interfaces import Store
from cmr.task.context import Task

_PARTITION = re.compile(r"[^=]+=|(?=\d[\d-]*$)")
_FILES_LOOKED_AT = 1000


def with_columns(folder: str, frames: Iterator[pl.DataFrame], task: Task) -> Iterator[pl.DataFrame]:
    for frame in frames:
        if frame.width or not task.leads_its_stage:
            yield frame
        else:
            yield _stand_in(task.store, folder).to_frame()


def _stand_in(store: Store, folder: str) -> pl.Schema:
    parent, _, name = folder.rpartition("/")
    if partition := _PARTITION.match(name):
        # With none to borrow, no file: a placeholder would spoil the folder for later partitions.
        return _borrowed(store, parent, re.escape(partition[0]) or r"\d") or pl.Schema()
    return _borrowed(store, folder, "part-") or pl.Schema({PLACEHOLDER: pl.Boolean()})


def _borrowed(store: Store, folder: str, start: str) -> pl.Schema | None:
    wanted = re.compile(rf"{re.escape(folder)}/{start}.*\.parquet")
    with suppress(Error):
        for entry in store.peek(folder, _FILES_LOOKED_AT):
            if wanted.fullmatch(entry.url) and entry.size:
                ((footer, _),) = open_files([InputFile.of(entry)], store.get_all, 0)
                with parsing(entry.url):
                    if footer.schema:
                        return footer.schema
    return None
