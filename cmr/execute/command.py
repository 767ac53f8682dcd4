"""Lines through a program, as in Hadoop streaming: one process for each task."""

import os
import selectors
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from cmr.errors import DataError, UsageError
from cmr.formats.blocks import MAX_LINE_BYTES
from cmr.formats.writing import text_line
from cmr.protocol.records import Failure
from cmr.task.context import Task
from cmr.task.failures import RecordError, clip, show

_BLOCK_BYTES = 64 << 10
_STDERR_TAIL_BYTES = 4000


def check_command(argv: Any) -> tuple[str, ...]:
    words = argv if isinstance(argv, list | tuple) else ()
    if not words or not all(isinstance(word, str | os.PathLike) for word in words):
        raise UsageError(
            'map_command takes a list of words, such as ["grep", "-i", "x"], and uses no shell.'
        )
    return tuple(map(os.fspath, words))


def through(argv: Sequence[str], records: Iterator[Any], task: Task) -> Iterator[str]:
    pipe = subprocess.PIPE
    try:
        process: Any = subprocess.Popen(argv, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe)
    except OSError as error:
        raise UsageError(f"map_command cannot start {argv[0]!r}: {error.strerror}.") from None
    partial, stderr_tail = bytearray(), b""
    with process:
        try:
            for stream, data in _exchange(process, _blocks(records, task)):
                if stream is process.stdout:
                    partial += data
                    yield from _lines(partial, argv, ended=not data)
                else:
                    sys.stderr.write(data.decode(errors="replace"))
                    stderr_tail = (stderr_tail + data)[-_STDERR_TAIL_BYTES:]
            code = process.wait()
        finally:
            process.kill()
    if code:
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        raise RecordError(
            Failure(
                kind="error",
                message=clip(f"{shlex.join(argv)} {how}."),
                traceback=stderr_tail.decode(errors="replace"),
                place=task.request.label,
            )
        )


def _exchange(process: Any, blocks: Iterator[bytes]) -> Iterator[tuple[Any, bytes]]:
    """One thread serves all three pipes, so a program may read and write in any order."""
    os.set_blocking(process.stdin.fileno(), False)
    unsent = b""
    with selectors.DefaultSelector() as pipes:
        pipes.register(process.stdin, selectors.EVENT_WRITE)
        pipes.register(process.stdout, selectors.EVENT_READ)
        pipes.register(process.stderr, selectors.EVENT_READ)
        while pipes.get_map():
            ready: list[Any] = [key.fileobj for key, _ in pipes.select()]
            for stream in ready:
                if stream is process.stdin:
                    data, unsent = _write(stream, unsent or next(blocks, b""))
                else:
                    yield stream, (data := stream.read(_BLOCK_BYTES))
                if not data:
                    pipes.unregister(stream)
                    stream.close()


def _write(stream: Any, data: bytes) -> tuple[bytes, bytes]:
    """What was offered and what is left of it. Nothing, if the program has stopped reading."""
    try:
        return data, data[stream.write(data) or 0 :]
    except BrokenPipeError:  # As `head` does. Its exit code says if that is bad.
        return b"", b""


def _blocks(records: Iterator[Any], task: Task) -> Iterator[bytes]:
    block = bytearray()
    for record in records:
        try:
            block += text_line(record) + b"\n"
        except DataError as error:
            task.reject(
                record, DataError(f"map_command: {error}".replace("write_jsonl", "json.dumps"))
            )
        if len(block) >= _BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    if block:
        yield bytes(block)


def _lines(output: bytearray, argv: Sequence[str], *, ended: bool) -> list[str]:
    """It takes the whole lines out of the output."""
    end = len(output) if ended else output.rfind(b"\n", -_BLOCK_BYTES) + 1
    if len(output) - end > MAX_LINE_BYTES:
        raise DataError(f"{argv[0]} wrote a line of over {MAX_LINE_BYTES >> 20} MiB.")
    try:
        text = output[:end].decode()
    except UnicodeDecodeError as error:
        near = bytes(output[max(error.start - 40, 0) : error.end + 40])
        raise DataError(f"{argv[0]} wrote bytes that are not UTF-8, in {show(near)}.") from None
    del output[:end]
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
