"""The zip of a Lambda worker: a job's recipe, installed for Lambda's Linux, less what is unused."""

import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cmr.errors import UnfitWorkerError, UsageError
from cmr.shipping.building import Installer
from cmr.shipping.wheels import OUR_NAME

LIMIT_BYTES = 250 << 20
"""Unzipped."""
_ONLY_FOR_SUBMITTERS = {"localstack-client", "rich", "typer", "uv"}
_AWS_SERVICES = {"dynamodb", "lambda", "s3", "sqs", "sts"}


def build_package(installer: Installer, target: Path) -> int:
    """Write the zip, and return its unzipped size."""
    python = installer.recipe.python
    # The runtime of 3.11 is Amazon Linux 2, and later ones are Amazon Linux 2023.
    platform = "x86_64-manylinux_2_17" if python == "3.11" else "x86_64-manylinux_2_34"
    options = ["--python-version", python, "--python-platform", platform, "--only-binary=:all:"]
    with tempfile.TemporaryDirectory(prefix="cmr-lambda-") as folder:
        try:
            installer.install(options, ["--target", folder])
        except UnfitWorkerError as error:
            raise UsageError(
                f"The job's packages cannot be installed for Lambda. {error}"
            ) from None
        files = needed_files(Path(folder), installer.recipe.requirements)
        size = check_size(Path(folder), files)
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name in sorted(files):
                entry = zipfile.ZipInfo(name)
                entry.external_attr = 0o100755 << 16  # Lambda runs as another user.
                archive.writestr(entry, Path(folder, name).read_bytes(), archive.compression, 1)
    return size


def needed_files(folder: Path, requirements: Iterable[str]) -> dict[str, str]:
    """Each file that a worker may use, with the distribution that it belongs to."""
    found = {canonicalize_name(d.name): d for d in metadata.distributions(path=[str(folder)])}
    pending = [OUR_NAME, *(Requirement(line).name for line in requirements)]
    kept: set[str] = set()
    files: dict[str, str] = {}
    while pending:
        name = canonicalize_name(pending.pop())
        if name in found and name not in kept:
            kept.add(name)
            needs = {Requirement(line).name for line in found[name].requires or ()}
            pending += needs - _ONLY_FOR_SUBMITTERS if name == OUR_NAME else needs
            paths = (path for path in found[name].files or () if _is_used(path.parts))
            files |= {str(path): name for path in paths if (folder / path).is_file()}
    return files


def check_size(folder: Path, files: dict[str, str]) -> int:
    sizes: Counter[str] = Counter()
    for file, distribution in files.items():
        sizes[distribution] += (folder / file).stat().st_size
    if sizes.total() > LIMIT_BYTES:
        largest = ", ".join(f"{name} {size / 2**20:.0f}" for name, size in sizes.most_common(6))
        raise UsageError(
            f"The job's packages come to {sizes.total() / 2**20:.0f} MiB unzipped, and Lambda "
            f"allows {LIMIT_BYTES >> 20}. The largest are {largest}. Use --ec2, or list only "
            "what the job's functions need with --requirements."
        )
    return sizes.total()


def _is_used(parts: tuple[str, ...]) -> bool:
    if parts[:2] == ("botocore", "data") and len(parts) > 3:
        return parts[2] in _AWS_SERVICES
    return parts[0] not in ("bin", "..") and not parts[-1].endswith((".pyc", ".c", ".pyx"))
