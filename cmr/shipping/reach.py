"""How much of the user's code and surroundings some functions can reach.

It goes by names alone. Whatever has a name that reached code mentions is reached too. That takes in
too much and never too little, unless code makes up names as it runs: then everything counts.
"""

import io
import os
import re
import sys
import zipfile
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Self

from cmr.protocol.records import Environment
from cmr.settings import Settings
from cmr.shipping.digests import digest
from cmr.shipping.mentions import ANYTHING, Mentions, Statement, statements_of
from cmr.shipping.module_globals import Changes, changed_globals
from cmr.shipping.modules import describe_environment, local_modules, versions_of
from cmr.shipping.variables import SHORTEST_SECRET, stretched

_FINDS_MODULES = {"__import__", "import_module", "iter_modules", "run_module", "exec()", ANYTHING}
_FINDS_NAMES = {"getattr()", "attrgetter", "getmembers", "globals()", "vars()", "__dict__"}
_READS_VARIABLES = {"environ", "getenv", "expandvars"}
_READS_ARGUMENTS = {"argv", "parse_args", "parse_known_args"}
_SECRET = re.compile("(KEY|KEY_ID|TOKEN|SECRET|PASSWORD|CREDENTIALS)$", re.IGNORECASE)
_SHORTEST_CREDENTIAL = 16


@dataclass
class Code:
    """What a job takes with it besides its functions, as it was when the job was submitted."""

    environment: Environment
    archive: bytes | None
    changes: Changes
    globals: dict[str, dict[str, object]]
    variables: dict[str, str]
    given_variables: Sequence[str]

    @classmethod
    def now(cls, sources: Iterable[str], settings: Settings) -> Self:
        described = describe_environment(sources, settings.include)
        held = {name: dict(vars(sys.modules[name])) for name in local_modules()}
        return cls(*described, changed_globals(), held, dict(os.environ), settings.env)

    def reached(self, mentions: Mentions) -> dict[str, str]:
        """A digest of each thing that the code it has seen can reach, by what that is called."""
        words, used = set[str](), mentions.words  # `used` leaves out what only an import needs.
        imported, texts, values = set[str](), dict[str, list[str]](), dict[str, str]()
        while True:
            known = len(words), len(used), len(imported)
            words |= used
            for name, statements in self._modules.items():
                last = name.rpartition(".")[2]
                if last in words or last in imported or words & _FINDS_MODULES:
                    counted = [each for each in statements if _counts(each, words)]
                    texts[name] = [each.text for each in counted]
                    imported.update(name.split("."), *(each.imports for each in statements))
                    words.update(*(each.mentions for each in counted))
                    used.update(*(each.mentions_when_called for each in counted))
                    values |= self._values(name, mentions, values)
            if known == (len(words), len(used), len(imported)):
                break
        parts = {f"the module {name}": some for name, some in texts.items() if some}
        return {w: digest([v]) for w, v in [*parts.items(), *self._surroundings(words)]} | values

    def _values(self, module: str, mentions: Mentions, known: Container[str]) -> dict[str, str]:
        """A global may have been read from a file on import, or filled in by another module."""
        held = self.globals.get(module, {})
        wanted = {name: held[name] for name in sorted(held.keys() & mentions.words)}
        wanted |= {name: value for (of, name), value in self.changes.items() if of == module}
        found = {}
        for name, value in wanted.items():
            what = f"the value of {module}.{name}"
            if not (what in known or name.startswith("__") or _stands_for_itself(value, name)):
                found[what] = ""
                with suppress(Exception):  # It is a connection or the like.
                    is_secret = isinstance(value, str) and value in self._secrets
                    found[what] = (
                        "" if is_secret else mentions.short(self._stretched_if_secret(value))
                    )
        return found

    def _stretched_if_secret(self, value: object) -> object:
        """Digests are stored, and a quick one would let a reader guess a value of `env`."""
        for name in self.given_variables if isinstance(value, str) else ():
            given, text = self.variables.get(name, ""), str(value)
            if given == text or (len(given) >= SHORTEST_SECRET and given in text):
                return stretched(name, text)
        return value

    def _surroundings(self, words: set[str]) -> Iterator[tuple[str, object]]:
        for module in self.environment.imports:
            if module in words or words & _FINDS_MODULES:
                yield f"the version of {module}", versions_of(module)
        named = self.variables.keys() & words if words & _READS_VARIABLES else ()
        for name in sorted({*named, *self.given_variables}):
            if not _is_secret(name, value := self.variables.get(name, "")):
                yield f"the variable {name}", self._stretched_if_secret(value)
        if words & _READS_ARGUMENTS:
            yield "the script's arguments", sys.argv[1:]
        for path, data in self._files.items():
            if not path.endswith(".py"):
                yield f"the included file {path}", data

    @cached_property
    def _secrets(self) -> set[str]:
        return {value for name, value in self.variables.items() if _is_secret(name, value)}

    @cached_property
    def _files(self) -> dict[str, bytes]:
        if not self.archive:
            return {}
        with zipfile.ZipFile(io.BytesIO(self.archive)) as files:
            names = reversed(files.namelist())  # The first on the import path wins.
            return {name.partition("/")[2]: files.read(name) for name in names}

    @cached_property
    def _modules(self) -> dict[str, list[Statement]]:
        sources = {
            path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): source
            for path, source in sorted(self._files.items())
            if path.endswith(".py")
        }
        # One that the script has not imported may be run as a program.
        return {name: statements_of(text, name in self.globals) for name, text in sources.items()}


def _counts(statement: Statement, words: set[str]) -> bool:
    binds = statement.binds
    return binds is None or bool(words & binds or words & (_FINDS_NAMES | _FINDS_MODULES))


def _stands_for_itself(value: object, name: str) -> bool:
    """A module, or what a `def` or a `class` has made: the source says all of it."""
    return isinstance(value, ModuleType) or getattr(value, "__qualname__", None) == name


def _is_secret(name: str, value: str) -> bool:
    """Credentials are left out of fingerprints, since renewing one changes no result."""
    return bool(_SECRET.search(name)) and len(value) >= _SHORTEST_CREDENTIAL
