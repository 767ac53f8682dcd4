"""The columns that are ours. A user's selector passes over them, and no result has them."""

import re

HIDDEN = "__cmr_"
_ALIASED_TERM = re.compile(rf'(col\("{HIDDEN}term_\w+"\))\.alias\("[^"]*"\)(?=.)')
_NAME = re.compile(rf"{HIDDEN}(?:term_(\w{{4}})\w{{8}}|by_|)")


def is_hidden(name: str) -> bool:
    return name.startswith(HIDDEN)


def shown(text: str) -> str:
    """With short names for them."""
    return _NAME.sub(r"#\1", _ALIASED_TERM.sub(r"\1", text))
