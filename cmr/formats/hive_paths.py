"""Folders named `key=value`, spelt as Hive and Spark spell them."""

import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from cmr.errors import DataError

NULL = "__HIVE_DEFAULT_PARTITION__"
LONGEST_NAME_BYTES = 255

# Hive's list, and what a listing of S3 cannot hold.
_UNSAFE = re.compile("[\0-\x1f\x7f\"#%'*/:=?\\\\{[\\]^\ufffe\uffff]")


def escaped(text: str) -> str:
    return _UNSAFE.sub(lambda found: _percent(found[0]), text)


def _percent(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode())


def value_text(value: Any) -> str:
    """A value as it stands in a folder's name. Hive gives empty text the folder of null."""
    if value is None or value == "":
        return NULL
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if text.lower() == "null":  # DuckDB would take it for no value.
        return _percent(text[0]) + text[1:]
    return escaped(text)


def partition_path(keys: Sequence[str], values: Sequence[Any]) -> str:
    """Such as `year=2024/city=Paris`. Raises for a value that would not be read back as it is."""
    names = []
    for key, value in zip(keys, values, strict=True):
        if value in ("", NULL):
            raise DataError(
                f"The partition column {key!r} holds {value!r}, which readers of its folder would "
                "take for null. Replace it with null, or with other text."
            )
        names.append(f"{escaped(key)}={value_text(value)}")
        if len(names[-1].encode()) > LONGEST_NAME_BYTES:
            raise DataError(
                f"The partition column {key!r} holds {str(value)[:60]!r}..., which makes a "
                f"folder's name of over {LONGEST_NAME_BYTES} bytes. Partition by a shorter value."
            )
    return "/".join(names)


def pairs_in(path: str) -> list[tuple[str, str | None]]:
    """The key and the value of each `key=value` folder in a path of folders."""
    folders = (name.partition("=") for name in path.split("/"))
    return [
        (unquote(key), None if value == NULL else unquote(value))
        for key, equals, value in folders
        if key and equals
    ]
