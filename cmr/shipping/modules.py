"""The user's own modules: those that the script imports and that no package manager installed."""

import ast
import hashlib
import importlib.util
import io
import site
import sys
import sysconfig
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from cmr import __version__
from cmr.protocol.records import Environment
from cmr.shipping.capture import python_version

_OURS = ("cmr", "gridbatch_ops", "__main__", "__mp_main__")


def describe_environment(sources: Iterable[str]) -> tuple[Environment, bytes | None]:
    """What code with these sources needs, and the archive of its local modules."""
    pending = [name for source in sources for name in _imports_of(source, "")]
    pending += local_modules()
    files: dict[tuple[Path, Path], bytes] = {}
    installed, seen = set[str](), set[str]()
    while pending:
        name = pending.pop()
        top = name.partition(".")[0]
        if name in seen or top in _OURS or not top:
            continue
        seen.add(name)
        pending.append(name.rpartition(".")[0])
        for root in _roots_of(top):
            if not _is_local(str(root / top)):
                installed.add(top)
            elif found := _source_file(root, name):
                files[root, found.relative_to(root)] = source = found.read_bytes()
                package = name if found.name == "__init__.py" else name.rpartition(".")[0]
                pending += _imports_of(source, package)
    roots = sorted({root for root, _ in files}, key=_place_on_path)
    archive = _zip({f"{roots.index(root)}/{path}": data for (root, path), data in files.items()})
    environment = Environment(
        python=python_version(),
        engine=__version__,
        modules=hashlib.sha256(archive).hexdigest() if files else None,
        roots=tuple(map(str, roots)),
        imports=tuple(sorted(installed - sys.stdlib_module_names)),
    )
    return environment, archive if files else None


def local_modules() -> list[str]:
    loaded = [name for name, module in list(sys.modules.items()) if _is_local_module(module)]
    return [name for name in loaded if name.partition(".")[0] not in _OURS]


def make_importable(environment: Environment, archive: bytes, folder: Path) -> None:
    """Use the originals if this host has them unchanged: data files may lie beside them."""
    with zipfile.ZipFile(io.BytesIO(archive)) as modules:
        if all(_is_unchanged(environment, name, modules.read(name)) for name in modules.namelist()):
            sys.path[:0] = environment.roots
        else:
            modules.extractall(folder)
            sys.path[:0] = [str(folder / str(number)) for number in range(len(environment.roots))]


def _is_unchanged(environment: Environment, name: str, source: bytes) -> bool:
    root, _, path = name.partition("/")
    with suppress(OSError):
        return Path(environment.roots[int(root)], path).read_bytes() == source
    return False


def _zip(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name])  # No dates, so one digest.
    return buffer.getvalue()


@lru_cache(maxsize=1024)
def _imports_of(source: str | bytes, package: str) -> list[str]:
    """Includes imports inside functions, which the submitter may never have run."""
    names: list[str] = []
    with suppress(SyntaxError, ValueError):  # A notebook cell need not be Python.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    base = importlib.util.resolve_name(
                        "." * node.level + (node.module or ""), package
                    )
                    names += [f"{base}.{alias.name}" for alias in node.names]
    return names


def _roots_of(top: str) -> Iterator[Path]:
    """The folders on the import path that hold a top-level module."""
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(top)
        if spec and spec.submodule_search_locations:
            yield from (
                Path(folder).absolute().parent for folder in spec.submodule_search_locations
            )
        elif spec and spec.has_location and spec.origin:
            yield Path(spec.origin).absolute().parent


def _source_file(root: Path, name: str) -> Path | None:
    path = root.joinpath(*name.split("."))
    candidates = (path / "__init__.py", path.with_name(f"{path.name}.py"))
    return next((file for file in candidates if file.is_file()), None)


def _place_on_path(root: Path) -> tuple[int, Path]:
    folders = [Path(folder).absolute() for folder in sys.path]
    return (folders.index(root) if root in folders else len(folders), root)


def _is_local_module(module: object) -> bool:
    # Read from its dict, since a lazy module would run code to answer getattr.
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and _is_local(file)


def _is_local(path: str) -> bool:
    packaged = "/site-packages/" in path or "/dist-packages/" in path
    return not packaged and not path.startswith(_installation_folders())


@cache
def _installation_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["platstdlib"], *site.getsitepackages()]
    return tuple(f"{folder}/" for folder in folders)
