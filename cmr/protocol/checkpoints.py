"""Checkpoints. A row names the stage whose chunks are kept, and gc then spares its job."""

from cmr.protocol import jobs, names
from cmr.protocol.fingerprints import Fingerprint
from cmr.protocol.view import JobView
from cmr.services.interfaces import LedgerKey
from cmr.services.records import VersionedModel, read, update
from cmr.services.workspace import Workspace


class CheckpointRow(VersionedModel):
    job: str
    stage: int
    fingerprint: Fingerprint


async def finished(workspace: Workspace, name: str) -> CheckpointRow | None:
    """The row is written when its job starts, and counts once its stage has finished."""
    row = await read(workspace.ledger, LedgerKey(names.CHECKPOINTS, name), CheckpointRow)
    return row if row and await is_whole(workspace, row) else None


async def is_whole(workspace: Workspace, row: CheckpointRow) -> bool:
    job = await jobs.find(workspace, row.job)
    if job is None or job.expired:
        return False
    return await (await JobView.open(workspace, row.job)).all_finished([row.stage])


async def put(workspace: Workspace, name: str, row: CheckpointRow) -> None:
    await update(workspace.ledger, LedgerKey(names.CHECKPOINTS, name), CheckpointRow, lambda _: row)


async def by_name(workspace: Workspace) -> dict[str, CheckpointRow]:
    texts = await workspace.ledger.rows(names.CHECKPOINTS)
    return {name: CheckpointRow.load(text) for name, text in texts.items()}


async def forget(workspace: Workspace, name: str) -> None:
    await workspace.ledger.delete([LedgerKey(names.CHECKPOINTS, name)])
