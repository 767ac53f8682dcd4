"""Showing progress: redrawn on a terminal or in a notebook, and plain lines anywhere else."""

import sys
import time
from typing import TYPE_CHECKING, Any, Self

from cmr.terminal import echo

if TYPE_CHECKING:
    from rich.live import Live

    from cmr.protocol.watch import JobProgress

_LINE_SECONDS = 10
_PATIENCE_SECONDS = 3
_PHASES_DRAWN = 12


def say(message: str) -> None:
    echo(message, err=True)


class ProgressDisplay:
    """Nothing is loaded or shown until `show`, which a quick job never gets to."""

    def __init__(self, *, expects_workers: bool = False) -> None:
        self._started = time.monotonic()
        self._expects_workers = expects_workers
        self._live: Live | None = None
        self._cell: Any = None
        self._said: tuple[list[str], float] = ([], 0)
        self._warned: list[str] = []

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def pause_seconds(self) -> float:
        """Until the next look. Each costs requests, so a long job is looked at less often."""
        return max(0.5, min(5, self.seconds / 30))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()
        if self._cell:
            self._cell.update({"text/plain": ""}, raw=True)

    def show(self, job: "JobProgress") -> None:
        if _in_notebook():
            self._display(job)
        elif sys.stderr.isatty():
            self._draw(job)
        else:
            self._print(job)

    def _print(self, job: "JobProgress") -> None:
        from cmr.report import summary

        names = [phase.name for phase in job.phases if phase.state == "running"]
        if names and (names != self._said[0] or self.seconds > self._said[1] + _LINE_SECONDS):
            self._said = names, self.seconds
            say(summary.one_line(job))
        if self.seconds > _PATIENCE_SECONDS:
            hindrances = summary.hindrances(job, expects_workers=self._expects_workers)
            if hindrances and hindrances != self._warned:
                say("\n".join(hindrances))
            self._warned = hindrances

    def _draw(self, job: "JobProgress") -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        from cmr.report import summary

        if self._live is None:
            # Results go to standard output, which must not be drawn into the display.
            self._live = Live(console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._live.start()
        text = Text(
            summary.as_text(_around_the_current_phase(job), expects_workers=self._expects_workers)
        )
        text.highlight_regex(r"(?<= )#+(?=\.* |\.*\n)", "green")
        self._live.update(text)

    def _display(self, job: "JobProgress") -> None:
        from cmr.report import summary

        shown = {
            "text/plain": summary.as_text(job, expects_workers=self._expects_workers),
            "text/html": summary.as_html(job, expects_workers=self._expects_workers),
        }
        if self._cell:
            self._cell.update(shown, raw=True)
        else:
            self._cell = sys.modules["IPython.display"].display(shown, raw=True, display_id=True)


def _around_the_current_phase(job: "JobProgress") -> "JobProgress":
    """A terminal cannot redraw more than a screenful."""
    now = next((n for n, phase in enumerate(job.phases) if phase.state != "succeeded"), 0)
    first = max(min(now - 2, len(job.phases) - _PHASES_DRAWN), 0)
    return job.changed(phases=job.phases[first : first + _PHASES_DRAWN])


def _in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
