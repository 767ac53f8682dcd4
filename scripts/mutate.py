"""Remove each rule of the protocol in turn, in a copy of the tree, and see a test fail.

    python scripts/mutate.py [WORD...]      the rules whose names hold one of the words, or all

The rules are in `tests/simulator/rules.toml`. It exits with 1 if one can go unnoticed.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COPIED = ("cmr", "gridbatch_ops", "infra", "workers", "scripts", "tests")
TESTS = "tests/simulator"
PYTEST = ("-m", "pytest", "-xq", "--tb=short", "-p", "pytest_timeout", "--timeout=120")
# These would show that the edit is broken, and not that the rule is needed.
BROKEN = re.compile(
    r"^E +(NameError|AttributeError(?!: 'NoneType')|SyntaxError|ImportError|UnboundLocalError)",
    re.MULTILINE,
)


def first_failure(tree, *selection):
    done = subprocess.run(
        [sys.executable, *PYTEST, TESTS, *selection],
        cwd=tree,
        env=os.environ | {"PYTHONPATH": str(tree), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    if done.returncode not in (0, 1) or BROKEN.search(done.stdout):
        raise SystemExit(f"The tests could not run:\n{done.stdout[-3000:]}{done.stderr}")
    failed = re.search(r"^FAILED \S+::(\w+(\[\w+\])?)", done.stdout, re.MULTILINE)
    return failed and failed[1]


def edited(rule):
    text = (ROOT / rule["file"]).read_text()
    for old, new in rule["edits"]:
        if text.count(old) != 1:
            raise LookupError(f"{rule['file']} holds this {text.count(old)} times:\n{old}")
        text = text.replace(old, new)
    return text


def check_quotes(rules):
    """All at once, before any slow test, since each rule must quote the source as it stands."""
    stale = []
    for name, rule in rules.items():
        try:
            edited(rule)
        except LookupError as error:
            stale.append(f"{name}: {error}")
    if stale:
        raise SystemExit("\n\n".join(stale))


def without(rule, tree):
    """The test that fails without the rule. The one that it names is tried first."""
    file = tree / rule["file"]
    original = file.read_text()
    file.write_text(edited(rule))
    try:
        return first_failure(tree, "-k", rule["test"]) or first_failure(tree)
    finally:
        file.write_text(original)


def main(words):
    rules = tomllib.loads((ROOT / "tests/simulator/rules.toml").read_text())
    check_quotes(rules)
    rules = {name: r for name, r in rules.items() if not words or any(w in name for w in words)}
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        for name in COPIED:
            shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", tree)
        named = " or ".join({rule["test"] for rule in rules.values()})
        if failure := first_failure(tree, "-k", named):
            raise SystemExit(f"{failure} fails with every rule in place.")
        unnoticed = 0
        for name, rule in rules.items():
            failure = without(rule, tree)
            unnoticed += not failure
            print(f"| {name} | {f'`{failure}`' if failure else 'NOTHING FAILS'} |", flush=True)
    print(f"{len(rules)} rules, of which {unnoticed} can go unnoticed.")
    return bool(unnoticed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
