"""What a Lambda fleet is made of: the function's zip, and the archive of the job's environment.

The zip holds only the supervisor, since Lambda allows 250 MiB. Polars and the job's dependencies
are in the archive, so they may fill /tmp, and may have a boto3 that aioboto3 does not allow.
"""

import re
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from math import ceil
from pathlib import Path
from typing import NamedTuple

from cmr.errors import UsageError
from cmr.fleet.dependencies import Resolver, is_on_an_index, lambda_platform, name_of, resolving
from cmr.shipping.building import Installer
from cmr.shipping.capture import python_version
from cmr.shipping.recipes import BUILT_FROM

_MOST_DISK_MEGABYTES = 10_240
_SCRATCH_MEGABYTES = 4096
_LEAST_SCRATCH_MEGABYTES = 1024
_BLOCK_BYTES = 4096
_SUPERVISORS_SERVICES = {"dynamodb", "lambda", "s3", "sqs", "ssm", "sts"}
# Not every package can do without its tests: numpy.testing imports some of NumPy's.
_UNUSED_TESTS = ("pandas", "pyarrow", "scipy", "sklearn")


class Package(NamedTuple):
    function: Path
    """The zip."""
    environment: Path
    """The folder that the job's packages are installed in."""
    environment_megabytes: int

    @property
    def disk_megabytes(self) -> int:
        return min(self.environment_megabytes + _SCRATCH_MEGABYTES, _MOST_DISK_MEGABYTES)


@contextmanager
def built(installer: Installer, say: Callable[[str], None]) -> Iterator[Package]:
    python = installer.recipe.python
    with resolving(installer, lambda_platform(python)) as resolver:
        folder = resolver.uv.folder
        environment, supervisor = folder / "environment", folder / "supervisor"
        _install_environment(resolver, environment, say)
        _megabytes_on_disk(environment)  # Before the slow steps, in case it is too large already.
        _install_supervisor(resolver, supervisor)
        if python == python_version():
            _compile(environment, supervisor)
        function = _zipped(supervisor)
        yield Package(function, environment, _megabytes_on_disk(environment))


def _install_environment(resolver: Resolver, folder: Path, say: Callable[[str], None]) -> None:
    pins = resolver.task_pins_preferring_wheels()
    here = {name_of(pin): pin for pin in resolver.installer.recipe.preferences}
    chosen = filter(is_on_an_index, pins.wheels + pins.newer)
    others = [pin for pin in chosen if here.get(name_of(pin), pin) != pin]
    if others:
        say(f"Lambda gets other versions than the job's submitter has: {' '.join(others)}")
    resolver.install(pins, folder)
    _remove_direct_urls(folder)
    (folder / BUILT_FROM).write_text(resolver.installer.recipe.model_dump_json(by_alias=True))
    for tests in [path for name in _UNUSED_TESTS for path in (folder / name).rglob("tests")]:
        shutil.rmtree(tests, ignore_errors=True)
    for program in filter(Path.is_file, folder.glob("bin/*")):  # Scripts name this host's Python.
        text = re.sub(rb"\A#!.*python.*", b"#!/usr/bin/env python", program.read_bytes())
        mode = program.stat().st_mode
        program.unlink()  # It may be a hard link into uv's cache.
        program.write_bytes(text)
        program.chmod(mode)


def _install_supervisor(resolver: Resolver, folder: Path) -> None:
    pins = [pin for pin in resolver.supervisor_pins() if not re.match(r"(\./)?polars", pin)]
    resolver.uv.install(pins, *resolver.options, f"--target={folder}")
    _remove_direct_urls(folder)
    for service in folder.glob("botocore/data/*/"):
        if service.name not in _SUPERVISORS_SERVICES:
            shutil.rmtree(service)
    shutil.rmtree(folder / "bin", ignore_errors=True)


def _remove_direct_urls(folder: Path) -> None:
    """uv notes a package's URL with the job's variables filled in."""
    for note in folder.glob("*.dist-info/direct_url.json"):
        note.unlink()


def _compile(*folders: Path) -> None:
    """Saves each cold start from compiling. Unchecked, since neither archive keeps file times."""
    options = ["-qq", "-f", "-j0", "--invalidation-mode=unchecked-hash"]
    # It fails if any file does, and packages hold templates that are not Python.
    subprocess.run(
        [sys.executable, "-I", "-m", "compileall", *options, *folders], capture_output=True
    )


def _zipped(folder: Path) -> Path:
    with zipfile.ZipFile(target := folder.with_suffix(".zip"), "w") as archive:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            entry = zipfile.ZipInfo(str(path.relative_to(folder)))
            entry.external_attr = 0o100755 << 16  # Lambda runs as another user.
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return target


def _megabytes_on_disk(folder: Path) -> int:
    """Raises if that leaves tasks too little of /tmp."""
    blocks = sum(ceil(path.stat().st_size / _BLOCK_BYTES) for path in folder.rglob("*"))
    megabytes = ceil(blocks * _BLOCK_BYTES / 2**20)
    if megabytes <= (most := _MOST_DISK_MEGABYTES - _LEAST_SCRATCH_MEGABYTES):
        return megabytes
    sizes: Counter[str] = Counter()
    for package in metadata.distributions(path=[str(folder)]):
        sizes[package.name] = sum(file.size or 0 for file in package.files or ())
    largest = ", ".join(f"{name} {size >> 20:,}" for name, size in sizes.most_common(6))
    raise UsageError(
        f"The job's packages come to {megabytes:,} MiB, and Lambda's disk has room for {most:,}. "
        f"The largest are {largest}. Use --ec2, or list only what the job's functions need with "
        "--requirements."
    )
