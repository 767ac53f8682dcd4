"""A user's function may fork. The copy must never go on with the task, or speak for it."""

import os
import sys
import traceback
from contextlib import suppress

_task_process: int | None = None


def mark_original() -> None:
    global _task_process
    _task_process = os.getpid()


def exit_if_copy(error: BaseException | None = None) -> None:
    """End a forked copy that has come back into our code, as Python would have ended it."""
    if _task_process in (None, os.getpid()):
        return
    code = error.code if isinstance(error, SystemExit) else error
    with suppress(Exception):
        if not isinstance(code, int | None):
            traceback.print_exception(error)
        sys.stdout.flush()
    os._exit(code if isinstance(code, int) else int(code is not None))
