"""A Parquet file's schema, rewritten so that Polars can read every column of it.

Polars refuses a whole file for one type that it lacks. So such a column loses its annotation, and
comes as what is stored. Field numbers are those of parquet.thrift in Apache's parquet-format.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from cmr.formats.parquet import thrift
from cmr.formats.parquet.thrift import BINARY, I32, STRUCT, integer

TYPE, LENGTH, REPETITION, NAME, CHILDREN, CONVERTED, SCALE, PRECISION, _ID, LOGICAL = range(1, 11)
INT32, INT96, BYTES, FIXED_BYTES = 1, 3, 6, 7
_REQUIRED, _OPTIONAL, _REPEATED = range(3)
_MOST_DIGITS, _MOST_DECIMAL_BYTES = 38, 16
_DECIMAL = 5  # As a converted type, and as a logical one.
_CONVERTED_UTF8, _CONVERTED_MAPS, _CONVERTED_LIST, _CONVERTED_INTERVAL = 0, (1, 2), 3, 21
_CONVERTED_TEXTS, _LOGICAL_TEXTS = (4, 19), (4, 12)  # Enum and JSON, which Polars gives as bytes.
_LOGICAL_MAP, _LOGICAL_TIME, _LOGICAL_TIMESTAMP, _LOGICAL_NULL = 2, 7, 8, 11
_LAST_KNOWN_LOGICAL = 15
_CONVERTED_MICROS = 8
_CONVERTED_TIMES = {7: 1, _CONVERTED_MICROS: 2}  # With the numbers of their units.
_TIME_UNITS = {1: "ms", 2: "us", 3: "ns"}


class SchemaNode(NamedTuple):
    """A column, or a group of them."""

    element: thrift.Struct
    encoded: bytes
    children: list["SchemaNode"]

    @property
    def name(self) -> str:
        return str(self.element[NAME].decode())

    @property
    def field_id(self) -> int | None:
        return self.element.get(_ID)

    @property
    def item(self) -> "SchemaNode":
        """Of a list, in any of the forms that writers have given one. Of a map, its entry."""
        if not (self.element.get(LOGICAL) or CONVERTED in self.element) or not self.children:
            return self
        repeated = self.children[0]
        wraps = len(repeated.children) == 1 and repeated.name not in ("array", f"{self.name}_tuple")
        return repeated.children[0] if wraps else repeated

    @property
    def time_unit(self) -> str | None:
        unit = self.element.get(LOGICAL, {}).get(_LOGICAL_TIMESTAMP, {}).get(2, {})
        return _TIME_UNITS.get(next(iter(unit), 0))

    def leaves(self) -> Iterator[thrift.Struct]:
        if not self.children and TYPE in self.element:
            yield self.element
        for child in self.children:
            yield from child.leaves()


def day_length(element: thrift.Struct) -> int | None:
    """For a time of day, in its unit."""
    unit = element.get(LOGICAL, {}).get(_LOGICAL_TIME, {}).get(2, {})
    number = next(iter(unit), 0) or _CONVERTED_TIMES.get(element.get(CONVERTED, 0))
    return 86_400 * 1000**number if number in _TIME_UNITS else None


def tree_of(schema: bytes) -> SchemaNode:
    nodes = _nodes(schema)
    root = next(_subtrees(nodes), None)
    if root is None or next(nodes, None):
        raise ValueError("its schema is not one tree")
    return root


def _nodes(schema: bytes) -> Iterator[SchemaNode]:
    count, _, at = thrift.read_list_header(schema, 0)
    for _ in range(count):
        element, end = thrift.read_struct(schema, at)
        name = element[NAME].decode()  # Polars' refusal of a garbled name would pass for a feature.
        if _has_two_types(element):
            raise ValueError(f"it gives {name!r} two types")
        yield SchemaNode(element, schema[at:end], [])
        at = end


def _has_two_types(element: thrift.Struct) -> bool:
    """Writers give a logical type again as a converted type, for older readers."""
    converted, logical = element.get(CONVERTED, -1), element.get(LOGICAL, {})
    if converted == _DECIMAL and _DECIMAL in logical and element.get(PRECISION):
        return bool(logical[_DECIMAL] != {1: element.get(SCALE, 0), 2: element[PRECISION]})
    known = any(kind <= _LAST_KNOWN_LOGICAL and kind != _LOGICAL_NULL for kind in logical)
    return known and converted >= _CONVERTED_INTERVAL


def _subtrees(nodes: Iterator[SchemaNode]) -> Iterator[SchemaNode]:
    for node in nodes:
        node.children.extend(islice(_subtrees(nodes), count := node.element.get(CHILDREN, 0)))
        if len(node.children) != count:
            raise ValueError("its schema is cut short")
        yield node


def without_durations(root: SchemaNode) -> list[str]:
    """fastparquet calls a duration a time of day. Such columns become integers, and are named."""
    names = []
    for number, node in enumerate(root.children):
        if node.element.get(CONVERTED) == _CONVERTED_MICROS:
            bare = _bare(node.element)
            root.children[number] = SchemaNode(thrift.read_struct(bare, 0)[0], bare, [])
            names.append(node.name)
    return names


def rewritten(root: SchemaNode, *, int96_as_bytes: bool, to_decode: bool) -> bytes:
    """The encoded schema for Polars. Without `to_decode`, it serves only to learn the types."""
    return thrift.sequence(STRUCT, list(_elements(root, int96_as_bytes, to_decode)))


def _elements(node: SchemaNode, int96_as_bytes: bool, to_decode: bool) -> Iterator[bytes]:
    element, children = node.element, node.children
    converted, logical = element.get(CONVERTED), next(iter(element.get(LOGICAL, {})), 0)
    # parquet-java also writes the null type where a converted type has no logical one.
    is_null = logical == _LOGICAL_NULL and converted not in (_CONVERTED_INTERVAL, *_CONVERTED_MAPS)
    if int96_as_bytes and element.get(TYPE) == INT96:  # The two types are stored alike.
        yield _bare(element | {TYPE: FIXED_BYTES, LENGTH: 12})
    elif is_null:  # It has no values, and Polars takes it only as an INT32.
        null = thrift.struct([(_LOGICAL_NULL, STRUCT, thrift.struct([]))])
        yield _bare(element | {TYPE: INT32}, (LOGICAL, STRUCT, null))
    elif converted in _CONVERTED_TEXTS or logical in _LOGICAL_TEXTS:
        yield _bare(element, (CONVERTED, I32, integer(_CONVERTED_UTF8)))
    elif (converted in _CONVERTED_MAPS or logical == _LOGICAL_MAP) and _holds_entries(node):
        if element[REPETITION] == _REPEATED:  # In a list of two levels, which gets a third.
            yield _bare(element | {NAME: b"list"})
            element = element | {NAME: b"element", REPETITION: _REQUIRED}
        (node,) = node.children
        key, *value = node.children
        if not value or (to_decode and key.element[REPETITION] == _OPTIONAL):  # As Presto's is.
            yield _bare(element, (CONVERTED, I32, integer(_CONVERTED_LIST)))
            yield _bare(node.element | {NAME: b"list"})
            children = list(map(_changed, node.children, ({NAME: b"key"}, {NAME: b"value"})))
        else:
            yield _bare(element, (CONVERTED, I32, integer(_CONVERTED_MAPS[0])))
            yield _bare(node.element)
            children = [_changed(key, {REPETITION: _REQUIRED}), *value]
    else:
        yield _bare(element) if is_foreign(element) else node.encoded
    for child in children:
        yield from _elements(child, int96_as_bytes, to_decode)


def is_foreign(element: thrift.Struct) -> bool:
    """Whether Polars has no type for it."""
    converted, logical = element.get(CONVERTED, -1), element.get(LOGICAL, {})
    if converted == _CONVERTED_UTF8:
        return element.get(TYPE) == FIXED_BYTES  # fastparquet's fixed_text.
    if converted == _DECIMAL or _DECIMAL in logical:
        digits = logical.get(_DECIMAL, {}).get(2) or element.get(PRECISION, 0)
        too_long = element[TYPE] == FIXED_BYTES and element[LENGTH] > _MOST_DECIMAL_BYTES
        return bool(digits > _MOST_DIGITS or too_long)
    return bool(converted >= _CONVERTED_INTERVAL or max(logical, default=0) > _LAST_KNOWN_LOGICAL)


def _holds_entries(node: SchemaNode) -> bool:
    shapes = [(child.element[REPETITION], len(child.children)) for child in node.children]
    return shapes in ([(_REPEATED, 1)], [(_REPEATED, 2)])


def _changed(node: SchemaNode, fields: thrift.Struct) -> SchemaNode:
    element = node.element | fields
    annotation, at, number = [], 0, 0
    while node.encoded[at]:
        number, kind, start = thrift.read_field_header(node.encoded, at, number)
        at = thrift.read_value(node.encoded, start, kind)[1]
        if number >= CONVERTED:
            annotation.append((number, kind, node.encoded[start:at]))
    return SchemaNode(element, _bare(element, *annotation), node.children)


def _bare(element: thrift.Struct, *annotation: tuple[int, int, bytes]) -> bytes:
    """With no annotation but that one."""
    numbers = (n for n in (TYPE, LENGTH, REPETITION, CHILDREN) if n in element)
    fields = [(number, I32, integer(element[number])) for number in numbers]
    return thrift.struct(
        sorted([*fields, (NAME, BINARY, thrift.binary(element[NAME])), *annotation])
    )
