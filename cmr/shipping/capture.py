"""Freezing a user's function, with the values that it closes over, when its step is declared."""

import functools
import gc
import inspect
import io
import linecache
import marshal
import os
import pickle
import sys
import threading
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from cmr.errors import UsageError
from cmr.shipping.deferred import Pickler, pickled, signature_of
from cmr.shipping.digests import Pickled
from cmr.shipping.generators import generator_of, global_generators

T = TypeVar("T")

# A class from a script or a notebook cannot be imported by name. It travels once, with a
# function, under a token. Each of its instances then names the token, not the whole class.
_tokens: WeakKeyDictionary[type, str] = WeakKeyDictionary()
_classes: WeakValueDictionary[str, type] = WeakValueDictionary()
_carriers: dict[str, "Captured[Any]"] = {}
_counts_by_class_name: defaultdict[str, Iterator[int]] = defaultdict(count)

after_each_load: list[Callable[[], None]] = []
on_loading: list[Callable[[int], None]] = []
"""Each is given 1 when a `per_process` loader begins, and -1 when it ends."""
_LRU_CACHE: Any = type(functools.cache(len))
_ARGUMENTS = {
    "mapper": ("record",),
    "reducer": ("key", "values"),
    "combiner": ("values",),
    **{f"{verb}'s argument": ("record",) for verb in ("map", "flat_map", "filter")},
    "map_batches's argument": ("records",),
}


class Captured(Generic[T]):
    def __init__(self, value: T, name: str | None = None, into: io.BytesIO | None = None) -> None:
        self.name = name or str(getattr(value, "__name__", type(value).__name__))
        buffer = into or io.BytesIO()
        pickler = _Capturer(buffer)
        try:
            pickler.dump(value)
            pickler.dump(dict(pickler.classes))
        except Exception as error:
            raise UsageError(_why_not(self.name, value, error)) from None
        self.data = buffer.getvalue()
        self.tokens = list(pickler.classes)
        # Tracebacks quote these, and their imports say which modules to ship.
        self.sources = {
            file: sys.intern("".join(linecache.getlines(file))) for file in pickler.files
        }
        self._loaded: list[Any] = []

    @classmethod
    def of_pickle(cls, data: bytes, name: str) -> "Captured[Any]":
        """For a fingerprint of a function that another library has pickled."""
        captured = Captured[Any](None, name)
        captured.data = data
        return captured

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loaded": [], "_classes": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _carriers.update(dict.fromkeys(self.tokens, self))
        for file, source in self.sources.items():
            linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)

    def __cmr_digest__(self) -> object:
        return Pickled(self.data)

    def load(self) -> T:
        if not self._loaded:
            self._loaded = [self.copy()]
            for action in after_each_load:
                action()
        value: T = self._loaded[0]
        return value

    def copy(self) -> T:
        unpickler = pickle.Unpickler(io.BytesIO(self.data))
        value: T = unpickler.load()
        self._classes = unpickler.load()  # Held here, since the registers are weak.
        for token, kind in self._classes.items():
            _tokens[kind], _classes[token] = token, kind
        return value


Function = Captured[Callable[..., Any]]


def capture_function(function: T, role: str, *, may_await: bool = False) -> Captured[T]:
    if not callable(function):
        raise UsageError(f"{role} must be a function, not {type(function).__name__}.")
    if is_async(function) and not may_await:
        raise UsageError(f"{role} must be a plain function. Call asyncio.run inside it.")
    if role in _ARGUMENTS and isinstance(function, types.FunctionType):
        _check_arguments(function, role)
    return Captured(function)


def is_async(function: object) -> bool:
    each = (function, type(function).__call__)
    return any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in each)


def _check_arguments(function: types.FunctionType, role: str) -> None:
    signature = signature_of(function)
    try:
        signature.bind(*_ARGUMENTS[role])
    except TypeError:
        wanted, taken = ", ".join(_ARGUMENTS[role]), ", ".join(signature.parameters)
        raise UsageError(
            f"{role} must take ({wanted}), but {function.__name__} takes ({taken})."
        ) from None


def freeze(value: object) -> bytes:
    """A record or a value as it is now, for `pickle.loads` in any process of the job."""
    try:
        return pickle.dumps(value, 5)
    except (pickle.PicklingError, AttributeError, TypeError):
        return _freeze_with_tokens(value)


def _freeze_with_tokens(value: object) -> bytes:
    buffer = io.BytesIO()
    try:
        _Freezer(buffer, 5).dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(f"A {type(value).__name__} cannot be stored: {error}.") from None
    return buffer.getvalue()


def freeze_all(values: Iterable[object]) -> tuple[list[bytes], list[type]]:
    """In the submitter: each value frozen, and the classes that must travel with the job."""
    values = list(values)
    pickler = _Capturer(io.BytesIO())
    with suppress(Exception):  # `freeze` says which value is at fault.
        pickler.dump(values)
    if not pickler.classes and not pickler.files:
        return list(map(freeze, values)), []
    return list(map(_freeze_with_tokens, values)), list(pickler.classes.values())


def per_process(loader: Callable[[], T]) -> Callable[[], T]:
    """A function that calls `loader` once in each process of a job: for a model, say."""
    return _PerProcess(loader, os.urandom(8).hex())


def unload_per_process() -> None:
    if _loaded_here:
        _loaded_here.clear()
        gc.collect()


_loaded_here: dict[str, Any] = {}
_loading: dict[str, threading.RLock] = {}


class _PerProcess(Generic[T]):
    def __init__(self, loader: Callable[[], T], token: str) -> None:
        self._loader, self._token = loader, token

    def __cmr_digest__(self) -> object:
        return self._loader

    def __call__(self) -> T:
        if self._token not in _loaded_here:
            with _loading.setdefault(self._token, threading.RLock()):
                if self._token not in _loaded_here:
                    _loaded_here[self._token] = self._load()
        value: T = _loaded_here[self._token]
        return value

    def _load(self) -> T:
        for tell in on_loading:
            tell(1)
        try:
            return self._loader()
        except Exception as error:
            vars(error)["raised_by_a_loader"] = True  # So that no record is skipped for it.
            raise
        finally:
            for tell in on_loading:
                tell(-1)


class _Capturer(Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.classes: dict[str, type] = {}
        self.files: set[str] = set()
        self._generators = {id(held): module for module, held in global_generators().items()}

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would blank out its file's name.
            return marshal.loads, (marshal.dumps(value),)
        if module := self._generators.get(id(value)):
            return generator_of, (module,)
        reduced = _without_cache(value, super().reducer_override) or super().reducer_override(value)
        if reduced is not NotImplemented:  # It travels by value.
            if isinstance(value, types.FunctionType):
                self.files.add(value.__code__.co_filename)
            elif isinstance(value, type) and value.__module__ != "builtins":
                token = _tokens.get(value) or _tokens.setdefault(value, _new_token(value))
                self.classes[token] = _classes[token] = value
        return reduced


def _new_token(kind: type) -> str:
    """The token is the same in the script's next run, which can then read this run's records."""
    name = f"{kind.__module__}.{kind.__qualname__}"
    return f"{name}#{next(_counts_by_class_name[name])}"


def _without_cache(value: Any, reduce: Callable[[object], object]) -> object:
    """Pickle would look an `lru_cache` up by name, and refuse a `cached_property`'s lock."""
    if isinstance(value, _LRU_CACHE) and reduce(value.__wrapped__) is not NotImplemented:
        return _cached, (value.__wrapped__, value.cache_parameters())
    if type(value) is functools.cached_property:
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    return None


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Freezer(Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type) and value in _tokens:
            return _class_of, (_tokens[value],)
        return super().reducer_override(value)


def token_of(kind: type) -> str | None:
    """What every process knows a class by, if it cannot be imported."""
    return _tokens.get(kind)


def _class_of(token: str) -> type:
    if token not in _classes:
        if token not in _carriers:
            raise UsageError(
                "These records are of a class that an earlier run of the script defined. "
                "Define it in a module, so that any process can import it."
            )
        _carriers[token].load()
    return _classes[token]


def _why_not(name: str, value: object, error: Exception) -> str:
    if isinstance(value, types.FunctionType):
        with suppress(ValueError):
            used = inspect.getclosurevars(value)
            for variable, held in {**used.globals, **used.nonlocals}.items():
                try:
                    pickled(held)
                except Exception:
                    name = f"{name} uses `{variable}`, a {type(held).__name__}, so it"
                    break
    return (
        f"{name} cannot be sent to workers: {error}. Make locks, files and connections inside "
        "the function, or once for each process with cmr.per_process."
    )


def python_version() -> str:
    """Functions travel as bytecode, which only the same minor version of Python can run."""
    return f"{sys.version_info.major}.{sys.version_info.minor}"
