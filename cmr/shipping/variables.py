"""The environment variables that a user gives a job. Their values may be secrets."""

import os
from collections.abc import Mapping, Sequence

from cmr.errors import UsageError
from cmr.services.interfaces import Span, Store
from cmr.services.records import VersionedModel

_SHORTEST_SECRET = 8  # Hiding every "1" or "true" would ruin a log.


class Variables(VersionedModel):
    values: dict[str, str]


def ship_variables(store: Store, url: str, names: Sequence[str]) -> str | None:
    """Store this process's values of those names. Gives the URL, or `None` for no names."""
    if not names:
        return None
    for place, name in enumerate(names, 1):
        if not name.isidentifier():  # It may be NAME=SECRET, so it is not quoted.
            raise UsageError(f"Item {place} of the setting env is not the name of a variable.")
        if name not in os.environ:
            raise UsageError(f"The job is to have the variable {name}, which is not set here.")
    store.put(url, Variables(values={name: os.environ[name] for name in names}).dump().encode())
    return url


def fetch_variables(store: Store, url: str | None) -> dict[str, str]:
    return Variables.load(store.get(Span(url))).values if url else {}


def redacted(text: str, variables: Mapping[str, str]) -> str:
    for name, value in sorted(variables.items(), key=lambda item: -len(item[1])):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    return text
