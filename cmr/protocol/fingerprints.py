"""What is stored so that a later run can tell whether earlier work still holds, and if not, why."""

from cmr.services.records import Model, VersionedModel


class Fingerprint(Model):
    """Digests of all that decides some rows. Line numbers, comments and job ids are not in it."""

    engine: str
    steps: str
    inputs: dict[str, str]
    code: dict[str, str]
    """Like `inputs`, by what a user would call each thing."""
    max_bad_records: int

    def changes_since(self, old: "Fingerprint") -> list[str]:
        """The likeliest causes. Some changes bring others with them, which would only confuse."""
        if self.engine != old.engine:
            return [f"the engine, which was {old.engine}"]
        if self.max_bad_records < old.max_bad_records:
            return ["max_bad_records"]
        inputs, code = _differing(self.inputs, old.inputs), _differing(self.code, old.code)
        if self.steps != old.steps and not inputs:
            return ["its steps"]
        rewritten = {what.removeprefix(CODE_OF) for what in code if what.startswith(CODE_OF)}
        return inputs + [what for what in code if what.removeprefix(USED_BY) not in rewritten]

    def but_for_code(self, old: "Fingerprint") -> bool:
        return not self.changed(code=old.code).changes_since(old)


CODE_OF, USED_BY = "the code of ", "a value or a function used by "


class StageFingerprint(Model):
    own: Fingerprint
    reads: tuple[int, ...]
    """The stages that its program names, in order, and then its parents."""


class JobFingerprints(VersionedModel):
    stages: list[StageFingerprint | None]
    """`None` for one that publishes."""
    slots: int
    """How many it was planned for."""
    outputs: tuple[str, ...]
    earlier: tuple[str, ...]
    """The jobs with outputs that its script had run before it."""


def _differing(new: dict[str, str], old: dict[str, str]) -> list[str]:
    changed = [what for what, digest in new.items() if old.get(what) != digest]
    return changed or [what for what in old if what not in new]
