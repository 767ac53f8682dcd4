"""What a user has stated of how a file's bytes stand for text. An encoding is never guessed."""

import codecs
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cmr.errors import DataError, UsageError
from cmr.formats.compression import check_compression

_ONE_BYTE = re.compile(r"ascii|iso8859-\d+|cp125\d|cp437|cp85\d|koi8-.|mac-roman")


@dataclass(frozen=True)
class Encoding:
    name: str = "utf-8"
    errors: str = "strict"
    compression: str | None = None

    @classmethod
    def checked(
        cls, name: str, errors: str = "strict", compression: str | None = None
    ) -> "Encoding":
        check_compression(compression)
        try:
            "".encode(name)
            codecs.lookup_error(errors)
        except (LookupError, TypeError) as error:
            raise UsageError(f"encoding={name!r}, errors={errors!r}: {error}.") from None
        return cls(codecs.lookup(name).name.removesuffix("-sig"), errors, compression)

    @property
    def splittable(self) -> bool:
        """Whether a byte that looks like ASCII always is, so that reading can start anywhere."""
        return self.name == "utf-8" or bool(_ONE_BYTE.fullmatch(self.name))

    @property
    def of_blocks(self) -> str:
        """The others are turned into UTF-8 before they are cut into lines."""
        return self.name if self.splittable else "utf-8"

    def as_utf8(self, block: bytes) -> bytes | None:
        """`None` if it cannot be decoded."""
        if block.isascii():
            return block
        try:
            text = block.decode(self.of_blocks)
        except UnicodeDecodeError:
            return None
        return block if self.of_blocks == "utf-8" else text.encode()

    def transcoded(self, pieces: Iterable[bytes], path: str) -> Iterator[bytes]:
        try:
            for text in codecs.iterdecode(pieces, self.name, self.errors):
                yield text.encode(errors=self.errors)
        except UnicodeError as error:
            raise self.refusal(f"{path} ({error})") from None

    def refusal(self, subject: str) -> DataError:
        return DataError(
            f"{subject} is not {self.name} text. If the file has another encoding, "
            "pass encoding=, such as 'cp1252' or 'utf-16'."
        )
