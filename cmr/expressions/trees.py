"""An expression's serialised form: nested mappings, each of whose nodes is `{kind: body}`."""

import io
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import msgspec
import polars as pl

Tree = Any

NAMINGS = ("Alias", "RenameAlias", "KeepName")
_DEEPEST_TREE = 40_000
_INPUT_FIELDS = (
    *("left", "right", "predicate", "truthy", "falsy"),
    *("expr", "input", "by", "idx", "offset", "length"),
)
_LEAVES = ("Column", "Selector", "Literal", "Len", "Element", "Field")
_SCOPES = ("Over", "Rolling")
MISJUDGED_WITHOUT_TYPES = {"IsIn", "Replace", "ReplaceStrict"}
_RETURNS_SCALAR, _ELEMENTWISE = 0b1000, 0b11000000
_deep_lock = threading.RLock()


class Effect(Enum):
    """What one node does with the rows of its inputs."""

    ELEMENTWISE = auto()
    WINDOW = auto()
    """A value for each row, which depends on other rows."""
    AGGREGATE = auto()
    RESIZE = auto()
    """Any number of values."""


@contextmanager
def deep() -> Iterator[None]:
    """A chain of a thousand terms is deeper than Python's usual limit."""
    with _deep_lock:
        usual = sys.getrecursionlimit()
        sys.setrecursionlimit(max(usual, _DEEPEST_TREE))
        try:
            yield
        finally:
            sys.setrecursionlimit(usual)


def encoded(tree: Tree) -> bytes:
    with deep():
        return msgspec.msgpack.encode(tree)


def decoded(data: bytes) -> Tree:
    with deep():
        return msgspec.msgpack.decode(data)


def kind_of(node: Tree) -> tuple[str, Any]:
    return next(iter(node.items())) if isinstance(node, dict) else (node, None)


def operation_of(node: Tree) -> tuple[str, Any]:
    """Polars' name for what it does, such as `Sum` or `Contains`, and its options."""
    kind, body = kind_of(node)
    if kind == "Agg":
        return kind_of(body)
    if kind != "Function":
        return kind, body
    name, options = kind_of(body["function"])
    is_family = name in ("Boolean", "Range") or (name.endswith("Expr") and name != "RollingExpr")
    return kind_of(options) if is_family else (name, options)


def family_of(node: Tree) -> str:
    """For a function, such as `StringExpr` or `Boolean`."""
    kind, body = kind_of(node)
    return kind_of(body["function"])[0] if kind == "Function" else ""


def with_inputs(node: Tree, change: Callable[[Tree], Tree]) -> Tree:
    """With each input changed. What is evaluated in a scope of its own is not an input."""
    kind, body = kind_of(node)
    if kind in _LEAVES or kind in _SCOPES:
        return node
    if kind == "Agg":
        name, inner = kind_of(body)
        return {kind: {name: _body_with_inputs(inner, change)}}
    return {kind: _body_with_inputs(body, change)}


def _body_with_inputs(body: Any, change: Callable[[Tree], Tree]) -> Any:
    if isinstance(body, list):
        return [change(body[0]), *body[1:]]
    if isinstance(body, str) or not (fields := [f for f in _INPUT_FIELDS if f in body]):
        return change(body)
    return body | {
        f: list(map(change, body[f])) if isinstance(body[f], list) else change(body[f])
        for f in fields
    }


def inputs_of(node: Tree) -> list[Tree]:
    inputs: list[Tree] = []
    with_inputs(node, inputs.append)
    return inputs


def values_in(node: Tree) -> list[Tree]:
    """Its inputs, but for a constant list of values to look up, which may have any length."""
    inputs = inputs_of(node)
    if operation_of(node)[0] not in MISJUDGED_WITHOUT_TYPES:
        return inputs
    return inputs[:1] + [input for input in inputs[1:] if not is_constant(input)]


def nodes_in(tree: Tree) -> Iterator[dict[str, Any]]:
    """Every mapping at any depth, whatever its kind, from left to right."""
    pending = [tree]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield node
            pending += reversed(node.values())
        elif isinstance(node, list):
            pending += reversed(node)


def find(tree: Tree, kind: str) -> list[Tree]:
    return [node for node in nodes_in(tree) if kind in node or kind == node.get("function")]


def mapped(node: Tree, change: Callable[[Tree], Tree], *, into_scopes: bool = True) -> Tree:
    """`change` gives a node's replacement, or `None` to look inside it."""
    if isinstance(node, list):
        return [mapped(item, change, into_scopes=into_scopes) for item in node]
    if not isinstance(node, dict) or not node:
        return node
    return change(node) or {
        key: mapped(value, change, into_scopes=into_scopes)
        if into_scopes or key != "evaluation"
        else value
        for key, value in node.items()
    }


def with_functions(tree: Tree, load: Callable[[bytes], object]) -> Tree:
    """With each pickled function replaced. Polars puts Python's version just before the pickle."""
    start = bytes([*sys.version_info[1:3], 0x80])

    def change(node: Tree) -> Tree:
        for field in node.keys() & {"function", "callback"}:
            data = node[field]
            if isinstance(data, bytes | list) and (at := bytes(data).find(start)) >= 0:
                function = bytes(data[:at]), load(bytes(data[at + 2 :]))
                return mapped(node | {field: None}, change) | {field: function}
        return None

    with deep():
        return mapped(tree, change)


def bare(node: Tree) -> Tree:
    while kind_of(node)[0] == "Alias":
        node = node["Alias"][0]
    return node


def column_in(node: Tree) -> str | None:
    kind, body = kind_of(bare(node))
    return str(body) if kind == "Column" else None


def listed_in(node: Tree) -> list[str] | None:
    """The names of `pl.col("a", "b")`."""
    kind, body = kind_of(node)
    by_name = body.get("ByName") if kind == "Selector" and isinstance(body, dict) else None
    return by_name["names"] if by_name and by_name["strict"] else None


def is_constant(node: Tree) -> bool:
    kind = kind_of(node)[0]
    if kind in ("Alias", "Cast") or (kind == "Agg" and "Implode" in node[kind]):
        return all(map(is_constant, inputs_of(node))) and not find(node, "Column")
    return kind == "Literal"


def effect_of(node: Tree) -> Effect:
    """Elementwise if Polars cannot tell without types. That is checked once they are known."""
    kind = kind_of(node)[0]
    if kind in ("Column", "Selector", "Field", "BinaryExpr", "Ternary", "Cast", *NAMINGS):
        return Effect.ELEMENTWISE
    if kind in ("Agg", "Len") or operation_of(node)[0] == "ApproxQuantile":
        return Effect.AGGREGATE
    if kind == "Over":
        return Effect.RESIZE if node[kind]["mapping"] == "Explode" else Effect.WINDOW
    if kind == "Rolling" or (kind == "Eval" and "Cumulative" in node[kind]["variant"]):
        return Effect.WINDOW
    if _looks_across_rows(node):
        return Effect.WINDOW
    if (
        kind in ("Literal", "Eval", "StructEval")
        or operation_of(node)[0] in MISJUDGED_WITHOUT_TYPES
    ):
        return Effect.RESIZE if kind == "Literal" and "Series" in node[kind] else Effect.ELEMENTWISE
    if kind == "AnonymousFunction":  # To judge one, Polars would call it.
        flags = node[kind]["options"]["flags"]
        elementwise = Effect.ELEMENTWISE if flags & _ELEMENTWISE == _ELEMENTWISE else Effect.RESIZE
        return Effect.AGGREGATE if flags & _RETURNS_SCALAR else elementwise
    first = inputs_of(node)[:1]
    alone = with_inputs(node, lambda i: i if is_constant(i) and i not in first else {"Column": "x"})
    return _effect(encoded(alone))


def _looks_across_rows(node: Tree) -> bool:
    """For the kinds that work row by row or not, according to what they are given."""
    name, body = operation_of(node)
    if name in ("Replace", "ReplaceStrict"):
        return not all(map(is_constant, inputs_of(node)[1:3]))
    if name == "IsIn":
        listed = inputs_of(node)[1]
        return operation_of(bare(listed))[0] == "Implode" and not is_constant(listed)
    pending = list(body["evaluation"]) if name == "StructEval" else []
    while pending:
        if not is_constant(inner := pending.pop()) and effect_of(inner) is not Effect.ELEMENTWISE:
            return True
        pending += values_in(inner) * (not is_constant(inner))
    return False


@lru_cache(maxsize=1024)
def _effect(data: bytes) -> Effect:
    meta = pl.Expr.deserialize(io.BytesIO(data)).meta
    try:
        if meta.is_scalar():
            return Effect.AGGREGATE
        if not meta.is_length_preserving():
            return Effect.RESIZE
        return Effect.ELEMENTWISE if meta.is_row_separable() else Effect.WINDOW
    except pl.exceptions.PolarsError:
        return Effect.ELEMENTWISE
