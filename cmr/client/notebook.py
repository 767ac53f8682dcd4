"""How a lazy dataset or table shows in a notebook. Showing one never runs a job."""

from collections.abc import Callable
from html import escape

from cmr.errors import Error


def plan_as_html(kind: str, explain: Callable[[], str]) -> str:
    try:
        plan = explain()
    except Error as error:
        plan = f"{type(error).__name__}: {error}"
    hint = "Nothing has run yet. To see some of it: <code>.head(5).collect()</code>"
    return f"<div><b>A lazy {kind}.</b> {hint}<pre>{escape(plan)}</pre></div>"
