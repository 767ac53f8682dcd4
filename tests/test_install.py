"""The project as a user gets it: installed outside the checkout, from a wheel or from git."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
import zipfile
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
from uv import find_uv_bin

from tests.conftest import ROOT, until

TEXT = "The cat sat\nthe CAT ran, and the dog sat\n"
SCRIPT = """
import cmr
import cleaning

def weighing(weight):
    def pairs(word):
        import folding
        yield folding.fold(word), weight
    return pairs

words = cmr.read_text("../text.txt").flat_map(lambda line: cleaning.clean(line).split())
print(words.map_reduce(weighing(2), combiner=sum, partitions=2).write_jsonl("../out").id)
"""
SHIP = """
from cmr.shipping import wheels
with open("own.whl", "wb") as file:
    file.write(wheels.own_wheel().data)
print(wheels.__file__)
"""
FOLDERS = {
    "cmr": "cmr",
    "gridbatch_ops": "gridbatch_ops",
    "infra": "cmr/infra",
    "workers": "cmr/workers",
}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it is now, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "All"]):
        run(*git, *step)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(find_uv_bin(), "build", "--wheel", "--python", sys.executable, "-o", folder, repository)
    return next(folder.glob("*.whl"))


def installed(source, home):
    """It borrows this environment's dependencies, but not its editable copy of the project."""
    run(find_uv_bin(), "venv", "--no-project", "--python", sys.executable, home)
    run(find_uv_bin(), "pip", "install", "--no-deps", "--python", home, source)
    (site,) = home.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return home / "bin"


def processes_of(home):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] if str(home) in " ".join(process.cmdline()) else []
    return found


def test_the_wheel_holds_every_package_and_data_file(repository, wheel):
    tracked = [Path(name).parts for name in run("git", "-C", repository, "ls-files").splitlines()]
    expected = {"/".join((FOLDERS[top], *rest)) for top, *rest in tracked if top in FOLDERS}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_counts_words_on_a_worker_elsewhere(origin, repository, wheel, tmp_path):
    home, project, elsewhere, temporary = (tmp_path / n for n in ("env", "project", "far", "tmp"))
    programs = installed(wheel if origin == "wheel" else f"git+{repository.as_uri()}", home)
    for folder in (project, elsewhere, temporary):
        folder.mkdir()
    Path("text.txt").write_text(TEXT)
    (project / "count.py").write_text(SCRIPT)
    (project / "cleaning.py").write_text("def clean(line): return line.replace(',', '')")
    (project / "folding.py").write_text("def fold(word): return word.lower()")
    variables = os.environ | {"CMR_WORKSPACE": str(tmp_path / "shared"), "TMPDIR": str(temporary)}
    variables.pop("PYTHONPATH", None)

    run(programs / "cmr", "run", "--detach", "count.py", cwd=project, env=variables)
    shutil.rmtree(project)
    run(programs / "cmr", "worker", "--slots=1", "--idle-exit=0.5", cwd=elsewhere, env=variables)

    lines = [line for part in Path("out").glob("part-*") for line in part.read_text().splitlines()]
    words = TEXT.replace(",", "").lower().split()
    assert sorted(map(json.loads, lines)) == sorted([w, 2 * n] for w, n in Counter(words).items())
    until(lambda: not processes_of(home), 5)
    assert [path for path in Path("shared/scratch").rglob("*") if path.is_file()] == []
    assert list(temporary.iterdir()) == []
    with closing(sqlite3.connect("shared/workspace.sqlite")) as database:
        assert database.execute("select name from queues where name like 'r-%'").fetchall() == []

    # What it would ship to cloud workers is the same as it was given, wherever it came from.
    assert run(programs / "python", "-c", SHIP, env=variables).startswith(str(home))
    with zipfile.ZipFile("own.whl") as own, zipfile.ZipFile(wheel) as built:
        code = [n for n in built.namelist() if ".dist-info/" not in n and "Dockerfile" not in n]
        assert [name for name in code if own.read(name) != built.read(name)] == []
