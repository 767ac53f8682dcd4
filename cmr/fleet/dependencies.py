"""Resolving a job's dependencies for a fleet's Linux, on the submitter's machine."""

import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import NamedTuple

from cmr.errors import UnfitWorkerError, UsageError
from cmr.shipping.building import Installer
from cmr.shipping.uv import Uv

_AWS_SDK = ("aiobotocore", "boto3", "botocore", "s3transfer")
_ONLY_WHEELS = "--only-binary=:all:"
_BUILD_ERROR_CHARACTERS = 300  # The rest is the log of the build.
_NO_COMPILER = dict.fromkeys(("CC", "CXX", "FC", "CARGO", "RUSTC"), "false")
# Amazon Linux 2 has glibc 2.26, and uv knows no platform between these two.
_BELOW_LINUX_2, _ABOVE_LINUX_2 = "x86_64-manylinux_2_17", "x86_64-manylinux_2_28"
_GLIBC_OF_LINUX_2 = 26


class Platform(NamedTuple):
    name: str
    tag: str
    """As uv's `--python-platform` takes it."""
    remedy: str = ""


def ec2_platform(architecture: str) -> Platform:
    machine = "aarch64" if architecture == "arm64" else architecture
    remedy = "An x86 instance type may have more wheels." if machine == "aarch64" else ""
    return Platform(f"Amazon Linux 2023 on {architecture}", f"{machine}-manylinux_2_34", remedy)


def lambda_platform(python: str) -> Platform:
    if python != "3.11":
        return Platform(f"Lambda's Python {python}", "x86_64-manylinux_2_34")
    remedy = "That runtime's Linux is too old for many new wheels: Python 3.12 or later takes them."
    return Platform("Lambda's Python 3.11", _BELOW_LINUX_2, remedy)


class Pins(NamedTuple):
    wheels: list[str]
    sources: list[str]
    """Those that have no wheel for the platform, and so must be built."""
    newer: list[str]
    """Those with a wheel that suits the platform, but is too new for its tag."""


@dataclass(frozen=True)
class Resolver:
    installer: Installer
    uv: Uv
    platform: Platform

    @property
    def options(self) -> list[str]:
        return self._options_for(self.platform.tag)

    def _options_for(self, tag: str) -> list[str]:
        return [
            f"--python={sys.executable}",
            f"--python-version={self.installer.recipe.python}",
            f"--python-platform={tag}",
        ]

    def supervisor_pins(self) -> list[str]:
        """Resolved separately from the job's, since aioboto3 allows only one release of boto3."""
        ours, *others = self.installer.wheels
        # A dependency of ours may have come from a file, and be on no index.
        named = {Path(wheel).name.partition("-")[0]: wheel for wheel in others}
        lines = (f"{name} @ {wheel}" for name, wheel in named.items() if name not in _AWS_SDK)
        shipped = self.uv.write("shipped.txt", lines)
        return self._resolve([ours], _ONLY_WHEELS, f"--constraint={shipped}")

    def task_pins(self, only_wheels: Collection[str] = ()) -> Pins:
        """What uv would choose on the platform itself."""
        # Unpin undeclared packages, so that they can follow one that goes back to a wheel.
        loose = self.installer.recipe.undeclared if only_wheels else ()
        wanted = [name_of(r) if r in loose else r for r in self.installer.task_requirements]
        pins = self._resolve(wanted, *(f"--only-binary={name}" for name in only_wheels))
        from_urls = [pin for pin in pins if " @ " in pin and ".whl" not in pin]
        lacking = self._without_wheels([pin for pin in pins if is_on_an_index(pin)])
        newer = list(filter(self._has_newer_wheel, lacking))
        sources = from_urls + [pin for pin in lacking if pin not in newer]
        return Pins([pin for pin in pins if pin not in sources + newer], sources, newer)

    def task_pins_preferring_wheels(self) -> Pins:
        """Goes back to an earlier release where that has a wheel, and the job allows it."""
        pins, earlier = self.task_pins(), dict[str, str]()
        while more := self._releases_with_wheels(pins.sources):
            earlier |= more
            try:
                pins = self.task_pins(earlier)
            except UnfitWorkerError as error:
                lacking = [pin for pin in pins.sources if name_of(pin) in more]
                # The likely cause is a version that the job insists on.
                lacking = [p for p in lacking if p in self.installer.recipe.requirements] or lacking
                advice = _advice([more[name_of(pin)] for pin in lacking])
                raise UnfitWorkerError(
                    f"No wheel suits it for {', '.join(lacking)}. {advice} {error}"
                ) from None
        return pins

    def install(self, pins: Pins, folder: Path) -> None:
        self.build(pins.sources, folder)
        self.uv.install(pins.wheels, *self.options, f"--target={folder}")
        if pins.newer:
            self.uv.install(pins.newer, *self._options_for(_ABOVE_LINUX_2), f"--target={folder}")

    def build(self, sources: Sequence[str], folder: Path) -> None:
        """Install them as a host with no compiler would. Some then fall back on pure Python."""
        for pin in sources:
            # uv's cache may hold a build that had a compiler, and must not be given this one.
            options = ["--no-cache", f"--no-binary={name_of(pin)}", f"--python={sys.executable}"]
            try:
                self.uv.install([pin], *options, f"--target={folder}", **_NO_COMPILER)
            except UnfitWorkerError as error:
                advice = _advice([*self._releases_with_wheels([pin]).values()])
                raise UnfitWorkerError(
                    f"{pin} has no wheel for it, and does not build without a compiler, which "
                    f"workers lack. {advice} {shorten(str(error), _BUILD_ERROR_CHARACTERS)}"
                ) from None

    def _resolve(self, requirements: Sequence[str], *options: str) -> list[str]:
        preferences = self.installer.recipe.preferences
        return self.uv.resolve(requirements, *self.options, *options, preferences=preferences)

    def _with_wheels(self, requirements: Sequence[str]) -> list[str]:
        with suppress(UnfitWorkerError):
            return self.uv.resolve(requirements, *self.options, _ONLY_WHEELS, "--no-deps")
        return []

    def _without_wheels(self, pins: list[str]) -> list[str]:
        """By bisection, since uv names only the first."""
        if not pins or self._with_wheels(pins):
            return []
        if not (half := len(pins) // 2):
            return pins
        return self._without_wheels(pins[:half]) + self._without_wheels(pins[half:])

    def _has_newer_wheel(self, pin: str) -> bool:
        """Whether a wheel suits Amazon Linux 2 though uv's tag is too old for it.

        pandas has one, for glibc 2.24. An earlier pandas could not load the script's frames.
        """
        if self.platform.tag != _BELOW_LINUX_2:
            return False
        with suppress(UnfitWorkerError):
            files = self.uv.wheels_of(pin, *self._options_for(_ABOVE_LINUX_2), _ONLY_WHEELS)
            glibcs = (re.findall(r"manylinux_2_(\d+)_x86_64", file) for file in files)
            needs = [min(map(int, some)) for some in glibcs if some]
            return bool(needs) and max(needs) <= _GLIBC_OF_LINUX_2  # uv may choose any of them.
        return False

    def _releases_with_wheels(self, pins: Sequence[str]) -> dict[str, str]:
        names = (name_of(pin) for pin in pins if is_on_an_index(pin))
        return {name: pin for name in names for pin in self._with_wheels([name])}


@contextmanager
def resolving(installer: Installer, platform: Platform) -> Iterator[Resolver]:
    try:
        with installer.uv() as uv:
            yield Resolver(installer, uv, platform)
    except UnfitWorkerError as error:
        why = f"{str(error).rstrip('.')}. {platform.remedy}".strip()
        raise UsageError(
            f"The job's packages cannot be installed on {platform.name}. {why}"
        ) from None


def name_of(pin: str) -> str:
    return re.split("==| @ ", pin)[0]


def is_on_an_index(pin: str) -> bool:
    return "==" in pin and " @ " not in pin


def _advice(releases: Sequence[str]) -> str:
    if releases:
        return f"Install or require what has one, such as {' '.join(releases)}."
    return "Build a wheel for that Linux, and give its path in --requirements."
