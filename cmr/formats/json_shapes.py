"""A proof that Polars can parse some JSON Lines under a schema without changing a value.

Left to itself, Polars turns numbers into text, truth values into numbers, and whatever does not
fit into null. A pattern made from the schema admits only values that it holds exactly.
"""

import json
from collections.abc import Set
from contextlib import suppress

import polars as pl

from cmr.frames.nesting import Path, nested_types

_LONGEST_PATTERN = 40_000
_SPACE = "[ \\t]*"
_HEX = "[0-9a-fA-F]"
_ESCAPE = (
    rf'\\(?:["\\/bfnrt]|u(?:[0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}'
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}))"
)
_NATURAL = "0|[1-9][0-9]{0,17}|[1-8][0-9]{18}"
_SCALARS: dict[pl.DataType, str] = {
    pl.Boolean(): "true|false",
    pl.Int64(): "0|-?(?:[1-9][0-9]{0,17}|[1-8][0-9]{18})",
    pl.Float64(): (
        r"0|-?[1-9][0-9]{0,14}"
        r"|-?(?:0|[1-9][0-9]{0,16})(?:\.[0-9]+(?:[eE][+-]?[0-9]{1,2})?|[eE][+-]?[0-9]{1,2})"
    ),
    pl.String(): rf'"(?:[^"\\\x00-\x1f]|{_ESCAPE})*"',
}


class JsonShape:
    """The integers at the `unsigned` paths are admitted only if they are not negative."""

    def __init__(self, schema: pl.Schema, unsigned: Set[Path] = frozenset()) -> None:
        self.schema, self.unsigned = schema, unsigned
        objects = (_object(schema, (), unsigned, ordered) for ordered in (True, False))
        self._in_order, self._in_any_order = (
            rf"\A(?:{_SPACE}(?:{each}{_SPACE})?\r?(?:\n|\z))*\z" for each in objects
        )
        self._repeats = _repeated_key(schema)

    def admits(self, text: pl.Series) -> pl.Series:
        """For each text, whether all of its lines are safe. Commas are left to the parser."""
        safe = text.is_null()
        if len(self._in_any_order) <= _LONGEST_PATTERN:
            with suppress(pl.exceptions.ComputeError):  # The pattern is too large to compile.
                if not (safe := text.str.contains(self._in_order)).all():
                    safe |= text.str.contains(self._in_any_order) & ~text.str.contains(
                        self._repeats
                    )
        return safe


def _repeated_key(schema: pl.Schema) -> str:
    """Polars would keep the first value, and Python keeps the last."""
    paths = [path for path, _ in nested_types(pl.Struct(schema))]
    between = flat = r'"(?:[^"\\\n]|\\.)*"|[^{}"\n]'
    for _ in range(max(sum(step is not None for step in path) for path in paths) - 1):
        between = rf"{flat}|\{{(?:{between})*\}}"
    keys = (
        f"{_key(name)}{_SPACE}:"
        for name in {path[-1] for path in paths if path}
        if name is not None
    )
    return "|".join(sorted(f"{key}(?:{between})*{key}" for key in keys)) or "[^\\s\\S]"


def _object(fields: pl.Schema, path: Path, unsigned: Set[Path], ordered: bool) -> str:
    """Keys that keep their order cannot be repeated."""
    members = [
        f"{_key(name)}{_SPACE}:{_SPACE}{_value(dtype, (*path, name), unsigned, ordered)}"
        for name, dtype in fields.items()
    ]
    comma = f"{_SPACE}(?:,{_SPACE})?"
    inside = "".join(f"(?:{member}{comma})?" for member in members)
    if members and not ordered:
        inside = f"(?:(?:{'|'.join(members)}){comma})*"
    return rf"\{{{_SPACE}{inside}\}}"


def _key(name: str) -> str:
    forms = {json.dumps(name), json.dumps(name, ensure_ascii=False)}
    return f"(?:{'|'.join(pl.escape_regex(form) for form in sorted(forms))})"


def _value(
    dtype: pl.DataType | pl.datatypes.DataTypeClass, path: Path, unsigned: Set[Path], ordered: bool
) -> str:
    if path in unsigned:
        return f"(?:null|{_NATURAL})"
    if isinstance(dtype, pl.Struct):
        return f"(?:null|{_object(pl.Schema(dtype.to_schema()), path, unsigned, ordered)})"
    if isinstance(dtype, pl.List):
        item = _value(dtype.inner, (*path, None), unsigned, ordered)
        return rf"(?:null|\[{_SPACE}(?:{item}{_SPACE}(?:,{_SPACE})?)*\])"
    return "|".join(["(?:null", *(p for kind, p in _SCALARS.items() if kind == dtype)]) + ")"
