"""The base of everything that is stored or sent, and of the ledger rows that hold it."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from cmr.errors import DataError
from cmr.services.interfaces import Ledger, LedgerKey


class Model(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        defer_build=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
        # An alias is a field's name in the stored format, which cannot change.
        serialize_by_alias=True,
        validate_by_name=True,
    )

    def changed(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


class VersionedModel(Model):
    """A model that stands alone as JSON, and so says which format it is in."""

    format: int = 1

    @field_validator("format")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version > cls.model_fields["format"].default:
            raise ValueError(f"a newer cmr wrote it, in format {version}. Upgrade this one")
        return version

    def dump(self) -> str:
        return self.model_dump_json()

    @classmethod
    def load(cls, text: str | bytes) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            problem = error.errors()[0]
            raise DataError(
                f"Cannot read a stored {cls.__name__} {list(problem['loc'])}: {problem['msg']}."
            ) from None


R = TypeVar("R", bound=VersionedModel)


async def read(ledger: Ledger, key: LedgerKey, kind: type[R]) -> R | None:
    (text,) = await ledger.get([key])
    return None if text is None else kind.load(text)


async def update(
    ledger: Ledger, key: LedgerKey, kind: type[R], change: Callable[[R | None], R | None]
) -> R | None:
    """Change a row by compare-and-set, and return it as it then stands.

    `change` returns `None` to leave the row alone. After a lost reply it is shown its own
    earlier result, so it must recognise that.
    """
    while True:
        (text,) = await ledger.get([key])
        old = None if text is None else kind.load(text)
        new = change(old)
        if new is None or new == old:
            return old
        if await ledger.swap(key, text, new.dump()):
            return new


async def update_from(
    ledger: Ledger,
    key: LedgerKey,
    kind: type[R],
    change: Callable[[R | None], R | None],
    likely: R | None,
) -> R | None:
    """As `update`, but with no read if the row is as `likely` says. `None` says that it is new."""
    new, text = change(likely), None if likely is None else likely.dump()
    if new is not None and new != likely and await ledger.swap(key, text, new.dump()):
        return new
    return await update(ledger, key, kind, change)
