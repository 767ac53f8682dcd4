"""`partition_by`: who can read it back, what it may replace, and what a cut-off job leaves."""

import datetime as dt
import os
from pathlib import Path
from types import SimpleNamespace

import duckdb
import polars as pl
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import cmr
import gridbatch_ops as gb
from cmr.connectors import destinations, swapping
from cmr.connectors.destinations import Destination, PartitionedDestination
from cmr.execute import sort
from cmr.formats.hive_paths import partition_path
from cmr.formats.output_folders import files_in
from cmr.formats.partition_files import partition_files
from cmr.formats.table_writing import parquet_format
from cmr.formats.writing import Layout
from cmr.protocol.records import File
from cmr.services.routing import RoutingStore, absolute
from tests.formats.direct import Direct, put

AWKWARD = ["..", "../../up", "a/b", "a b+c", "50%", "%2F", "k=v", "\u00e9\n", "NULL", "*?[", None]
store = RoutingStore()


class Writing:
    """The publishing of one job, to be taken step by step. `rows` has a text for each folder."""

    def __init__(self, number, rows, overwrite="partitions", types=("Int64",), **options):
        job = f"270101-00000{number}-aaaaaaaaaa"
        scratch, keys = absolute(f"scratch/{job}"), options.pop("keys", ("k",))
        files = [
            File(folder, put(f"{scratch}/{n}", text), len(text), 1)
            for n, (folder, text) in enumerate(rows.items())
        ]
        self.to = PartitionedDestination(absolute("out"), ".txt", overwrite, keys=keys, **options)
        access = SimpleNamespace(store=store, call=lambda *_: True)
        self.plan = self.to.prepare(access, job, files, f"{scratch}/marker", types)

    def copy(self):
        self.to.copy(store, self.plan)
        store.delete([move.staged for move in self.plan.moves])
        return self

    def finish(self):
        self.copy().to.seal(store, self.plan)


def lines(path="out"):
    return sorted(Direct().lines(path))


def on_disk():
    return sorted(path.read_text() for path in Path().glob("out/*=*/**/[!._]*") if path.is_file())


def test_awkward_values_stay_inside_and_are_read_back_equal_everywhere():
    frame = pl.DataFrame({"n": range(3 * len(AWKWARD)), "k": AWKWARD * 3})
    cmr.configure(split_bytes=100)
    gb.from_frame(frame).write_parquet("lake/out", partition_by="k")
    assert os.listdir("lake") == ["out"]
    assert len(list(Path("lake/out").glob("k=*/*"))) == len(AWKWARD)
    for found in (
        Direct().parquet("lake/out"),
        pl.read_parquet("lake/out/"),
        pl.DataFrame(pq.read_table("lake/out").to_pydict()),
        duckdb.sql("from 'lake/out/*/*.parquet'").pl(),
    ):
        assert_frame_equal(found.sort("n"), frame)
    assert Direct().parquet("lake/out/k=a%2Fb")["n"].to_list() == [2, 13, 24]


def test_keys_keep_their_types_and_only_written_partitions_are_replaced(root):
    frame = pl.DataFrame(
        {
            "n": [1, 2],
            "code": ["1", "2"],
            "small": pl.Series([-1, None], dtype=pl.Int8),
            "truth": [True, False],
            "day": [dt.date(1, 1, 1), None],
            "at": pl.Series([10**18 + 1, 0]).cast(pl.Datetime("ns")),
        }
    )
    gb.from_frame(frame).write_csv(root, partition_by=frame.columns[1:])
    changed = gb.from_frame(frame[1:].with_columns(n=3))
    changed.write_csv(root, partition_by=frame.columns[1:], overwrite="partitions")
    assert_frame_equal(Direct().csv(root), frame.with_columns(n=pl.Series([1, 3])))


def test_a_workspace_on_aws_fills_a_local_folder(aws_workspace):
    cmr.configure(workspace=aws_workspace)
    frame = pl.DataFrame({"n": [1, 2], "k": ["1", "2"]})
    gb.from_frame(frame).write_parquet("out", partition_by="k")
    assert_frame_equal(Direct().parquet("out"), frame)
    gb.from_frame(frame).write_csv("one.csv", single_file=True)
    assert Path("one.csv").read_text() == "n,k\n1,1\n2,2\n"


def test_an_empty_table_shows_its_columns_but_replaces_no_partition():
    frame = pl.DataFrame({"n": [1], "k": pl.Series([None], dtype=pl.Int32)})
    gb.from_frame(frame).write_parquet("out", partition_by="k")
    nothing = gb.from_frame(frame).filter(pl.col("n") < 0)
    nothing.write_parquet("out", partition_by="k", overwrite="partitions")
    assert_frame_equal(Direct().parquet("out"), frame)
    nothing.write_parquet("out", partition_by="k", overwrite=True)
    assert_frame_equal(Direct().parquet("out"), frame.clear())


def test_only_a_huge_partition_is_shared_between_tasks_and_it_keeps_its_order():
    order, sizing = sort.Order.by(["k"]), SimpleNamespace(partitions=lambda _: 8)
    parts = [pl.DataFrame({"k": [0, *[1] * 18, 2] * 5}) for _ in range(8)]
    tasks = [
        SimpleNamespace(id=SimpleNamespace(number=n), request=SimpleNamespace(task_count=8))
        for n in range(8)
    ]
    sample = sort.Sample(SimpleNamespace(read=lambda part, _: [part]), order, sizing, True)

    def ranges(size_bytes):
        for part, task in zip(parts, tasks, strict=True):
            sample.run((part, 800, size_bytes), task)
        planner = SimpleNamespace(plan_note=lambda _: 8, notes=lambda _: [t.note for t in tasks])
        route = sort.by_ranges(order, 0, planner).route
        routed = (p.with_columns(to=route(p, 8, t)) for p, t in zip(parts, tasks, strict=True))
        return dict(pl.concat(routed).group_by("k").agg("to").iter_rows())

    huge = ranges(10 * sort.WORTH_SHARING_BYTES)
    assert (len({*huge[0]}), len({*huge[2]}), huge[1]) == (1, 1, sorted(huge[1]))
    assert len({*huge[1]}) >= 7
    assert len({*ranges(sort.WORTH_SHARING_BYTES)[1]}) == 1


def test_a_partition_is_cut_by_rows_and_by_memory_and_not_by_frames():
    frame = pl.DataFrame({"k": [None] * 5 + [1] * 1000})

    def heights(**limits):
        files = list(partition_files(frame.iter_slices(3), ["k"], Direct().task(), **limits))
        assert_frame_equal(pl.concat(rows for _, rows in files), frame)
        return [(*values, rows.height) for values, rows in files]

    assert heights() == [(None, 5), (1, 1000)]
    assert heights(max_rows=400) == [(None, 5), (1, 400), (1, 400), (1, 200)]
    assert 400 < max(height for _, height in heights(max_bytes=4000)) < 600


@pytest.mark.parametrize("value", ["", "__HIVE_DEFAULT_PARTITION__", "/" * 85])
def test_a_value_that_would_not_come_back_is_refused(value):
    with pytest.raises(cmr.DataError, match="partition column 'k'"):
        partition_path(["k"], [value])


def test_a_date_that_would_not_come_back_is_refused():
    frame = pl.DataFrame({"n": [1], "k": pl.Series([3_000_000]).cast(pl.Date)})
    format = parquet_format()._replace(layout=Layout(("k",)))
    with pytest.raises(cmr.DataError, match="year outside"):
        list(format.step(iter([frame]), Direct().task()))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"partition_by": "nope"}, "partition_by: there is no column"),
        ({"partition_by": "x"}, "is Float64"),
        ({"partition_by": "_k"}, "pass over"),
        ({"partition_by": ["k", "k"]}, "different columns"),
        ({"partition_by": pl.col("k")}, "a column's name"),
        ({"partition_by": "k", "single_file": True}, "one file"),
        ({"overwrite": "partitions"}, "needs partition_by"),
        ({"overwrite": "append"}, "not 'append'"),
        ({"max_rows_per_file": 0}, "from 1"),
    ],
)
def test_bad_options_are_refused_before_there_is_a_job(options, cause):
    with pytest.raises(cmr.UsageError, match=cause):
        gb.from_frame(pl.DataFrame({"k": [1], "_k": [1], "x": [0.5]})).write_csv("out", **options)


@pytest.mark.parametrize("may_swap", [True, False])
def test_sparks_partitions_are_replaced_however_they_are_spelt(may_swap):
    theirs = ["k=01/part-0-x.c000.txt", "k=01/.part-0-x.c000.txt.crc", "k=01/_SUCCESS", "k=1/000_0"]
    kept = ["k=2/part-0.txt", "k=2/_SUCCESS", "k=1/.notes", "README"]
    for name in (*theirs, *kept, "_SUCCESS"):
        put(f"out/{name}", name)
    Writing(1, {"k=1": "new"}, may_swap=may_swap).finish()
    assert {n for n in files_in(store, absolute("out")) if "270101" not in n} == {*kept, "_SUCCESS"}
    assert (lines(), Path("out/k=01").exists()) == (["k=2/part-0.txt", "new"], False)


@pytest.mark.parametrize(
    ("theirs", "overwrite", "cause"),
    [
        ("j=1/part-0", "partitions", "not partitioned by k"),
        ("k=2/j=1/part-0", "partitions", "not partitioned by k"),
        ("part-0", "partitions", "not partitioned by k"),
        ("k=1/notes.doc", "partitions", "not known to be a part file"),
        ("k=2/part-0", True, "did not write"),
        ("report/part-00000-260101-000000-aaaaaaaaaa.txt", True, "did not write"),
        ("j=1/part-00000-260101-000000-aaaaaaaaaa.txt", True, "did not write"),
        ("k=2/part-0", False, "already holds"),
    ],
)
def test_what_would_be_mixed_or_lost_is_refused(theirs, overwrite, cause):
    put(f"out/{theirs}", "theirs")
    with pytest.raises(cmr.UsageError, match=cause):
        Writing(1, {"k=1": "new"}, overwrite)


def test_a_partitioned_output_is_not_replaced_by_mistake():
    Writing(1, {"k=1": "old"}).finish()
    with pytest.raises(cmr.UsageError, match="as Int64, and this table has it as String"):
        Writing(2, {"k=a": "new"}, types=["String"])
    for folder, cause in (("out", "Pass partition_by"), ("out/k=1", "larger output")):
        with pytest.raises(cmr.UsageError, match=cause):
            cmr.from_items(["new"]).write_text(folder, overwrite=True)
    Writing(3, {"j=a": "new"}, True, ["String"], keys=("j",)).finish()
    assert (lines(), sorted(os.listdir("out"))) == (["new"], ["_SUCCESS", "_cmr.3", "j=a"])


@pytest.mark.parametrize("committed", [False, True])
def test_a_job_that_was_cut_off_is_all_there_or_not_at_all_and_the_next_tidies_up(committed):
    Writing(1, {"k=1": "old 1", "k=2": "old 2"}).finish()
    cut_off = Writing(2, {"k=1": "new 1", "k=3": "new 3"}, may_swap=False).copy()
    if committed:
        put(cut_off.plan.marker.final, "")
    wanted = ["new 1", "new 3", "old 2"] if committed else ["old 1", "old 2"]
    assert (lines(), lines("out/k=*/*.txt"), lines("out/k=1")) == (wanted, wanted, wanted[:1])
    Writing(3, {"k=4": "z"}).finish()
    assert lines() == on_disk() == [*wanted, "z"]
    assert len(os.listdir("out/_cmr.3")) == 1


def test_a_whole_overwrite_that_was_cut_off_spares_what_others_add_and_hidden_folders():
    Writing(1, {"k=1": "old"}).finish()
    backup = put("out/_backup/k=1/part-00000-260101-000000-aaaaaaaaaa.txt", "backup")
    put(Writing(2, {"k=2": "new"}, True).copy().plan.marker.final, "")
    put("out/k=3/part-0", "theirs")
    Writing(3, {"k=4": "z"}).finish()
    assert (lines(), on_disk(), Path(backup).exists()) == (*[["new", "theirs", "z"]] * 2, True)


def test_an_unfinished_or_newer_output_is_refused():
    Writing(1, {"k=1": "new"}, may_swap=False).copy()
    for path in ("out", "out/k=1"):
        with pytest.raises(cmr.DataError, match="unfinished"):
            lines(path)
    put("out/_cmr.4/x", "")
    with pytest.raises(cmr.DataError, match="newer cmr"):
        lines()


def test_a_listing_that_a_commit_overtakes_is_made_again(monkeypatch):
    Writing(1, {"k=2": "old"}).finish()
    walk, later = RoutingStore.walk, [Writing(2, {"k=1": "new 1", "k=2": "new 2"})]

    def overtaken(self, folder):
        for entry in walk(self, folder):
            yield entry
            if later and "_cmr.3" in entry.url:
                later.pop().finish()

    monkeypatch.setattr(RoutingStore, "walk", overtaken)
    assert lines() == ["new 1", "new 2"]


def before_the_swap(monkeypatch, act):
    exchange = swapping._exchange

    def once(*folders):
        monkeypatch.setattr(swapping, "_exchange", exchange)
        act()
        exchange(*folders)

    monkeypatch.setattr(swapping, "_exchange", once)


def test_a_local_folder_is_swapped_whole_with_the_users_files_and_permissions(monkeypatch):
    Writing(1, {"k=1": "old 1", "k=2": "old 2", "k=3": "old 3"}).finish()
    put("out/README", "before")
    for folder in ("out", "out/k=1", "out/k=3"):
        os.chmod(folder, 0o750)
    seen = []
    before_the_swap(monkeypatch, lambda: (seen.extend(on_disk()), put("out/LATE", "meanwhile")))
    writing = Writing(2, {"k=1": "new 1", "k=2": "new 2"}).copy()
    assert (seen, on_disk()) == (["old 1", "old 2", "old 3"], ["new 1", "new 2", "old 3"])
    writing.finish()
    assert on_disk() == ["new 1", "new 2", "old 3"]
    assert [Path("out", name).read_text() for name in ("README", "LATE")] == ["before", "meanwhile"]
    assert {os.stat(folder).st_mode & 0o777 for folder in ("out", "out/k=1", "out/k=3")} == {0o750}
    assert not list(Path().glob(".cmr-draft*"))


def test_a_plain_output_is_swapped_too():
    def written(job):
        file = File("", absolute(put(job, job)), len(job), 1)
        to, access = Destination(absolute("out"), ".txt", True), SimpleNamespace(store=store)
        to.copy(store, plan := to.prepare(access, job, [file], absolute("marker")))
        return to, plan

    to, plan = written("270101-000000-aaaaaaaaaa")
    to.seal(store, plan)
    put("out/README", "mine")
    written(new := "270101-000000-bbbbbbbbbb")
    assert sorted(path.read_text() for path in Path("out").iterdir()) == ["", "", new, "mine"]


@pytest.mark.parametrize("most_kept", [0, 1])
def test_a_zombie_cannot_swap_its_draft_in(monkeypatch, most_kept):
    monkeypatch.setattr(swapping, "_MOST_KEPT_FILES", most_kept)
    Writing(1, {"k=1": "first", "k=2": "z"}).finish()
    zombie = Writing(2, {"k=1": "second"})

    def overtake():
        store.delete([zombie.plan.marker.staged, zombie.plan.moves[0].staged])
        Writing(3, {"k=1": "third"}).finish()

    before_the_swap(monkeypatch, overtake)
    with pytest.raises(cmr.DataError, match="is gone"):
        zombie.copy()
    assert lines() == on_disk() == ["third", "z"]


@pytest.mark.parametrize("hours", [["1"], ["1", "2"]])
def test_one_day_of_a_large_lake_is_swapped_and_a_retry_cannot_undo_it(monkeypatch, hours):
    def writing(number, rows):
        return Writing(number, rows, types=["Int64"] * 2, keys=("k", "h"))

    monkeypatch.setattr(swapping, "_MOST_KEPT_FILES", 0)
    writing(1, {"k=2/h=1": "stays"} | {f"k=1/h={h}": "old" for h in hours}).finish()
    job = writing(2, {f"k=1/h={h}": "new" for h in hours})
    for step in (job.copy, job.copy, job.finish):
        step()
        assert lines() == on_disk() == [*["new"] * len(hours), "stays"]
    assert not list(Path().glob(".cmr-draft*"))


@pytest.mark.parametrize("step", ["_make_like", "_exchange"])
def test_no_attempt_swaps_a_partition_once_another_has_begun_to_copy(monkeypatch, step):
    Writing(1, {"k=1": "old", "k=2": "stays"}).finish()
    job, real, announce = (
        Writing(2, {"k=1": "new"}),
        getattr(swapping, step),
        destinations._announce,
    )
    monkeypatch.setattr(Destination, "_swap_whole", lambda *_: False)

    def die(*arguments):
        announce(*arguments)
        raise SystemExit

    def overtaken(*folders):
        monkeypatch.setattr(swapping, step, real)
        with monkeypatch.context() as other:
            other.setattr(swapping, "_MOST_KEPT_FILES", -1)
            other.setattr(destinations, "_announce", die)
            with pytest.raises(SystemExit):
                job.to.copy(store, job.plan)
        real(*folders)

    monkeypatch.setattr(swapping, step, overtaken)
    job.copy()  # The job is then abandoned, and the next one undoes it.
    Writing(3, {"k=3": "z"}).finish()
    assert lines() == on_disk() == ["old", "stays", "z"]
    assert not list(Path().glob(".cmr-draft*"))


@pytest.mark.parametrize(("written", "overwrite"), [("k=1", "partitions"), ("k=2", True)])
def test_nothing_is_replaced_through_a_symbolic_link(written, overwrite):
    put("archive/part-00000-260101-000000-aaaaaaaaaa-k1.txt", "another lake's")
    os.mkdir("out")
    os.symlink("../archive", "out/k=1")
    with pytest.raises(cmr.UsageError, match="k=1 is a symbolic link"):
        Writing(1, {written: "new"}, overwrite)


def test_a_key_is_widened_only_to_a_type_that_holds_the_old_values():
    Writing(1, {"k=1": "old"}, types=["UInt64"]).finish()
    assert Writing(2, {"k=2": "new"}, types=["UInt8"]).plan.marker.final.endswith("_UInt64")
    with pytest.raises(cmr.UsageError, match="as UInt64, and this table has it as Int64"):
        Writing(3, {"k=2": "new"})


@pytest.mark.parametrize(("kind", "replaced"), [("Int64", 1), ("String", 0)])
def test_a_folder_spelt_null_is_the_null_partition_unless_the_key_is_text(kind, replaced):
    put("out/k=NULL/part-0", "old")
    writing = Writing(1, {partition_path(["k"], [None]): "new"}, types=[kind])
    assert len(writing.plan.old_parts) == replaced


def test_our_partitions_keep_their_keys_beside_files_that_hold_the_keys():
    frame = pl.DataFrame({"k": [1, 2], "n": [10, 20]}).cast({"k": pl.Int8})
    frame.write_parquet("out", partition_by="k")
    gb.from_frame(frame[1:]).write_parquet("out", partition_by="k", overwrite="partitions")
    assert_frame_equal(Direct().parquet("out"), frame)
    assert (2,) in Direct().parquet("out", ["k"], [pl.col("k") == 2]).rows()


def test_a_partition_is_corrected_from_its_own_folder_but_not_from_the_root():
    Writing(1, {"k=0": "n\n1\n"}).finish()
    options = {"partition_by": "k", "overwrite": "partitions"}
    with pytest.raises(cmr.UsageError, match="inside the input"):
        gb.read_csv("out").write_csv("out", **options)
    gb.read_csv("out/k=0").with_columns(n=pl.col("n") + 1, k=0).write_csv("out", **options)
    assert Direct().csv("out").rows() == [(2, 0)]
