"""Output queues. A ledger row names the job whose records a queue holds, once all are sent."""

from collections.abc import Sequence

from cmr.errors import DataError, UsageError
from cmr.protocol import jobs, names
from cmr.services.interfaces import OUTPUT_QUEUES, LedgerKey
from cmr.services.records import VersionedModel, read, update
from cmr.services.workspace import Workspace

_EMPTY_POLLS = 2


class OutputRow(VersionedModel):
    job: str
    stage: int
    """The stage whose committed files hold the same records."""
    messages: int
    read: bool = False


class Tag(VersionedModel):
    """The fields of an output message besides its records."""

    job: str
    id: str


async def find(workspace: Workspace, name: str) -> OutputRow | None:
    return await read(workspace.ledger, LedgerKey(OUTPUT_QUEUES, name), OutputRow)


async def create_queue(workspace: Workspace, name: str) -> None:
    await workspace.queues.create(names.output_queue(name))


async def address(workspace: Workspace, name: str) -> str:
    return await workspace.queues.address(names.output_queue(name))


async def send(workspace: Workspace, name: str, bodies: Sequence[str]) -> None:
    await workspace.queues.send(names.output_queue(name), bodies)


async def announce(workspace: Workspace, name: str, output: OutputRow) -> None:
    """Put a job's output in the place of whatever the queue held."""
    while (old := await find(workspace, name)) is None or old.job != output.job:
        # Asked after reading the row, so that a zombie cannot replace its successor's.
        if await jobs.holder_of(workspace, f"queue {name}") != output.job:
            raise UsageError(f"Another job has taken the queue {name}. Run this one again.")
        if old:
            await empty(workspace, name, old)
        await _replace(workspace, name, old, output)


async def empty(workspace: Workspace, name: str, output: OutputRow) -> None:
    """Delete one job's messages. Its records stay in the store until gc removes the job."""
    row = await find(workspace, name)
    if row is None or row.job != output.job or row.read:
        return
    queue, deleted, empty_polls = names.output_queue(name), set[str](), 0
    while len(deleted) < output.messages and empty_polls < _EMPTY_POLLS:
        messages = await workspace.queues.receive(queue, 10, wait_seconds=1, hide_seconds=60)
        ours = {message: id for message in messages if (id := _id_in(message.body, output.job))}
        await workspace.queues.acknowledge(queue, list(ours))
        deleted.update(ours.values())
        empty_polls = 0 if messages else empty_polls + 1
    await _replace(workspace, name, output, output.changed(read=True))


async def jobs_with_unread_output(workspace: Workspace) -> set[str]:
    rows = map(OutputRow.load, (await workspace.ledger.rows(OUTPUT_QUEUES)).values())
    return {row.job for row in rows if not row.read}


async def _replace(workspace: Workspace, name: str, old: OutputRow | None, new: OutputRow) -> None:
    def change(row: OutputRow | None) -> OutputRow | None:
        return new if (row and row.job) == (old and old.job) else None

    await update(workspace.ledger, LedgerKey(OUTPUT_QUEUES, name), OutputRow, change)


def _id_in(body: str, job: str) -> str | None:
    try:
        tag = Tag.load(body)
    except DataError:  # Someone else's message.
        return None
    return tag.id if tag.job == job else None
