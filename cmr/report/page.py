"""The report as one HTML file. Facts reach it as JSON, and its script writes them only as text."""

import json
from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from cmr.services.embedded.folder import local_errors

_SCRIPTS = ("dom.js", "timeline.js", "job.js", "job_list.js", "page.js")


@cache
def _asset(*names: str) -> str:
    return "".join(files(__package__).joinpath(name).read_text("utf-8") for name in names)


def render(facts: dict[str, Any], *, live: bool = False) -> str:
    """A job's facts or a list of jobs. A live page asks its server for them again and again."""
    style, script = _asset("page.css"), _asset(*_SCRIPTS)
    policy = [
        "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:",
        f"style-src {_hash(style)}; script-src {_hash(script)}",
        "require-trusted-types-for 'script'",
        *(["connect-src 'self'"] if live else []),
    ]
    # With no `<` in it, no text can end the element that holds it.
    data = json.dumps({"live": live, "facts": facts}, separators=(",", ":")).replace("<", "\\u003c")
    page = Template(_asset("page.html"))
    return page.substitute(policy="; ".join(policy), style=style, script=script, data=data)


def write_report(path: Path, facts: dict[str, Any]) -> None:
    with local_errors(str(path.parent)):
        path.write_text(render(facts), "utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
