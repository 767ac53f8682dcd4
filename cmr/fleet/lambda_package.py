"""The zip of a Lambda worker: a job's recipe, installed for Lambda's Linux, less what is unused."""

import sys
import tempfile
import zipfile
from collections import Counter
from importlib import metadata
from pathlib import Path

from cmr.errors import UnfitWorkerError, UsageError
from cmr.shipping.building import Installer

LIMIT_BYTES = 250 << 20
"""Unzipped."""
_AWS_SERVICES = {"dynamodb", "lambda", "s3", "sqs", "sts"}


def build_package(installer: Installer, target: Path) -> int:
    """Write the zip, and return its unzipped size."""
    python = installer.recipe.python
    # The runtime of 3.11 is Amazon Linux 2, and later ones are Amazon Linux 2023.
    platform = "x86_64-manylinux_2_17" if python == "3.11" else "x86_64-manylinux_2_34"
    options = ["--python-version", python, "--python-platform", platform, "--only-binary=:all:"]
    with tempfile.TemporaryDirectory(prefix="cmr-lambda-") as folder:
        try:
            installer.install([*options, "--python", sys.executable], ["--target", folder])
        except UnfitWorkerError as error:
            raise UsageError(
                f"The job's packages cannot be installed for Lambda. {error}"
            ) from None
        files = needed_files(Path(folder))
        size = check_size(Path(folder), files)
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name in sorted(files):
                entry = zipfile.ZipInfo(name)
                entry.external_attr = 0o100755 << 16  # Lambda runs as another user.
                archive.writestr(entry, Path(folder, name).read_bytes(), archive.compression, 1)
    return size


def needed_files(folder: Path) -> dict[str, str]:
    """Each file that a worker may use, with the distribution that it belongs to."""
    files: dict[str, str] = {}
    for distribution in metadata.distributions(path=[str(folder)]):
        paths = (str(path) for path in distribution.files or () if _is_used(path.parts))
        files |= dict.fromkeys(paths, distribution.name)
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
