"""Taking a fingerprint: of a plan, or of a stage's program."""

from collections.abc import Iterable, Mapping
from typing import Any

from cmr.connectors.interfaces import Reader
from cmr.connectors.submission import Submission
from cmr.plan.nodes import Node, Read, Scan
from cmr.plan.rewriting import inputs_first
from cmr.protocol.fingerprints import CODE_OF, USED_BY, Fingerprint
from cmr.protocol.records import StageNumber
from cmr.shipping.capture import Captured
from cmr.shipping.digests import Digester, Pickled, digest, unpickled
from cmr.shipping.mentions import ANYTHING, Mentions, words_in
from cmr.shipping.reach import Code
from cmr.task.sizing import Sizing


class Walk(Digester):
    """It digests some steps, and sets aside the functions, inputs and stages that they name."""

    def __init__(self, job: Submission, scans: Mapping[int, Scan] | None = None) -> None:
        """`scans` go by the ids of their prepared readers."""
        super().__init__()
        self._job, self._scans = job, scans or {}
        self.functions: list[Captured[Any]] = []
        self.stages: list[int] = []
        self._inputs: dict[str, str] = {}
        self.declared_inputs: list[str] = []
        self.versions: list[str] = []

    @property
    def sources(self) -> list[str]:
        return [text for function in self.functions for text in function.sources.values()]

    def fingerprint(self, steps: str, code: Code) -> Fingerprint:
        reader, parts = Mentions(), dict[str, str]()
        for function in self.functions:
            try:
                value = unpickled(function.data)
            except Exception:  # It loads only on a worker, so what it reaches is unknown.
                value = Pickled(function.data)
                reader.words.add(ANYTHING)
            _add(parts, CODE_OF + function.name, digest([getattr(value, "__code__", None)]))
            _add(parts, USED_BY + function.name, reader.short([value, function.tokens]))
        # A record may be of a class from the user's own module.
        local = (name for found in self.imported if found[0] in code.globals for name in found)
        reader.words.update(*map(words_in, local))
        return Fingerprint(
            engine=f"cmr {code.environment.engine} on Python {code.environment.python}",
            steps=steps,
            inputs=self._inputs,
            code=parts | (code.reached(reader) if reader.words else {}),
            max_bad_records=self._job.settings.max_bad_records,
        )

    def parts(self, value: Any) -> Any:
        if isinstance(value, Captured):
            self.functions.append(value)
            return [len(self.functions)]
        if isinstance(value, StageNumber):  # Its number changes when an earlier stage is added.
            self.stages.append(int(value))
            return [len(self.stages)]
        if isinstance(value, Read):
            reader = self._job.readers[value]
            self.declared_inputs.append(self.short(value.arguments))
            self.versions.append(self.short(reader.version()))
            found = self.declared_inputs[-1] + self.versions[-1]
            _add(self._inputs, f"the input ({reader})", digest([len(self.versions), found]))
            return [value.reader, len(self.versions)]
        if isinstance(value, Reader):
            scan = self._scans[id(value)]
            return [scan.declared, scan.parameters[1:], value.split_count == 1]
        return [] if isinstance(value, Sizing) else super().parts(value)


def _add(parts: dict[str, str], name: str, value: str) -> None:
    """Several may have one name, as lambdas do."""
    parts[name] = digest([parts[name], value]) if name in parts else value


def walk_plan(roots: Iterable[Node], job: Submission) -> tuple[Walk, str]:
    """For a plan as it was declared, once the job has opened its sources. Also gives its steps."""
    places, walk = {node: place for place, node in enumerate(inputs_first(roots))}, Walk(job)
    return walk, walk.short(
        [
            (node if isinstance(node, Read) else node.parameters, [places[i] for i in node.inputs])
            for node in places
        ]
    )
