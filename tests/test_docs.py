import inspect
import re
import typing
from pathlib import Path

import pytest
import typer

import cmr
import gridbatch_ops as gb
from cmr.cli.main import app as cmr_app
from cmr.settings import Settings
from gridbatch_ops.cli import app as gridbatch_app
from gridbatch_ops.polars_methods import LazyFrameVerbs
from tests.conftest import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_a_pages_examples_run_as_one_script(page):
    inputs = {
        "books/a.txt": "to be or not to be\n",
        "scans/a.csv": "barcode\nA\nB\nA\n",
        "events/a.jsonl": '{"at": "2024-01-01T10:00:00", "payload": [1]}\n',
    }
    for name, text in inputs.items():
        Path(name).parent.mkdir()
        Path(name).write_text(text)
    Path("page.py").write_text("\n".join(examples(page)))
    assert "succeeded" in python("page.py").stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def public_members():
    for module in (cmr, gb):
        yield from ((name, getattr(module, name)) for name in module.__all__)
    for kind in (cmr.Dataset, gb.Table, gb.StoredTable):
        yield from ((name, member) for name, member in vars(kind).items() if name[0] != "_")
    for name in ("state", "counters", "metrics", "skipped", "wait", "cancel", "resume", "status"):
        yield name, getattr(cmr.Job, name)


def test_every_public_name_is_in_the_reference_with_types_and_a_docstring():
    for name, member in public_members():
        assert re.search(rf"`{name}\b", REFERENCE), name
        assert member.__doc__, name
        function = getattr(member, "fget", member)
        if inspect.isfunction(function):
            parameters = {*inspect.signature(function).parameters, "return"} - {"self"}
            assert parameters == set(typing.get_type_hints(function)), name


def test_every_verb_is_on_its_page():
    page = (ROOT / "docs/polars.md").read_text()
    names = [name for name in vars(LazyFrameVerbs) if name[0] != "_" and not name.endswith("_seq")]
    assert [name for name in names if f"`{name}" not in page + REFERENCE] == []


def test_every_setting_and_command_is_in_the_reference():
    def commands(prefix, command):
        children = getattr(command, "commands", {})
        return [c for n, sub in children.items() for c in commands(f"{prefix} {n}", sub)] or [
            prefix
        ]

    names = list(Settings.model_fields)
    for program, app in (("cmr", cmr_app), ("gridbatch", gridbatch_app)):
        names += commands(program, typer.main.get_command(app))
    assert [name for name in names if not re.search(rf"`{name}\b", REFERENCE)] == []
