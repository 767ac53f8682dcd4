"""A folder workspace holds copies of its inputs, and secrets. Other users and git see neither."""

import os
from contextlib import suppress
from pathlib import Path

FOLDERS = ("code", "fleet", "jobs", "scratch", "tables")
DATABASE = "workspace.sqlite"
_HEADER = "# Written by cmr.\n"


def make_private(workspace: Path) -> None:
    """It is done once, so an owner who wants to share the folder can undo it."""
    workspace.mkdir(0o700, parents=True, exist_ok=True)
    if _is_ours(workspace / ".gitignore"):
        return
    names = {name for name in os.listdir(workspace) if not name.startswith(".draft-")}
    ours = {name for name in names if name.startswith("workspace.")}
    ignored = [".gitignore", "workspace.json", f"{DATABASE}*"]
    if names <= (ours.union(FOLDERS) if ours else ours):
        with suppress(PermissionError):  # Its owner has shared it with us.
            workspace.chmod(0o700)
        ignored += FOLDERS
    else:  # The user keeps files here too, so only what we add is closed.
        (workspace / DATABASE).touch(0o600)
        for name in set(FOLDERS) - names:
            (workspace / name).mkdir(0o700, exist_ok=True)
            _ignore(workspace / name, ["*"])
    _ignore(workspace, ignored)


def remove_ignore_files(workspace: Path) -> None:
    for folder in (workspace, *(workspace / name for name in FOLDERS)):
        if _is_ours(folder / ".gitignore"):
            (folder / ".gitignore").unlink()


def _ignore(folder: Path, patterns: list[str]) -> None:
    with suppress(FileExistsError), open(folder / ".gitignore", "x") as file:
        file.write(_HEADER + "".join(f"/{pattern}\n" for pattern in patterns))


def _is_ours(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(_HEADER.encode())
