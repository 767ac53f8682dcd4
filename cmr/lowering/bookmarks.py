"""The stages that move a job's bookmark: a claim before any commit, and the move after them all."""

from functools import partial

from cmr.connectors.bookmarks import BookmarkMove
from cmr.errors import UsageError
from cmr.execute.writing import FinalStage
from cmr.lowering.stages import Stages
from cmr.plan.limits import mark_limits
from cmr.plan.nodes import Scan
from cmr.plan.rewriting import Plan, inputs_first


def require_whole_scans(plan: Plan) -> None:
    """Before any checkpoint is restored, since that would hide a `head`."""
    for scan in inputs_first(mark_limits(plan)):
        if (
            isinstance(scan, Scan)
            and scan.reader.bookmark
            and not (scan.whole or scan.reader.gives_no_rows)
        ):
            raise UsageError(
                f"head would leave some of the files unread that the bookmark "
                f"{scan.reader.bookmark} is to move past. Leave one or the other out."
            )


def add_claims(stages: Stages) -> None:
    job = stages.job
    moving = [b for _, b in sorted(job.bookmarks.items()) if b.unmarked and job.moves_bookmarks]
    if moving and job.fetched:
        raise UsageError(
            "A bookmark moves with a commit, and workers on AWS cannot make one in a local folder. "
            "Write to S3."
        )
    for bookmark in moving:
        name, marks_url = bookmark.name, job.attach(partial(bookmark.new_marks, job.access.store))
        move, line = BookmarkMove(name, bookmark.since, marks_url), f"claim the bookmark {name}"
        stages.claims.append(
            stages.add("claim", FinalStage(move.claim), None, line, publishes=True)
        )
        stages.finishes[name] = partial(
            stages.add_last, FinalStage(move.finish), f"move the bookmark {name}"
        )
