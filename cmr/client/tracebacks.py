"""When one of our errors ends a script or a cell, show the user's line and our message, no more."""

import sys
import traceback
from itertools import takewhile
from types import TracebackType

from cmr.errors import Error
from cmr.task.failures import is_ours
from cmr.terminal import harmless


def shorten() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        frames = traceback.extract_tb(trace)
        if isinstance(error, Error):
            sys.stderr.write(_shortened(error, frames))
        elif kind is not KeyboardInterrupt or not any(is_ours(frame.filename) for frame in frames):
            text = "".join(traceback.format_exception(kind, error, trace))
            if previous is sys.__excepthook__ and harmless(text) != text:
                sys.stderr.write(harmless(text))  # It may quote one of our errors, or a column.
            else:
                previous(kind, error, trace)

    sys.excepthook = hook
    Error._render_traceback_ = _for_ipython  # type: ignore[attr-defined]


def _for_ipython(error: Error) -> list[str]:
    frames = traceback.extract_tb(error.__traceback__)[1:]  # The first is IPython's own.
    return _shortened(error, frames).splitlines()


def _shortened(error: Error, frames: list[traceback.FrameSummary]) -> str:
    theirs = list(takewhile(lambda frame: not is_ours(frame.filename), frames))
    return harmless("".join([*traceback.format_list(theirs), f"{type(error).__name__}: {error}\n"]))
