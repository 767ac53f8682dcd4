import json
from pathlib import Path

import polars as pl
import pytest

import gridbatch_ops as gb
from cmr.terminal import harmless, plain_output
from tests.conftest import command, python

CODES = "\x1b]0;title\x07\x9b2J\u202e"
SPELT = r"\x1b]0;title\x07\x9b2J\u202e"
SCRIPT = """
import cmr

def fail(text):
    print(text)
    raise ValueError(text)

cmr.read_text("in").map(fail).count()
"""


def shown(done):
    text = done.stdout + done.stderr
    assert not set(text) & set("\x1b\x07\x9b\u202e")
    return text


def test_only_control_characters_change():
    assert harmless(f"{CODES}\r\0\x7f\udc9b") == SPELT + r"\r\x00\x7f\udc9b"
    ordinary = "a\tb\n\\ \u00e9 \u05d0\u200f \U0001f469\u200d\U0001f4bb"
    assert harmless(ordinary + "\r\n") == ordinary + "\n"
    assert plain_output(f"\x1b[1;32m1%\x1b[0m\r2%\r\n{CODES}") == f"1%\n2%\n{SPELT}"


def test_a_failed_job_in_every_command():
    Path("in").mkdir()
    Path("in", CODES).write_text(CODES)
    Path("script.py").write_text(SCRIPT)
    assert python("script.py", check=False).stderr.count(f"ValueError: {SPELT}") == 1
    for name in ("logs", "status", "debug"):
        assert SPELT in shown(command(name, check=False))
    assert json.loads(shown(command("logs", "--json")).splitlines()[0])["text"] == f"{CODES}\n"
    assert CODES in json.loads(shown(command("status", "--json")))["error"]
    assert SPELT in shown(command("status", "-w", CODES, check=False))


@pytest.mark.parametrize("handler", ["raise", "raise SystemError from error"])
def test_an_error_that_ends_a_script(handler):
    code = f"try: cmr.read_text({CODES!a}).count()\nexcept Exception as error: {handler}"
    assert f"/{SPELT}" in shown(python("-c", f"import cmr\n{code}", check=False))


def test_a_dry_run():
    Path(CODES).write_text("a")
    code = f"import cmr; cmr.read_text({CODES!a}).count()"
    assert SPELT in shown(python("-c", code, CMR_DRY_RUN=1))


def test_a_stored_tables_columns_and_values():
    gb.from_frame(pl.DataFrame({CODES: [CODES]})).save("t")
    done = python("-c", "from gridbatch_ops.cli import main; main()", "show", "t")
    assert shown(done).count(SPELT) == 3
