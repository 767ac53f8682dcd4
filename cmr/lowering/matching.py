"""Which stages of a new job may adopt the commits of which stages of an old one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cmr.execute.writing import WriteStage
from cmr.lowering.stages import Lowered
from cmr.protocol.fingerprints import Fingerprint, StageFingerprint
from cmr.words import listed_in_words

Fingerprints = Sequence[StageFingerprint | None]


class OldJob(NamedTuple):
    fingerprints: Fingerprints
    planned: Mapping[int, bool]
    """For each stage that has a plan, whether it has finished."""
    has_its_output: bool


class Match(NamedTuple):
    old: int | None = None
    finished: bool = False
    why: str = ""
    """What has changed: why it is redone or, if it is adopted all the same, in spite of what."""


def match_stages(
    stages: Sequence[Lowered], new: Fingerprints, old: OldJob, *, keep_done_tasks: bool
) -> list[Match]:
    """Functions may be random, so a stage is adopted only with the very stages that it read."""
    matches: list[Match] = []
    for number, (lowered, own) in enumerate(zip(stages, new, strict=True)):
        if own is None:
            matches.append(Match())
            continue
        reads, taken = [matches[n].old for n in own.reads], {match.old for match in matches}
        candidates = {
            n: theirs.own
            for n, theirs in enumerate(old.fingerprints)
            if theirs and n not in taken and list(theirs.reads) == reads
        }
        if redone := [n for n in own.reads if not matches[n].finished]:
            matches.append(Match(why=f"it follows stage {min(redone) + 1}"))
        elif not candidates:
            matches.append(Match(why="it is new"))
        else:
            former = _closest_old_stage(number, own.own, candidates)
            changes = own.own.changes_since(candidates[former])
            why = f"of a change to {listed_in_words(changes)}" if changes else ""
            kept = not changes or (keep_done_tasks and own.own.but_for_code(candidates[former]))
            matches.append(_adopting(lowered, former, old, why) if kept else Match(why=why))
    return matches


def takes_output(lowered: Lowered) -> bool:
    return _adoption(lowered) == "exclusive"


def _closest_old_stage(number: int, own: Fingerprint, candidates: Mapping[int, Fingerprint]) -> int:
    """One that is the same, or else has the same steps, or else the same number."""

    def distance(n: int) -> tuple[bool, ...]:
        return bool(own.changes_since(candidates[n])), own.steps != candidates[n].steps, n != number

    return min(candidates, key=distance)


def _adopting(lowered: Lowered, former: int, old: OldJob, why: str) -> Match:
    if former not in old.planned:
        return Match(why="it had not begun")
    if _adoption(lowered) == "never" or (takes_output(lowered) and not old.has_its_output):
        return Match(why="what it wrote cannot be used again")
    return Match(former, old.planned[former], why)


def _adoption(lowered: Lowered) -> str:
    return lowered.program.writer.adoption if isinstance(lowered.program, WriteStage) else "shared"
