"""Amounts and commands, as people read them."""

import math
import os
import shlex
import sys
import time

RUN_OPTIONS = "_CMR_RUN_OPTIONS"


def size(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size_bytes < 999.5 or unit == "TB":
            break
        size_bytes /= 1000
    return f"{size_bytes:,.{int(unit != 'B' and size_bytes < 99.95)}f} {unit}"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.{int(seconds < 9.95)}f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def dollars(amount: float, column_total: float | None = None) -> str:
    """To the cent, or else to three significant digits of the column's total."""
    scale = amount if column_total is None else column_total
    places = 2 if scale <= 0 or scale >= 1 else 2 - math.floor(math.log10(scale))
    return f"${amount:,.{places}f}"


def several(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed_in_words(things: list[str], most: int = 4) -> str:
    *first, last = things if len(things) <= most else [*things[: most - 1], "more"]
    return f"{', '.join(first)} and {last}" if first else last


def task_name(phase: str, number: int, path: tuple[int, ...] = ()) -> str:
    which = "the planning" if number < 0 else f"task {'.'.join(map(str, (number, *path)))}"
    return f"{which} of stage {phase}"


def command(workspace: str, *arguments: str) -> str:
    """What to type, naming the workspace unless it is the default one."""
    where = [] if workspace == os.path.abspath(".cmr") else ["-w", workspace]
    return shlex.join(["cmr", *arguments, *where])


def resume_command(workspace: str, job: str) -> str:
    """How to run this script again, with the options that `cmr run` was given."""
    main = sys.modules["__main__"]
    if getattr(main, "__spec__", None) or not os.path.isfile(getattr(main, "__file__", "")):
        return f'cmr.configure(resume="{job}")'  # In a notebook, or under `python -m`.
    options = shlex.split(os.environ.get(RUN_OPTIONS, ""))
    return f"{command(workspace, 'run', '--resume', job, *options)} {shlex.join(sys.argv)}"


def columns(rows: list[list[str]], flush_left: int = 1) -> list[str]:
    """A table as lines. The first columns are flush left, and the rest flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if place < flush_left else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
