"""The dependencies that a user declares: in a script's PEP 723 block, or a requirements file."""

import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from cmr.errors import UsageError
from cmr.shipping.wheels import OUR_NAME, Wheel

_BLOCK = re.compile(r"^# /// script\n((?:#(?: .*)?\n)+?)# ///$", re.MULTILINE)
_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[\s=]*(.*)")
_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links")
_CREDENTIALS = re.compile(r"(?<!ssh)://([^/\s]*)@")


@dataclass
class Declared:
    requirements: list[Requirement] = field(default_factory=list)
    wheels: list[Wheel] = field(default_factory=list)
    indexes: list[str] = field(default_factory=list)
    """Lines of a requirements file that say where packages come from."""


def declared(script: Path | None, requirements: Path | None) -> Declared | None:
    """`None` if the user has declared nothing, not even an empty list."""
    listed = _block_of(script) if script else None
    if listed is None and requirements is None:
        return None
    found = Declared()
    if script:
        for line in listed or ():
            _add(found, line, script, str(script))
    if requirements:
        _add_file(found, requirements, set())
    return found


def _block_of(script: Path) -> list[str] | None:
    if not (block := _BLOCK.search(script.read_text("utf-8-sig", "replace"))):
        return None
    try:
        lines = tomllib.loads(re.sub(r"(?m)^# ?", "", block[1])).get("dependencies")
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{script}: its `# /// script` block is not TOML: {error}.") from None
    if lines is None or (isinstance(lines, list) and all(isinstance(s, str) for s in lines)):
        return lines
    raise UsageError(f"{script}: `dependencies` must be a list of strings.")


def _add_file(found: Declared, file: Path, seen: set[Path]) -> None:
    if file.resolve() in seen:
        return
    seen.add(file.resolve())
    try:
        text = file.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read the requirements {file} as UTF-8 text: {error}.") from None
    continued = ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        line = continued + re.sub(r"(^|\s)#.*", "", line).strip()
        continued = line.removesuffix("\\") if line.endswith("\\") else ""
        option = _OPTION.fullmatch(line)
        if option and option[1] in ("-r", "--requirement"):
            _add_file(found, file.parent / option[2], seen)
        elif line and not continued:
            _add(found, re.sub(r"\s*--hash[=\s]\S+", "", line), file, f"{file}, line {number}")


def _add(found: Declared, line: str, file: Path, place: str) -> None:
    if any("${" not in secret for secret in _CREDENTIALS.findall(line)):
        raise UsageError(
            f"{place} holds a password or a token, which would be stored with the job. "
            "Write ${NAME} in its place, and pass --env NAME."
        )
    if (option := _OPTION.fullmatch(line)) and option[1] in _INDEX_OPTIONS and "://" in line:
        found.indexes.append(line)
    elif line.endswith(".whl") and "@" not in line and "://" not in line:
        _add_wheel(found, file.parent / line, place)
    else:
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            raise UsageError(
                f"{place}: workers cannot install {line!r}. "
                "Give a name and a version, `name @ URL`, or the path of a wheel."
            ) from None
        if canonicalize_name(requirement.name) == OUR_NAME:
            return  # We ship the copy that is running.
        if requirement.url and requirement.url.startswith("file:"):
            _add_wheel(found, Path(unquote(urlsplit(requirement.url).path)), place)
        else:
            found.requirements.append(requirement)


def _add_wheel(found: Declared, path: Path, place: str) -> None:
    try:
        name, version, _, _ = parse_wheel_filename(path.name)
        wheel = Wheel(path.name, path.read_bytes())
    except (InvalidWheelFilename, OSError) as error:
        raise UsageError(f"{place}: {path} is not a wheel that can be read: {error}.") from None
    if name != OUR_NAME:
        found.wheels.append(wheel)
        found.requirements.append(Requirement(f"{name}=={version}"))
