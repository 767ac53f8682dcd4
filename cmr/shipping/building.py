"""Installing a recipe with uv."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from cmr.errors import UnfitWorkerError
from cmr.protocol import names
from cmr.protocol.records import Recipe
from cmr.services.interfaces import Store
from cmr.shipping.capture import python_version
from cmr.shipping.variables import redacted

_LOOK_SECONDS = 0.1
_ERROR_CHARACTERS = 1500


@dataclass(frozen=True)
class Installer:
    """Its calls block, and raise `UnfitWorkerError` with uv's own explanation."""

    store: Store
    workspace: str
    recipe: Recipe
    variables: Mapping[str, str]
    """The job's own, which may hold the key to a private index."""
    abandoned: threading.Event = field(default_factory=threading.Event)

    def interpreter(self) -> str:
        """The Python of this host's environment for the recipe, which is built on first use."""
        if not find_spec("uv"):
            raise UnfitWorkerError("this host has no uv")
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        home = Path(cache, "cmr", "environments", self.recipe.digest).absolute()
        try:
            home.parent.mkdir(parents=True, exist_ok=True)
            with open(home.with_suffix(".lock"), "w") as lock:
                self._take(lock.fileno())
                if not ((home / "built").exists() and (home / "bin/python").exists()):
                    self._build(home)
        except OSError as error:
            raise UnfitWorkerError(str(error)) from None
        return str(home / "bin/python")

    def install(self, target: Sequence[str], into: Sequence[str]) -> None:
        """`target` holds uv's options for the Python and the platform, and `into` for the place."""
        recipe = self.recipe
        with tempfile.TemporaryDirectory(prefix="cmr-recipe-") as folder:
            wheels = [Path(folder, key.rpartition("/")[2]) for key in recipe.wheels]
            for key, wheel in zip(recipe.wheels, wheels, strict=True):
                self.store.copy(names.wheel_url(self.workspace, key), str(wheel))
            files = {
                "indexes.txt": recipe.indexes,
                "wanted.txt": (*(f"./{wheel.name}" for wheel in wheels), *recipe.requirements),
                # uv keeps the versions that it finds in its output file, unless they conflict.
                "pinned.txt": recipe.preferences,
            }
            for name, lines in files.items():
                Path(folder, name).write_text("\n".join(lines))
            self._uv(
                folder, "pip", "compile", *target, "indexes.txt", "wanted.txt", "-o=pinned.txt"
            )
            self._uv(folder, "pip", "install", *target, *into, "-r=indexes.txt", "-r=pinned.txt")

    def _build(self, home: Path) -> None:
        python = sys.executable if self.recipe.python == python_version() else self.recipe.python
        shutil.rmtree(home, ignore_errors=True)
        self._uv(str(home.parent), "venv", "--no-project", "--python", python, str(home))
        self.install(["--python", str(home)], [])
        (home / "built").touch()

    def _take(self, lock: int) -> None:
        while not self.abandoned.is_set():
            with suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.abandoned.wait(_LOOK_SECONDS)
        raise UnfitWorkerError("the worker is leaving")

    def _uv(self, folder: str, *arguments: str) -> None:
        from uv import find_uv_bin

        with tempfile.TemporaryFile() as errors:
            uv = subprocess.Popen(
                [find_uv_bin(), "--quiet", "--color=never", *arguments],
                cwd=folder,
                env={**os.environ, **self.variables},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )
            while uv.poll() is None:
                if self.abandoned.wait(_LOOK_SECONDS / 10):
                    uv.kill()
            if uv.returncode:
                errors.seek(0)
                said = redacted(errors.read().decode(errors="replace"), self.variables)
                raise UnfitWorkerError(f"uv says: {' '.join(said.split())[:_ERROR_CHARACTERS]}")
