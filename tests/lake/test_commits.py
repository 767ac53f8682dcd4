"""A commit that is repeated, loses its reply, or meets another writer."""

import polars as pl
import pytest

import gridbatch_ops as gb
from cmr.errors import ServiceError, UnavailableError, UsageError
from cmr.lake import committing
from cmr.lake.committing import Transaction
from cmr.lake.delta.log import DeltaVersion
from cmr.lake.iceberg.log import IcebergVersion
from cmr.lake.writing import LakeWriter
from tests.lake.tables import Delta, Iceberg, rows


def day(name, *ids):
    return pl.DataFrame({"id": ids, "day": name})


def ids(table):
    return sorted(table.they_read()["id"])


@pytest.fixture
def table(kind):
    table = kind(day("a", 1).schema, ["day"])
    table.they_append(pl.concat([day("a", 1), day("b", 2)]))
    return table


@pytest.fixture
def prepare(monkeypatch):
    """Runs a write up to its commit, and gives that as a function."""
    monkeypatch.setattr(committing, "_LONGEST_PAUSE_SECONDS", 0)

    def prepared(write, *arguments, **options):
        held = []

        def hold(self, store, job, layout, find_files):
            files = find_files()
            held.append(lambda: commit(self, store, job, layout, lambda: files))

        commit = Transaction.commit
        with monkeypatch.context() as patch:
            patch.setattr(Transaction, "commit", hold)
            write(*arguments, **options)
        return held[0]

    return prepared


def around_the_next_offer(monkeypatch, kind, act):
    """`act` gets the offer of a version, once the table has been loaded and checked."""
    version = DeltaVersion if kind is Delta else IcebergVersion
    real = version.commit

    def once(*arguments):
        monkeypatch.setattr(version, "commit", real)
        return act(lambda: real(*arguments))

    monkeypatch.setattr(version, "commit", once)


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_two_attempts_at_once_commit_once(kind, table, prepare, monkeypatch, mode):
    commit = prepare(table.write, day("a", 3), mode)

    def overtaken(offer):
        commit()
        table.they_append(day("a", 4))
        return offer()

    around_the_next_offer(monkeypatch, kind, overtaken)
    commit()
    assert ids(table) == [1, 2, 3, 4][2 * (mode != "append") :]


def test_on_s3_too_a_delta_version_is_made_only_once(aws_bucket, prepare, monkeypatch):
    uri = f"{aws_bucket}/t"
    for id in (1, 2):
        commit = prepare(gb.from_frame(day("a", id)).write_delta, uri, mode="append")
        other = prepare(gb.from_frame(day("a", -id)).write_delta, uri, mode="append")
        around_the_next_offer(monkeypatch, Delta, lambda offer, first=other: first() or offer())
        commit()
    assert sorted(rows(gb.read_delta(uri))["id"]) == [-2, -1, 1, 2]


def test_a_lost_reply_is_doubt_and_the_retry_adds_nothing(kind, table, prepare, monkeypatch):
    commit = prepare(table.write, day("a", 3), "partitions")

    def lost(offer):
        offer()
        raise ConnectionResetError

    around_the_next_offer(monkeypatch, kind, lost)
    with pytest.raises(UnavailableError, match="It is not known whether"):
        commit()
    table.they_append(day("a", 4))
    if kind is Iceberg:
        older = [each.snapshot_id for each in table.theirs.snapshots()[:-1]]
        table.theirs.maintenance.expire_snapshots().by_ids(older).commit()
    commit()
    assert ids(table) == [2, 3, 4]


def test_an_append_goes_through_other_changes(kind, table, prepare, monkeypatch):
    commit = prepare(table.write, day("a", 3))

    def overtaken(offer):
        table.they_append(day("a", 4))
        table.they_add_a_column()
        return offer()

    around_the_next_offer(monkeypatch, kind, overtaken)
    commit()
    assert ids(table) == [1, 2, 3, 4]


def test_only_changes_to_what_is_replaced_conflict(kind, table, prepare, monkeypatch):
    whole = prepare(table.write, day("a", 3), "overwrite")
    of_a, of_b = (prepare(table.write, day(name, 5), "partitions") for name in "ab")

    def overtaken(offer):
        table.they_append(day("b", 4))
        return offer()

    around_the_next_offer(monkeypatch, kind, overtaken)
    for commit in (of_b, whole):
        with pytest.raises(UsageError, match="another writer has changed rows"):
            commit()
    of_a()
    assert ids(table) == [2, 4, 5]


def test_an_overwrite_goes_by_the_version_that_it_read(table, monkeypatch):
    begun = LakeWriter.begun

    def late(*arguments):
        table.they_append(day("c", 3))
        return begun(*arguments)

    monkeypatch.setattr(LakeWriter, "begun", late)
    with pytest.raises(Exception, match="another writer has changed rows"):
        table.write(table.read(), "overwrite")
    assert ids(table) == [1, 2, 3]


def test_two_jobs_create_one_delta_table(prepare, monkeypatch):
    first, second, third = (
        prepare(gb.from_frame(day("a", n)).write_delta, "t", mode=mode)
        for n, mode in enumerate(["append", "append", "overwrite"])
    )
    other = prepare(gb.from_frame(pl.DataFrame({"x": [1]})).write_delta, "t", mode="append")
    around_the_next_offer(monkeypatch, Delta, lambda offer: second() or offer())
    first()
    for commit, change in ((third, "changed rows"), (other, "changed its columns")):
        with pytest.raises(UsageError, match=change):
            commit()
    first()
    assert sorted(pl.read_delta("t")["id"]) == [0, 1]


def test_a_constraint_that_came_meanwhile_is_not_passed_over(prepare):
    table = Delta(day("a", 1).schema)
    commit = prepare(table.write, day("a", -1))
    table.theirs.alter.add_constraint({"positive": "id > 0"})
    with pytest.raises(UsageError, match="CHECK constraint 'positive'"):
        commit()


def test_a_table_that_cannot_be_found_may_have_the_rows(prepare):
    table = Iceberg(day("a", 1).schema)
    commit = prepare(table.write, day("a", 1))
    commit()
    table.catalog.rename_table(table.name, "n.renamed")
    with pytest.raises(ServiceError, match="It is not known whether"):
        commit()


def test_a_delta_version_that_has_expired(prepare):
    brief = {"delta.checkpointInterval": "2", "delta.logRetentionDuration": "interval 0 seconds"}
    table = Delta(day("a", 1).schema, **brief)
    commit = prepare(table.write, day("a", 1), "overwrite")
    table.write(day("a", 2))
    with pytest.raises(UsageError, match="Nothing was written"):
        commit()
    with pytest.raises(UsageError, match=r"Version 0 of .* has expired"):
        rows(table.read(0))
