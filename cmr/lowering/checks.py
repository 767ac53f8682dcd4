"""The stage that finds a source's damaged files, which all of its scans share."""

from functools import partial

from cmr.connectors.damaged_files import VERB, FindDamage, tell_of_damage
from cmr.connectors.files import FileReader
from cmr.connectors.interfaces import Reader
from cmr.lowering.stages import Load, Stages
from cmr.plan.nodes import Node


def check_for_damage(source: Node, reader: Reader, load: Load, stages: Stages) -> set[int]:
    """What must have finished before a prepared reader can tell which files it has."""
    if not (isinstance(reader, FileReader) and reader.skips_damaged):
        return set()
    if not (stages.checks or stages.job.settings.detach):  # A detached run has nobody to tell.
        stages.job.after_success.append(partial(tell_of_damage, stages.job))
    if source not in stages.checks:
        line = f"find the damaged files among the {reader}"
        stages.checks[source] = stages.add(VERB, FindDamage(reader), None, line, load=load)
    reader.check_stage = stages.checks[source]
    return {reader.check_stage}
