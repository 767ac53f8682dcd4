"""What counts as a change. Each case compiles a script twice, and runs no job."""

import importlib
import sys
import textwrap
from pathlib import Path

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from cmr.client import actions, submit
from cmr.shipping import modules, reach
from cmr.shipping.reach import Code

FILES = {
    "job.py": """
        import os
        import functools
        import helpers
        from helpers import Scale
        from package import tools
        LIMITS, NAMES = {"most": [3]}, {"a", "b", "c"}

        def inner(n):
            return n + 1

        class Model:
            weight = 2
            @functools.cache
            def __call__(self, n):
                return n * self.weight

        def first(line, default=5):
            import lazy
            n = inner(len(line)) + LIMITS["most"][0] + len(NAMES) + Model()(1) + helpers.used(1)
            return n + Scale().of(tools.tool()) + lazy.LATE, os.environ["MODEL"], os.getenv("A_KEY")

        def last(n):
            return helpers.only_for_last(n)

        rows = gb.read_csv("in.csv").select(pl.col("a").map_elements(helpers.in_polars, pl.Int64))
        lines = cmr.read_text("in.txt").union(rows.to_dataset())
        dataset = lines.map(first, retries=1).map(last)
    """,
    "helpers.py": """
        import deep
        import json, time
        from package import plugins
        OFFSET = 10
        PROMPT = open("prompt.txt").read()
        SETTINGS = json.loads(open("settings.json").read())
        STARTED = time.time()
        LOAD_SECONDS = time.time() - STARTED
        TABLE = {}
        TABLE["x"] = 100
        def used(n):
            return deep.deepest(n) + OFFSET + TABLE["x"] + len(PROMPT) + SETTINGS["n"]
        def only_for_last(n):
            return n, "last"
        def in_polars(n):
            return sum([n, 17])
        class Scale:
            def of(self, n):
                return n * 7
    """,
    "deep.py": "HOOKS = {}\ndef deepest(n):\n return HOOKS, n - 4\ndef unused():    return 8\n",
    "lazy.py": "LATE = 6\n",
    "package/__init__.py": "",
    "package/tools.py": "from .base import BASE\ndef tool():\n    return BASE\n",
    "package/base.py": "BASE = 9\n",
    "package/plugins.py": "import deep\ndef hook():\n    return 5\ndeep.HOOKS['p'] = hook\n",
    "settings.json": '{"n": 1}',
    "prompt.txt": "Label this",
    "in.txt": "a\n",
    "in.csv": "a\n1\n",
}
OWN = ("helpers", "deep", "lazy", "package", "package.tools", "package.base", "package.plugins")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("MODEL", "small")
    monkeypatch.setenv("A_KEY", "old" * 8)
    for module in (modules, reach):  # Or the tests themselves would count.
        monkeypatch.setattr(module, "local_modules", lambda: [n for n in OWN if n in sys.modules])
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))
    yield
    forget()


def forget():
    for name in OWN:
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


def fingerprint(monkeypatch):
    """That of the stage which calls `first`."""
    forget()
    monkeypatch.setattr("cmr.shipping.capture._new_token", lambda kind: kind.__name__)
    held, path = {"__name__": "__main__", "cmr": cmr, "gb": gb, "pl": pl}, Path("job.py").absolute()
    exec(compile(path.read_text(), str(path), "exec"), held)
    compiled = actions.rehearse(held["dataset"].node)
    code = Code.now(submit._pickled(compiled)[1], compiled.job.settings)
    return compiled.fingerprints(code)[-2].own


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new, 1))


@pytest.mark.parametrize(
    ("name", "old", "new", "named"),
    [
        ("job.py", "len(line)", "len(line * 2)", "the code of first"),
        ("job.py", "default=5", "default=6", "used by first"),
        ("job.py", "n + 1", "n + 2", "used by first"),
        ("job.py", "[3]", "[4]", "used by first"),
        ("job.py", '"c"', '"d"', "used by first"),
        ("job.py", "weight = 2", "weight = 3", "used by first"),
        ("job.py", "LIMITS, ", "helpers.OFFSET = 11\nLIMITS, ", "the value of helpers.OFFSET"),
        ("job.py", "lines.map(", "lines.filter(bool).map(", "its steps"),
        ("helpers.py", "OFFSET = 10", "OFFSET = 11", "the module helpers"),
        ("helpers.py", "= 100", "= 101", "the module helpers"),
        ("helpers.py", "n * 7", "n * 8", "the module helpers"),
        ("helpers.py", "17", "18", "the module helpers"),
        ("deep.py", "n - 4", "n - 5", "the module deep"),
        ("lazy.py", "6", "7", "the module lazy"),
        ("package/base.py", "9", "8", "the module package.base"),
        ("package/plugins.py", "5", "6", "the module package.plugins"),
        ("prompt.txt", "this", "that", "the value of helpers.PROMPT"),
        ("settings.json", "1", "2", "the value of helpers.SETTINGS"),
        ("job.py", "n * self", "n + self", "used by first"),
        ("in.txt", "a", "ab", "the input (text from"),
        ("in.csv", "1", "12", "the input (CSV from"),
    ],
)
def test_a_change_is_never_missed_and_is_named(name, old, new, named, monkeypatch):
    before = fingerprint(monkeypatch)
    edit(name, old, new)
    assert named in " ".join(fingerprint(monkeypatch).changes_since(before))


def test_what_a_stage_cannot_reach_is_no_change_but_a_variable_that_it_reads_is(monkeypatch):
    before = fingerprint(monkeypatch)
    edit("job.py", "import os", "# A remark.\n\nimport os, json")
    edit("job.py", "retries=1", "retries=2, concurrency=8, gpus=1")
    edit("job.py", "only_for_last(n)", "only_for_last(n + 1)")
    edit("helpers.py", "import deep", '"""Words."""\nimport deep\nimport re\nNEW = 1')
    edit("helpers.py", '"last"', "NEW")
    edit("deep.py", "return 8", "return 9")
    monkeypatch.setenv("A_KEY", "new" * 8)
    cmr.configure(slots=7)
    assert fingerprint(monkeypatch).changes_since(before) == []
    monkeypatch.setenv("MODEL", "large")
    assert fingerprint(monkeypatch).changes_since(before) == ["the variable MODEL"]


def test_code_that_makes_up_names_reaches_everything(monkeypatch):
    edit("helpers.py", "deep.deepest(n)", 'getattr(deep, "un" + str(n))()')
    before = fingerprint(monkeypatch)
    edit("deep.py", "return 8", "return 9")
    assert fingerprint(monkeypatch).changes_since(before) == ["the module deep"]
