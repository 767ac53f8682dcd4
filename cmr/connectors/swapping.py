"""Replacing a local folder or file in one step, from a draft that is built beside it.

A zombie can do no harm here. Its draft is either discarded before it wakes, or cannot be finished,
since the staged files are gone.
"""

import ctypes
import hashlib
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from cmr.connectors.moves import Move, copy_whole
from cmr.errors import Error
from cmr.formats.partitioned_folders import LOG
from cmr.formats.table_formats import parents
from cmr.services.embedded.folder import is_draft, local_errors, remove_drafts
from cmr.services.interfaces import Store

_HERE = -100  # AT_FDCWD
_EXCHANGE = 2  # The flag has one value on Linux and on macOS.
_MOST_KEPT_FILES = 2000  # Each is linked into the draft, which takes about a millisecond.


class _CannotSwapError(Exception):
    pass


def draft_beside(path: str, owner: str) -> str:
    return f"{_draft_prefix(path, owner)}-{os.urandom(4).hex()}"


def discard_drafts_beside(path: str, owner: str = "", *, but: str = "") -> None:
    """Those of one owner, or else all."""
    parent, prefix = os.path.split(_draft_prefix(path, owner))
    with suppress(OSError):
        for name in os.listdir(parent):
            if name.startswith(prefix) and f"{parent}/{name}" != but:
                _discard(f"{parent}/{name}")


def forbid_swaps(path: str, owner: str) -> None:
    """After this, none of the owner's drafts is swapped in, until they are next discarded."""
    fence = _fence_of(draft_beside(path, owner))
    if os.access(os.path.dirname(fence), os.W_OK):  # Or nobody could have made a draft.
        with local_errors(fence):
            os.makedirs(fence, exist_ok=True)
        discard_drafts_beside(path, owner, but=fence)


def discard_all_drafts(folder: str) -> None:
    """Before a job looks at the folder, or a zombie could give them names afterwards."""
    remove_drafts(folder)
    discard_drafts_beside(folder)


def _draft_prefix(path: str, owner: str) -> str:
    parent = os.path.dirname(path := os.path.realpath(path))
    while "=" in os.path.basename(parent):  # Or readers of the whole output would find it.
        parent = os.path.dirname(parent)
    digests = (hashlib.sha256(os.fsencode(t)).hexdigest()[:12] for t in (path, owner) if t)
    return os.path.join(parent, "-".join([".cmr-draft", *digests]))


def _fence_of(draft: str) -> str:
    return f"{draft.rpartition('-')[0]}-fence"


def _discard(draft: str) -> None:
    with suppress(OSError):
        # Renamed first, or a zombie could swap in what is half deleted.
        os.rename(draft, doomed := f"{draft.rpartition('-')[0]}-{os.urandom(4).hex()}")
        shutil.rmtree(doomed) if os.path.isdir(doomed) else os.unlink(doomed)


def swap_folder(
    store: Store, folder: str, draft: str, moves: Sequence[Move], old: Collection[str]
) -> bool:
    """Give the folder its new files and take its old ones. False if that cannot be done at once.

    If the first file is there already, another attempt has been here, and nothing is done.
    """
    real, (first, *copies) = os.path.realpath(folder), moves
    drafted = {move.final: draft + move.final.removeprefix(folder) for move in moves}
    try:
        _make_like(real, draft)
        copy_whole(store, first, drafted[first.final])
        # Asked only now that the draft is there, so an attempt that wins later will discard it.
        if not store.stat(first.final):
            gone = {*old, *drafted}
            seen = dict(islice(_files(real), len(gone) + _MOST_KEPT_FILES + 1))
            kept = [name for name in seen if f"{folder}/{name}" not in gone]
            if len(kept) > _MOST_KEPT_FILES or os.path.exists(_fence_of(draft)):
                raise _CannotSwapError
            new = [move.final.removeprefix(f"{folder}/") for move in moves]
            for parent in sorted(parents([*kept, *new]) - {""}):
                _make_like(f"{real}/{parent}", f"{draft}/{parent}")
            for name in kept:
                os.link(f"{real}/{name}", f"{draft}/{name}", follow_symlinks=False)
            if not all(copy_whole(store, move, drafted[move.final]) for move in copies):
                raise _CannotSwapError
            store.sync([*drafted.values()])
            os.stat(drafted[first.final])  # The draft may have been discarded, and begun anew.
            _exchange(draft, real)
            _rescue(draft, real, seen)
            store.sync([real])
    except (_CannotSwapError, OSError, Error):  # If it lasts, copying in place will report it.
        _discard(draft)
        return False
    return True


def _make_like(model: str, folder: str) -> None:
    """A folder with the same owner and permissions."""
    os.makedirs(folder, exist_ok=True)
    with suppress(FileNotFoundError):
        status = os.stat(model)
        os.chown(folder, status.st_uid, status.st_gid)
        shutil.copystat(model, folder)


def _files(folder: str, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Their paths and inodes. Raises at a folder of the user's, where programs may be at work."""
    for entry in list(os.scandir(folder)) if os.path.exists(folder) else ():
        if not entry.is_dir():
            if not is_draft(entry.name):
                yield prefix + entry.name, entry.stat(follow_symlinks=False).st_ino
        elif entry.is_symlink() or not ("=" in entry.name or entry.name == LOG):
            raise _CannotSwapError
        else:
            yield from _files(entry.path, f"{prefix}{entry.name}/")


def _exchange(draft: str, folder: str) -> None:
    if not os.path.exists(folder):
        os.makedirs(os.path.dirname(folder), exist_ok=True)
        return os.rename(draft, folder)
    system, paths = ctypes.CDLL(None, use_errno=True), (os.fsencode(draft), os.fsencode(folder))
    if hasattr(system, "renamex_np"):
        failed = system.renamex_np(*paths, _EXCHANGE)
    else:
        exchange = getattr(system, "renameat2", None)
        failed = not exchange or exchange(_HERE, paths[0], _HERE, paths[1], _EXCHANGE)
    if failed:
        raise _CannotSwapError
    return None


def _rescue(retired: str, folder: str, seen: Mapping[str, int]) -> None:
    """Bring over what other programs wrote in the folder while the draft was built."""
    for parent, _, names in os.walk(retired):
        for path in (f"{parent}/{name}" for name in names if not is_draft(name)):
            name = path.removeprefix(f"{retired}/")
            with suppress(FileNotFoundError):
                if seen.get(name) != os.lstat(path).st_ino:
                    os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
                    os.replace(path, f"{folder}/{name}")
