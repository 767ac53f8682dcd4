"""What a script has changed in its own modules, which a fresh import on a worker would not have.

Not every global travels, since many belong to their host: a path, a connection, a device.
"""

import ast
import io
import pickle
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from cmr.shipping.capture import Captured, after_each_load
from cmr.shipping.modules import local_modules, main_script

Changes = dict[tuple[str, str], Captured[Any]]
"""By module and name."""

_LARGEST_UNASKED_BYTES = 16 << 20


def changed_globals() -> Changes:
    modules = {name: sys.modules[name] for name in local_modules()}
    changes: Changes = {}
    for name, module in modules.items():
        for key, initial in _literals(_source(module)).items():
            value = vars(module).get(key, initial)
            # One that cannot travel is most likely a cache, which each process fills for itself.
            with suppress(Exception):
                if type(value) is not type(initial) or value != initial:
                    changes[name, key] = Captured(value, into=_Bounded())
    for name, key in _assigned_by_script(modules):
        changes[name, key] = Captured(vars(modules[name])[key], f"{name}.{key}")
    return changes


def adopt(data: bytes) -> None:
    """In a task process. Loading a function imports its modules, so this waits for each load."""
    changes: Changes = pickle.loads(data)

    def apply() -> None:
        for (name, key), captured in changes.items():
            variables, value = vars(import_module(name)), captured.copy()
            old: Any = variables.get(key)
            if type(value) is type(old) and type(old) in (dict, list, set):
                old.clear()  # In place, as other modules may have imported it by name.
                (old.extend if isinstance(old, list) else old.update)(value)
            else:
                variables[key] = value

    after_each_load.append(apply)


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_UNASKED_BYTES:
            raise OverflowError
        return super().write(data)


def _source(module: ModuleType) -> bytes:
    file = Path(module.__file__ or "")
    with suppress(OSError):
        return file.read_bytes() if file.suffix == ".py" else b""
    return b""


@lru_cache(maxsize=1024)
def _literals(source: bytes) -> dict[str, object]:
    """The globals that an import binds just once, to a literal."""
    literals = {}
    with suppress(SyntaxError, ValueError):
        tree = ast.parse(source)
        bound = Counter(node.id for node in _stores(tree, in_functions=False) if _is_name(node))
        for statement in tree.body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    with suppress(ValueError, TypeError):
                        if value and bound[name] == 1 and not name.startswith("__"):
                            literals[name] = ast.literal_eval(value)
    return literals


def _assigned_by_script(modules: dict[str, ModuleType]) -> Iterator[tuple[str, str]]:
    """As in `config.RATE = 2`, `config.LIMITS["a"] = 2`, or `settings.rate = 2`."""
    script, held = main_script(), vars(sys.modules["__main__"])
    for root, *attributes in _targets(script.read_bytes()) if script and modules else ():
        holder, key = held.get(root, modules.get(root)), root
        owners = list(modules.values())  # Of a name that the script has imported from one.
        while isinstance(holder, ModuleType) and attributes:
            owners, key = [holder], attributes.pop(0)
            holder = vars(holder).get(key)
        for owner in owners:
            there = owner.__name__ in modules and key in vars(owner)
            if there and vars(owner)[key] is holder and not isinstance(holder, ModuleType):
                yield owner.__name__, key


@lru_cache(maxsize=1)
def _targets(source: bytes) -> list[tuple[str, ...]]:
    """The dotted names whose attributes or items are assigned."""
    found = []
    with suppress(SyntaxError, ValueError):
        for node in _stores(ast.parse(source), in_functions=True):
            dotted = ast.unparse(node).partition("[")[0].split(".")
            if not _is_name(node) and all(map(str.isidentifier, dotted)):
                found.append(tuple(dotted))
    return found


def _stores(node: ast.AST, *, in_functions: bool) -> Iterator[Any]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Name | ast.Attribute | ast.Subscript):
            if isinstance(child.ctx, ast.Store):
                yield child
        elif in_functions or not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _stores(child, in_functions=in_functions)


def _is_name(node: ast.AST) -> bool:
    return isinstance(node, ast.Name)
