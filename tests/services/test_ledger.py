"""What every implementation of `Ledger` must do."""

import asyncio

import pytest

from cmr.services.interfaces import LedgerKey

KEY = LedgerKey("job", "status")


@pytest.fixture
def ledger(workspace):
    return workspace.ledger


async def together(calls):
    return await asyncio.gather(*calls)


def test_a_swap_needs_the_old_text(ledger, run):
    assert not run(ledger.swap(KEY, "absent", "x"))
    assert not run(ledger.swap(KEY, "", "x"))
    assert run(ledger.get([KEY])) == [None]
    assert run(ledger.swap(KEY, None, ""))
    assert run(ledger.get([KEY])) == [""]
    assert not run(ledger.swap(KEY, None, "x"))
    assert run(ledger.swap(KEY, "", "é😀"))
    assert not run(ledger.swap(KEY, "", "x"))
    assert run(ledger.get([KEY])) == ["é😀"]


def test_one_of_many_racing_swaps_wins(ledger, run):
    won = run(together(ledger.swap(KEY, None, f"{n}") for n in range(12)))
    assert sum(won) == 1
    assert run(ledger.get([KEY])) == [f"{won.index(True)}"]


def test_many_rows_are_read_in_order_and_deleted(ledger, run):
    keys = [LedgerKey(f"group {n % 3}", f"{n}") for n in range(230)]
    texts = {key: f"text {key.name}" for key in keys[::10]}
    run(together(ledger.swap(key, None, text) for key, text in texts.items()))
    asked = [keys[0], *reversed(keys), keys[0]]
    assert run(ledger.get(asked)) == [texts.get(key) for key in asked]
    run(ledger.delete([keys[1], *keys[1:]]))
    assert run(ledger.get(keys)) == ["text 0"] + [None] * 229


def test_nothing_may_be_asked(ledger, run):
    run(ledger.delete([]))
    assert run(ledger.get([])) == run(ledger.members([])) == []


def test_a_set_holds_each_member_once(ledger, run):
    assert run(ledger.add(KEY, 0)) == run(ledger.add(KEY, 0)) == {0}
    assert run(ledger.add(KEY, 2**53 + 1)) == {0, 2**53 + 1}
    assert run(ledger.members([LedgerKey("other"), KEY])) == [set(), {0, 2**53 + 1}]
    run(ledger.delete([KEY]))
    assert run(ledger.members([KEY])) == [set()]


def test_some_racing_adder_sees_the_whole_set(ledger, run):
    seen = run(together(ledger.add(KEY, n) for n in range(12)))
    assert all(n in members for n, members in enumerate(seen))
    assert set(range(12)) in seen


def test_a_group_lists_its_own_text_rows_in_order(ledger, run):
    names = ["name", "count", "é" * 512, "10", "9", "Z", "a b/#:c", "😀", "\uffee"]
    for name in names:
        run(ledger.swap(LedgerKey("state", name), None, name[:3]))
    run(ledger.swap(LedgerKey("state2", "x"), None, "another group"))
    run(ledger.add(LedgerKey("state", "set"), 1))
    assert list(run(ledger.rows("state")).items()) == [(name, name[:3]) for name in sorted(names)]
    assert run(ledger.rows("stat")) == {}
