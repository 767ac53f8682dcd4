"""Showing users' text, whose control characters must not command the terminal."""

import re
import sys
from collections.abc import Iterable
from typing import Any, TextIO

# C0 but for tab and line feed, DEL and C1; bidi embeddings, overrides and isolates; and lone
# surrogates, which some streams would write as raw bytes.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOUR = re.compile(r"\x1b\[[0-9;:]*m")


def harmless(text: str) -> str:
    r"""With each control character spelt out, as in `\x1b`."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def plain_output(text: str) -> str:
    """What a function printed, harmless: colours go, and each redrawing of a line is a new line."""
    return harmless(re.sub(r"\r+\n?", "\n", _COLOUR.sub("", text)))


class PlainStream:
    """Standard output or error, for a user's function that runs in this process."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(plain_output(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def echo(text: object, *, err: bool = False) -> None:
    """A pipe or a file gets the same text, since it too may end up on a terminal."""
    print(harmless(str(text)), file=sys.stderr if err else sys.stdout, flush=True)
