"""Map, Join and Cartesian: the engine lines rows up, and a user's function is called on them."""

from collections.abc import Mapping, Sequence
from typing import Any

from cmr.errors import UsageError
from cmr.frames.checks import names_of, schema_from
from cmr.plan.tables import UserFunction
from cmr.shipping.capture import capture_function


def user_function(fn: Any, batch: bool, outputs: Sequence[str] | None, schema: Any) -> UserFunction:
    """`schema` is that of every output, or else a schema for each by name."""
    names = ("",) if outputs is None else names_of(outputs, "outputs=")
    by_output = bool(outputs and schema and all(isinstance(s, Mapping) for s in schema.values()))
    if by_output and not set(schema) <= set(names):
        raise UsageError(f"schema= names the outputs {list(schema)}, but they are {names}.")
    stated = schema if by_output else {} if schema is None else dict.fromkeys(names, schema)
    schemas = {output: schema_from(fields) for output, fields in stated.items()}
    return UserFunction(capture_function(fn, "fn"), batch, names, schemas)


def optional_function(
    fn: Any, batch: bool, outputs: Sequence[str] | None, schema: Any
) -> UserFunction | None:
    if fn is None and (batch or outputs or schema):
        raise UsageError("batch=, outputs= and schema= describe fn, and there is none.")
    return None if fn is None else user_function(fn, batch, outputs, schema)
