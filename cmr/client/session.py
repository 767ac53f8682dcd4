"""A script's connection to a workspace, and its own worker.

Both live on one background thread, so the same blocking calls work in a script and in a notebook.
"""

import asyncio
import atexit
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from cmr.client.local_workers import LocalWorkers
from cmr.client.progress import say
from cmr.errors import UsageError
from cmr.services.embedded.privacy import DATABASE
from cmr.services.interfaces import Store, is_remote
from cmr.services.routing import absolute
from cmr.services.workspace import Workspace, open_workspace, sign_in_for
from cmr.settings import current_settings
from cmr.task.context import current_task

if TYPE_CHECKING:
    from cmr.fleet.fleets import Fleets

P = ParamSpec("P")
T = TypeVar("T")


class Session:
    def __init__(self, url: str) -> None:
        self.url = url
        sign_in_for(url)
        self._stack = AsyncExitStack()
        self.workspace = in_background(
            self._stack.enter_async_context(open_workspace(url))
        ).result()
        self._database = _database_of(url)

    @property
    def is_stale(self) -> bool:
        """Whether the user has deleted its folder, though another may be there by now."""
        return self._database != _database_of(self.url)

    @property
    def store(self) -> Store:
        return self.workspace.store

    @cached_property
    def fleets(self) -> "Fleets":
        from cmr.fleet.fleets import Fleets  # It imports boto3.

        return Fleets(self, say)

    def call(
        self,
        function: Callable[Concatenate[Workspace, P], Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        async def call() -> T:
            return await function(self.workspace, *args, **kwargs)

        return in_background(call()).result()

    async def close(self) -> None:
        await self._stack.aclose()


def _database_of(url: str) -> int | None:
    """Its inode, which no other file gets while we hold this one open."""
    with suppress(OSError):
        return None if is_remote(url) else os.stat(os.path.join(url, DATABASE)).st_ino
    return None


local_workers = LocalWorkers()
_sessions: dict[str, Session] = {}
_opening, _starting = threading.Lock(), threading.RLock()


def session(url: str | None = None) -> Session:
    """The connection to that workspace, or to the one that the settings name now."""
    if current_task():
        raise UsageError("A function that runs in a task cannot start or look at jobs.")
    url = url or absolute(current_settings().workspace)
    with _opening:
        if url in _sessions and _sessions[url].is_stale:
            in_background(_sessions.pop(url).close()).result()
        if url not in _sessions:
            _sessions[url] = Session(url)
        return _sessions[url]


def in_background(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


def close_sessions(*, keep_processes: bool = False) -> None:
    """Hand back whatever this process is running, and disconnect."""

    async def close() -> None:
        await local_workers.close(keep_processes=keep_processes)
        while _sessions:
            await _sessions.popitem()[1].close()

    with suppress(KeyboardInterrupt):
        in_background(close()).result()


def _loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _start_loop()


@cache
def _start_loop() -> asyncio.AbstractEventLoop:
    _check_script_name()
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="cmr", daemon=True).start()
    # Ordinary exit handlers come too late: by then Python refuses work for a thread pool.
    import concurrent.futures.thread  # noqa: F401

    getattr(threading, "_register_atexit", atexit.register)(close_sessions)
    return loop


def _check_script_name() -> None:
    """A script named queue.py is run again when Python imports `queue`, and would deadlock."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    if script.stem in sys.stdlib_module_names:
        imported = getattr(sys.modules.get(script.stem), "__file__", None)
        if imported and Path(imported).resolve() == script.resolve():
            raise UsageError(f"Rename {script}: it hides Python's own module `{script.stem}`.")


def _forget_the_parent() -> None:
    global local_workers, _opening, _starting
    _start_loop.cache_clear()
    _orphans.append((local_workers, dict(_sessions)))  # Closing these would disturb the parent's.
    _sessions.clear()
    local_workers, _opening, _starting = LocalWorkers(), threading.Lock(), threading.RLock()


_orphans: list[object] = []
os.register_at_fork(after_in_child=_forget_the_parent)
