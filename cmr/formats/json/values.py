"""JSON Lines as Python values."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from cmr.errors import DataError
from cmr.formats.json.framing import values_in
from cmr.task.context import Task

MAX_NESTING = 200
_ALL_BUT_BRACKETS = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[^\[\]{}"]+')
_DECODER = json.JSONDecoder()


def parsed(lines: Iterator[str], task: Task) -> Iterator[Any]:
    for line in lines:
        try:
            value = parse(line)
        except DataError as error:
            try:
                values = list(map(parse, values_in(line, unwrap=False)))
            except DataError:
                values = []
            if line.strip() and not values:
                task.reject(line, error)
            yield from values
        else:
            yield value


def parse(line: str, decoder: json.JSONDecoder = _DECODER) -> Any:
    if len(line) > MAX_NESTING and _is_too_deep(line):
        raise DataError(f"The value is nested more than the limit of {MAX_NESTING} levels deep.")
    try:
        value, end = decoder.raw_decode(line)  # Quicker than `decode`, but allows no padding.
        if end == len(line):
            return value
    except ValueError:
        pass
    try:
        return decoder.decode(line)
    except ValueError as error:
        reason = str(error).replace("line 1 ", "").partition(" (char")[0].partition(";")[0]
        raise DataError(f"The line is not one whole JSON value ({reason}).") from None


def _is_too_deep(line: str) -> bool:
    if line.count("[") + line.count("{") <= MAX_NESTING:
        return False
    steps = (1 if bracket in "[{" else -1 for bracket in _ALL_BUT_BRACKETS.sub("", line))
    return max(accumulate(steps), default=0) > MAX_NESTING
