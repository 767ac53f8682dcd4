"""What tasks printed and logged. It is stored in pieces, as they run."""

import asyncio
from itertools import groupby

from cmr.protocol.records import TaskId
from cmr.protocol.view import JobView, task_rows
from cmr.services.interfaces import Entry, Span
from cmr.services.records import Model

_PIECES_AT_ONCE = 64


class Log(Model):
    """Some or all of the output of one attempt."""

    phase: str
    task: int
    attempt: str
    worker: str
    outcome: str
    text: str


class Logs:
    def __init__(self, job: JobView, stage: int | None = None, number: int | None = None) -> None:
        self._job, self._stage, self._number = job, stage, number
        self._seen: set[str] = set()
        self._listed: list[Entry] = []

    async def more(self) -> list[Log]:
        """The next few that were not given before, by task. Empty when there are none for now."""
        store, paths = self._job.workspace.store, self._job.paths
        self._listed = self._listed or await asyncio.to_thread(self._unseen)
        urls = [entry.url for entry in self._listed[:_PIECES_AT_ONCE]]
        pieces = await asyncio.to_thread(lambda: list(store.get_all(map(Span, urls))))
        owners = [paths.owner_of_log(url) for url in urls]
        rows = await task_rows(self._job.workspace, [task for task, _ in owners])
        attempts = {attempt.id: attempt for row in rows for attempt in row.attempts}
        self._seen.update(urls)
        del self._listed[:_PIECES_AT_ONCE]
        return [
            Log(
                phase=self._job.graph.stages[task.stage].name,
                task=task.number,
                attempt=attempt,
                worker=attempts[attempt].worker if attempt in attempts else "a worker",
                outcome=attempts[attempt].outcome if attempt in attempts else "released",
                text=b"".join(piece for _, piece in its).decode(errors="replace"),
            )
            for (task, attempt), its in groupby(zip(owners, pieces, strict=True), lambda p: p[0])
        ]

    def _unseen(self) -> list[Entry]:
        paths = self._job.paths
        entries = [
            entry
            for entry in sorted(self._job.workspace.store.walk(paths.logs))
            if entry.url not in self._seen and self._wants(paths.owner_of_log(entry.url)[0])
        ]
        began = {paths.owner_of_log(entry.url): entry.modified for entry in reversed(entries)}

        def order(entry: Entry) -> tuple[TaskId, float]:
            owner = paths.owner_of_log(entry.url)
            return owner[0], began[owner]

        return sorted(entries, key=order)

    def _wants(self, task: TaskId) -> bool:
        return self._stage in (None, task.stage) and self._number in (None, task.number)
