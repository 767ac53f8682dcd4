"""Progress on standard error: bars on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from cmr.protocol.presence import WorkerRow
from cmr.protocol.status import JobStatus

if TYPE_CHECKING:
    import rich.progress

_LINE_SECONDS = 10
_PATIENCE_SECONDS = 3


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Progress:
    def __init__(self, *, expects_workers: bool = False) -> None:
        self._started = time.monotonic()
        self._bars: rich.progress.Progress | None = None
        self._rows: dict[str, rich.progress.TaskID] = {}
        self._said: tuple[list[str], float] = ([], 0)
        self._warned = expects_workers

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bars:
            self._bars.stop()

    def show(self, status: JobStatus, workers: Callable[[], list[WorkerRow]]) -> None:
        if sys.stderr.isatty():
            self._draw(status)
        else:
            self._print(status)
        if not self._warned and self.seconds > _PATIENCE_SECONDS:
            self._warned = True
            if not workers():
                say("No worker is running. Start one with: cmr worker")

    def _print(self, status: JobStatus) -> None:
        running = [phase for phase in status.phases if phase.state == "running"]
        names = [phase.name for phase in running]
        if running and (names != self._said[0] or self.seconds > self._said[1] + _LINE_SECONDS):
            self._said = names, self.seconds
            phases = ", ".join(f"{p.name} {p.tasks_done}/{p.tasks_total}" for p in running)
            say(f"Job {status.id}: stage {phases}")

    def _draw(self, status: JobStatus) -> None:
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        if self._bars is None:
            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            self._bars = Progress(*columns, console=Console(stderr=True), transient=True)
            self._bars.start()
        for phase in (phase for phase in status.phases if phase.tasks_total):
            if phase.name not in self._rows:
                self._rows[phase.name] = self._bars.add_task(phase.name, total=phase.tasks_total)
            self._bars.update(self._rows[phase.name], completed=phase.tasks_done)
