"""Map, Join and Cartesian: the engine lines rows up, and a user's function is called on them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from cmr.errors import UsageError
from cmr.frames.checks import names_of, schema_from
from cmr.frames.foreign import BATCH_FORMATS
from cmr.plan.tables import UserFunction
from cmr.shipping.capture import capture_function
from cmr.task.sizing import check_count


def user_function(
    fn: Any, batch: bool, outputs: Sequence[str] | None, schema: Any, *, may_await: bool = False
) -> UserFunction:
    """`schema` is that of every output, or else a schema for each by name."""
    names = ("",) if outputs is None else names_of(outputs, "outputs=")
    by_output = bool(outputs and schema and all(isinstance(s, Mapping) for s in schema.values()))
    if by_output and not set(schema) <= set(names):
        raise UsageError(f"schema= names the outputs {list(schema)}, but they are {names}.")
    stated = schema if by_output else {} if schema is None else dict.fromkeys(names, schema)
    schemas = {output: schema_from(fields) for output, fields in stated.items()}
    return UserFunction(capture_function(fn, "fn", may_await=may_await), batch, names, schemas)


def in_batches_of(function: UserFunction, size: int | None, format: str | None) -> UserFunction:
    if not function.batch and (size, format) != (None, None):
        raise UsageError("batch_size= and batch_format= go with batch=True.")
    if (format := format or "polars") not in BATCH_FORMATS:
        raise UsageError(f"batch_format is one of {', '.join(BATCH_FORMATS)}, not {format!r}.")
    if missing := [name for name in BATCH_FORMATS[format] if not find_spec(name)]:
        raise UsageError(f"batch_format={format!r} needs this: pip install {' '.join(missing)}")
    # A job's packages are found from the imports in its code.
    function.captured.sources[f"<{format}>"] = "\n".join(
        f"import {n}" for n in BATCH_FORMATS[format]
    )
    size = None if size is None else check_count(size, "batch_size", 1)
    return replace(function, batch_size=size, batch_format=format)


def optional_function(
    fn: Any, batch: bool, outputs: Sequence[str] | None, schema: Any
) -> UserFunction | None:
    if fn is None and (batch or outputs or schema):
        raise UsageError("batch=, outputs= and schema= describe fn, and there is none.")
    return None if fn is None else user_function(fn, batch, outputs, schema)
