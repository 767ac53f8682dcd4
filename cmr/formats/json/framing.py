"""JSON that is not one value to a line: values run together, an array, or indented text."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain

from cmr.errors import DataError
from cmr.formats.blocks import MAX_LINE_BYTES, SAMPLE_BYTES, Framing

_DECODER = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)
_SPACE = re.compile(r"[ \t\r\n]*")
_INDENTED = re.compile(rb'\s*(\[\s*[\r\n]\s*\S|(\[\s*)?\{ *[\r\n]\s*")')
_ARRAY_OF_LINES = re.compile(rb"\s*\[ *\{[^\n]*\} *(, *\r?\n|\r?\n *[,\]])")
_ARRAY_OF_OBJECTS = re.compile(rb"\s*\[\s*\{")
_ON_ONE_LINE = str.maketrans("\r\n", "\t\t")  # In a string, a tab is invalid as a line break is.


def values_in(line: str, *, unwrap: bool) -> list[str]:
    """The texts of the objects or arrays that are run together in a line. None if it is not so."""
    try:
        found = list(_texts(iter([line]), unwrap=unwrap))
    except DataError:
        return []
    return found if all(text.startswith(("{", "[")[: 1 if unwrap else 2]) for text in found) else []


def _needs_framing(head: bytes, *, tabular: bool) -> bool:
    """Where its lines are no values, or the first may be too long to be read as a line."""
    if _INDENTED.match(head) or _ARRAY_OF_LINES.match(head):
        return True
    if len(head) < SAMPLE_BYTES // 2 or re.search(rb"[\r\n]", head.strip()):
        return False
    if _ARRAY_OF_OBJECTS.match(head):  # As a record, an array on a line is one value.
        return tabular
    try:
        text = head.decode("latin-1").lstrip()
        return text[_DECODER.raw_decode(text)[1] :].lstrip().startswith("{")
    except (ValueError, RecursionError):
        return False


def _one_to_a_line(pieces: Iterator[bytes], path: str) -> Iterator[bytes]:
    """All that gives JSON its structure is ASCII, so the bytes need not be decoded."""
    lines, size = list[str](), 0
    try:
        for text in _texts((piece.decode("latin-1") for piece in pieces), unwrap=True):
            is_broken = "\n" in text or "\r" in text
            lines.append(text.translate(_ON_ONE_LINE) + "\n" if is_broken else text + "\n")
            if (size := size + len(text)) > 1 << 16:
                yield "".join(lines).encode("latin-1")
                lines, size = [], 0
    except DataError as error:
        raise DataError(f"{path} is not one JSON value to a line, and {error}") from None
    yield "".join(lines).encode("latin-1")


def _texts(pieces: Iterator[str], *, unwrap: bool) -> Iterator[str]:
    """Each value in turn. With `unwrap`, the items of an array take its place."""
    text, at, passed, ended = "", 0, 0, False
    expected = "a value"  # Or, in an array: "an item", "an item or ]", "a comma or ]".
    while True:
        at = _after_space(text, at)
        sign, after = text[at : at + 1], None
        if sign == "[" and unwrap and expected == "a value":
            after, expected = at + 1, "an item or ]"
        elif sign == "]" and expected.endswith("]"):
            after, expected = at + 1, "a value"
        elif sign == "," and expected == "a comma or ]":
            after, expected = at + 1, "an item"
        elif expected != "a comma or ]" and (after := _end_of_value(text, at, ended)):
            yield text[at:after]
            expected = expected if expected == "a value" else "a comma or ]"
        if after:
            at = after
        elif ended and not sign and expected == "a value":
            return
        elif ended or len(text) - at > MAX_LINE_BYTES:
            most = f"of up to {MAX_LINE_BYTES >> 20} MiB " * (not ended)
            raise DataError(f"does not have {expected} {most}at byte {passed + at:,}.")
        else:  # Twice as much, or a long value would be scanned too often.
            more, passed = [text[at:]], passed + at
            wanted = min(2 * len(more[0]), MAX_LINE_BYTES)
            for piece in chain(pieces, [None]):
                more.append(piece or "")
                if (ended := piece is None) or sum(map(len, more)) > wanted:
                    break
            text, at = "".join(more), 0


def _after_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _end_of_value(text: str, at: int, ended: bool) -> int | None:
    try:
        end = _DECODER.raw_decode(text, at)[1]
    except (ValueError, RecursionError):
        return None
    # A number may go on in the next piece, even after an `e+`.
    return end if ended or end + 2 < len(text) else None


RECORDS = Framing(partial(_needs_framing, tabular=False), _one_to_a_line)
ROWS = Framing(partial(_needs_framing, tabular=True), _one_to_a_line)
