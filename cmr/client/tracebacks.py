"""When one of our errors ends a script, show the user's line and our message, and no more."""

import sys
import traceback
from itertools import takewhile
from types import TracebackType

from cmr.errors import Error
from cmr.task.failures import is_ours


def shorten() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        frames = traceback.extract_tb(trace)
        theirs = list(takewhile(lambda frame: not is_ours(frame.filename), frames))
        if isinstance(error, Error):
            sys.stderr.write(
                "".join([*traceback.format_list(theirs), f"{kind.__name__}: {error}\n"])
            )
        elif kind is not KeyboardInterrupt or len(theirs) == len(frames):
            previous(kind, error, trace)

    sys.excepthook = hook
