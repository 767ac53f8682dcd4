"""Which of the Delta protocol's features we honour. Any other is refused by name."""

from collections.abc import Iterator

from deltalake import DeltaTable

from cmr.errors import UsageError
from cmr.lake.delta.schema import Json, notes_in
from cmr.lake.failures import unsupported
from cmr.lake.tables import Mode

_FOR_BOTH = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    "variantType",  # A column of that type is refused.
}
_READABLE = {*_FOR_BOTH, "typeWidening", "typeWidening-preview"}
_WRITABLE = {
    *_FOR_BOTH,
    *("appendOnly", "invariants", "checkConstraints", "generatedColumns"),  # Checked where in use.
    *("changeDataFeed", "domainMetadata", "inCommitTimestamp"),  # Whole files need no change data.
}
_COLUMN_RULES = {
    "delta.invariants": "an invariant on",
    "delta.generationExpression": "the generated column",
    "delta.identity.start": "the identity column",
    "__CHAR_VARCHAR_TYPE_STRING": "a limit to the length of",
}
_CONSTRAINT = "delta.constraints."
_WITH_IDENTITY_COLUMNS = 6


def require_readable(table: DeltaTable, title: object) -> None:
    if unknown := sorted(set(table.protocol().reader_features or ()) - _READABLE):
        raise unsupported(title, f"the table feature {unknown[0]}")


def require_writable(table: DeltaTable, schema: Json, mode: Mode, title: object) -> None:
    if feature := next(_unhonoured(table, schema), None):
        raise unsupported(title, feature, "write to")
    append_only = table.metadata().configuration.get("delta.appendOnly", "").lower() == "true"
    if append_only and mode != "append":
        raise UsageError(f"Cannot replace rows of {title}: it has delta.appendOnly set.")


def _unhonoured(table: DeltaTable, schema: Json) -> Iterator[str]:
    for key in table.metadata().configuration:
        if key.startswith(_CONSTRAINT):
            yield f"the CHECK constraint {key.removeprefix(_CONSTRAINT)!r}"
    for name, notes in notes_in(schema):
        yield from (f"{rule} {name!r}" for key, rule in _COLUMN_RULES.items() if key in notes)
    protocol = table.protocol()
    if protocol.min_writer_version == _WITH_IDENTITY_COLUMNS:
        yield "the table feature identityColumns"
    for feature in sorted(set(protocol.writer_features or ()) - _WRITABLE):
        yield f"the table feature {feature}"
