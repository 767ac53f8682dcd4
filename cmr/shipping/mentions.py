"""The names that code mentions: compiled, among captured values, or in a module's statements."""

import ast
import dis
import re
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from cmr.shipping.digests import Digester
from cmr.shipping.modules import is_local

_BUILTINS = {"eval", "exec", "getattr", "globals", "vars"}
"""They are mentioned as `eval()`, since a model's method of that name finds nothing."""
ANYTHING = "eval()"
_LOADS_OF_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")
_LONGEST_NAME = 200
_MOST_NAMES_IN_A_LIST = 100
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Mentions(Digester):
    """It also gathers the names by which what it digests could reach other code."""

    def __init__(self) -> None:
        super().__init__()
        self.words: set[str] = set()

    def of(self, value: Any) -> bytes:
        if isinstance(value, CodeType):
            self.words.update(_words_of_code(value))
            return Digester().of(value)
        few = type(value) in (list, tuple) and len(value) <= _MOST_NAMES_IN_A_LIST
        for text in value if few else [value]:
            if type(text) is str:
                self.words.update(words_in(text))
        return super().of(value)


class Statement(NamedTuple):
    text: str
    mentions: frozenset[str]
    mentions_when_called: frozenset[str]
    binds: frozenset[str] | None
    """`None` if it may do more than that, and so always counts."""
    imports: frozenset[str]


def words_in(text: str) -> list[str]:
    return re.findall(r"\w+", text) if len(text) <= _LONGEST_NAME else []


def _words_of_code(code: CodeType) -> Iterator[str]:
    """A library's code can reach the user's only through what it is given."""
    if is_local(code.co_filename):
        for instruction in dis.get_instructions(code):
            if instruction.opname in _LOADS_OF_GLOBALS and instruction.argval in _BUILTINS:
                yield f"{instruction.argval}()"
        for constant in (*code.co_names, *code.co_consts):
            for each in constant if isinstance(constant, tuple | frozenset) else [constant]:
                yield from words_in(each) if isinstance(each, str) else ()
                yield from _words_of_code(each) if isinstance(each, CodeType) else ()


@lru_cache(maxsize=1024)
def statements_of(source: bytes, imported: bool) -> list[Statement]:
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):
        return [Statement(source.hex(), frozenset([ANYTHING]), frozenset(), None, frozenset())]
    return [
        Statement(
            ast.dump(node),
            frozenset(_mentions(node)),
            _when_called(node),
            _binds(node),
            _imports(node),
        )
        for node in body
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
        and not (imported and _is_for_a_program(node))
    ]


def _is_for_a_program(statement: ast.stmt) -> bool:
    guarded = isinstance(statement, ast.If) and not statement.orelse
    return guarded and ast.unparse(statement).startswith("if __name__ == '__main__':")


def _when_called(statement: ast.stmt) -> frozenset[str]:
    functions = (node for node in ast.walk(statement) if isinstance(node, _FUNCTIONS))
    return frozenset(word for function in functions for word in _mentions(function))


def _mentions(statement: ast.AST) -> Iterator[str]:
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
        case ast.ImportFrom(module, names):
            return frozenset([*(module or "").split("."), *(alias.name for alias in names)])
    return frozenset()


def _binds(statement: ast.stmt) -> frozenset[str] | None:
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() if not statement.decorator_list:
            names = [statement.name]
        case ast.ClassDef(name, [], [], _, decorators):
            if not all("dataclass" in ast.unparse(decorator) for decorator in decorators):
                return None
            names = [name]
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
