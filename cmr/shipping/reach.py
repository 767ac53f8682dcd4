"""How much of the user's code and surroundings some functions can reach.

It goes by names alone. Whatever has a name that reached code mentions is reached too. That takes in
too much and never too little, unless code makes up names as it runs: then everything counts.
"""

import ast
import dis
import io
import os
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from types import CodeType
from typing import NamedTuple, Self

from cmr.protocol.records import Environment
from cmr.settings import Settings
from cmr.shipping.digests import digest
from cmr.shipping.module_globals import Changes, changed_globals
from cmr.shipping.modules import describe_environment, is_local, local_modules

_BUILTINS = {"eval", "exec", "getattr", "globals", "vars"}
"""They are mentioned as `eval()`, since a model's method of that name finds nothing."""
ANYTHING = "eval()"
_FINDS_MODULES = {"__import__", "import_module", "iter_modules", "run_module", "exec()", ANYTHING}
_FINDS_NAMES = {"getattr()", "attrgetter", "getmembers", "globals()", "vars()", "__dict__"}
_READS_VARIABLES = {"environ", "getenv", "expandvars"}
_READS_ARGUMENTS = {"argv", "parse_args", "parse_known_args"}
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
"""One that has been renewed changes no result."""
_LOADS_OF_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")
_LONGEST_NAME = 200


class _Statement(NamedTuple):
    text: str
    mentions: frozenset[str]
    binds: frozenset[str] | None
    """`None` if it may do more than that, and so always counts."""
    imports: frozenset[str]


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

    def reached(self, words: Iterable[str]) -> dict[str, str]:
        """A digest of each thing that code with those words can reach, by what it is called."""
        words, imported, counted = set(words), set[str](), dict[str, list[_Statement]]()
        known = -1
        while known < (known := len(words) + len(imported)):
            for name, statements in self._modules.items():
                last = name.rpartition(".")[2]
                if last in words or last in imported or words & _FINDS_MODULES:
                    counted[name] = [each for each in statements if _counts(each, words)]
                    imported.update(name.split("."), *(each.imports for each in statements))
                    words.update(*(each.mentions for each in counted[name]))
        return {what: digest([value]) for what, value in self._parts(counted, words)}

    def _parts(
        self, counted: dict[str, list[_Statement]], words: set[str]
    ) -> Iterator[tuple[str, object]]:
        for name, statements in counted.items():
            # A global may have been read from a file as its module was imported.
            held = self.globals.get(name, {})
            plain = {key: held[key] for key in sorted(held.keys() & words) if _is_plain(key, held)}
            changed = {k: v for (of, k), v in sorted(self.changes.items()) if of == name}
            if statements or plain or changed:
                yield f"the module {name}", ([each.text for each in statements], plain, changed)
        for module in self.environment.imports:
            if module in words or words & _FINDS_MODULES:
                yield f"the version of {module}", _versions(module)
        named = self.variables.keys() & words if words & _READS_VARIABLES else ()
        for name in sorted({*named, *self.given_variables}):
            if not _SECRET.search(name):
                yield f"the variable {name}", self.variables.get(name)
        if words & _READS_ARGUMENTS:
            yield "the script's arguments", sys.argv[1:]
        for path, data in self._files.items():
            if not path.endswith(".py"):
                yield f"the included file {path}", data

    @cached_property
    def _files(self) -> dict[str, bytes]:
        if not self.archive:
            return {}
        with zipfile.ZipFile(io.BytesIO(self.archive)) as files:
            names = reversed(files.namelist())  # The first on the import path wins.
            return {name.partition("/")[2]: files.read(name) for name in names}

    @cached_property
    def _modules(self) -> dict[str, list[_Statement]]:
        return {
            path[: -len(".py")].removesuffix("/__init__").replace("/", "."): _statements(source)
            for path, source in sorted(self._files.items())
            if path.endswith(".py")
        }


def words_in(text: str) -> list[str]:
    return re.findall(r"\w+", text) if len(text) <= _LONGEST_NAME else []


def words_of_code(code: CodeType) -> Iterator[str]:
    """A library's code can reach the user's only through what it is given."""
    if is_local(code.co_filename):
        for instruction in dis.get_instructions(code):
            if instruction.opname in _LOADS_OF_GLOBALS and instruction.argval in _BUILTINS:
                yield f"{instruction.argval}()"
        for constant in (*code.co_names, *code.co_consts):
            for each in constant if isinstance(constant, tuple | frozenset) else [constant]:
                yield from words_in(each) if isinstance(each, str) else ()
                yield from words_of_code(each) if isinstance(each, CodeType) else ()


def _counts(statement: _Statement, words: set[str]) -> bool:
    binds = statement.binds
    return binds is None or bool(words & binds or words & (_FINDS_NAMES | _FINDS_MODULES))


def _is_plain(name: str, held: dict[str, object]) -> bool:
    plain = type(held[name]) in (str, bytes, int, float, bool)
    return plain and not (name.startswith("__") or _SECRET.search(name))


@lru_cache(maxsize=1024)
def _statements(source: bytes) -> list[_Statement]:
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):
        return [_Statement(source.hex(), frozenset([ANYTHING]), None, frozenset())]
    return [
        _Statement(ast.dump(node), frozenset(_mentions(node)), _binds(node), _imports(node))
        for node in body
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
    ]


def _mentions(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        match node:
            case ast.Name(word) if word in _BUILTINS:
                yield f"{word}()"
            case ast.Name(word, ast.Load() | ast.Del()) | ast.Attribute(_, word):
                yield word
            case ast.AugAssign(ast.Name(word)):
                yield word
            case ast.alias(text) | ast.ImportFrom(str(text)) | ast.Constant(str(text)):
                yield from words_in(text)


def _imports(statement: ast.stmt) -> frozenset[str]:
    """A module that is imported runs, even if nothing of it is used."""
    match statement:
        case ast.Import(names):
            return frozenset(word for alias in names for word in alias.name.split("."))
        case ast.ImportFrom(module, names) if not module:
            return frozenset(alias.name for alias in names)
        case ast.ImportFrom(str(module)):
            return frozenset(module.split("."))
    return frozenset()


def _binds(statement: ast.stmt) -> frozenset[str] | None:
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() if not statement.decorator_list:
            names = [statement.name]
        case ast.Import(aliases) | ast.ImportFrom(_, aliases):
            names = [alias.asname or alias.name.partition(".")[0] for alias in aliases]
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
            if value and any(isinstance(node, ast.Call) for node in ast.walk(value)):
                return None
            names = [name]
        case _:
            return None
    future = isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
    return (
        None if future or any(n == "*" or n.startswith("__") for n in names) else frozenset(names)
    )


@cache
def _versions(module: str) -> list[str]:
    from importlib import metadata

    try:
        return [metadata.version(module)]
    except metadata.PackageNotFoundError:  # To find a package of another name is slow.
        return sorted(map(metadata.version, metadata.packages_distributions().get(module, ())))
