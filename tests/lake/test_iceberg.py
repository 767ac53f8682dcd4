"""Iceberg's own features. Delete files are logged by hand, since PyIceberg writes none."""

import datetime as dt
import json
import uuid
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import manifest, types
from pyiceberg.catalog import load_catalog
from pyiceberg.schema import Schema
from pyiceberg.table import update
from pyiceberg.typedef import Record

import gridbatch_ops as gb
from cmr.errors import Error, UsageError
from cmr.lake.iceberg.new_snapshots import NewSnapshot
from tests.lake.tables import EVERY_TYPE, Iceberg, assert_same, files_read, rows

KEYS = pl.DataFrame({"id": [*range(40), None], "n": range(41)})


class DeleteManifest(manifest.ManifestWriterV2):
    def content(self):
        return manifest.ManifestContent.DELETES

    @property
    def _meta(self):
        return super()._meta | {"content": "deletes"}


def log_deletes(table, columns, ids, partition=(), **more):
    """Commits one delete file. `ids` are its columns' field ids."""
    table, path = table.theirs, f"{Path.cwd()}/{uuid.uuid4()}"
    frame = pa.table(columns)
    fields = (
        f.with_metadata({"PARQUET:field_id": str(n)})
        for f, n in zip(frame.schema, ids, strict=True)
    )
    pq.write_table(frame.cast(pa.schema(fields)), path)
    by_position = "pos" in columns
    file = manifest.DataFile.from_args(
        content=1 if by_position else 2,
        file_path=path,
        partition=Record(*partition),
        record_count=len(frame),
        file_size_in_bytes=Path(path).stat().st_size,
        equality_ids=None if by_position else ids,
        **{"file_format": "PARQUET"} | more,
    )
    new, spec = NewSnapshot(table, table.io), table.spec() if partition else table.specs()[0]
    output = table.io.new_output(f"{path}.avro")
    with DeleteManifest(spec, table.schema(), output, new._id, "null") as writer:
        writer.add(manifest.ManifestEntry.from_args(data_file=file))
    new.keep([writer.to_manifest_file(), *table.current_snapshot().manifests(table.io)])
    branch = update.SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=new._id)
    table.catalog.commit_table(
        table, (), (update.AddSnapshotUpdate(snapshot=new.finished("")), branch)
    )


def test_position_and_equality_deletes():
    frame = pl.DataFrame({"id": [0, 1, 2, None] * 2, "p": ["a"] * 4 + ["b"] * 4, "n": range(8)})
    table = Iceberg(frame.schema, ["p"])
    table.write(frame)

    def left():
        return sorted(rows(table.read().select("n"))["n"])

    in_a = next(path for path in table.files() if "p=a" in path)
    log_deletes(
        table, {"file_path": [in_a, "another"], "pos": [1, 2]}, [2147483546, 2147483545], ["a"]
    )
    assert left() == sorted(table.they_read()["n"]) == [0, 2, 3, 4, 5, 6, 7]
    log_deletes(table, {"id": [0, None]}, [1], ["b"])
    assert left() == [0, 2, 3, 5, 6]
    log_deletes(table, {"id": [2]}, [1])  # Of no partition, so of all.
    table.write(pl.DataFrame({"id": [2], "p": "b", "n": 8}))
    assert left() == [0, 3, 5, 8]
    table.write(pl.DataFrame({"id": [2], "p": "b", "n": 9}), "partitions")
    with table.theirs.update_schema() as change:
        change.delete_column("id")
    assert left() == [0, 3, 9]
    log_deletes(table, {"n": [0]}, [3], file_format="ORC")
    with pytest.raises(UsageError, match="a file in ORC"):
        left()
    table.write(frame.drop("id"), "overwrite")
    assert left() == sorted(table.they_read()["n"]) == list(range(8))


def test_columns_go_by_their_ids():
    pair = {"a": 1, "b": 2}
    maps = pl.Series(
        [{"k": pair}, None], dtype=pl.Map(pl.String, pl.Struct({"a": pl.Int64, "b": pl.Int64}))
    )
    frame = pl.DataFrame(
        {"x": [1, 2], "y": [7, 8], "z": 3, "s": [pair, None], "l": [[pair, None], []], "m": maps}
    )
    frame = frame.with_columns(pl.col("x").cast(pl.Int32))
    table = Iceberg(frame.schema)
    table.write(frame)
    before = table.version()
    with table.theirs.update_schema() as change:
        change.update_column("x", types.LongType())
        change.delete_column("z").delete_column("l.element.b")
    for old, new in [("x", "t"), ("y", "x"), ("t", "y"), ("s.a", "c"), ("m.value.b", "c")]:
        with table.theirs.update_schema() as change:
            change.rename_column(old, new)
    with table.theirs.update_schema() as change:
        change.add_column("z", types.LongType()).add_column(("l", "b"), types.StringType())
    assert rows(table.read().filter(pl.col("x") > 2, pl.col("y") < 5)).to_dict(as_series=False) == {
        "y": [1, 2],
        "x": [7, 8],
        "s": [{"c": 1, "b": 2}, None],
        "l": [[{"a": 1, "b": None}, None], []],
        "m": [{"k": {"a": 1, "c": 2}}, None],
        "z": [None, None],
    }
    assert_same(rows(table.read(before)), frame)


def test_files_without_ids_go_by_the_name_mapping():
    table = Iceberg(KEYS.schema)
    KEYS.write_parquet("old.parquet")
    table.theirs.add_files([str(Path("old.parquet").absolute())])
    with table.theirs.update_schema() as change:
        change.rename_column("n", "m")
    assert_same(rows(gb.read_iceberg(table.theirs.metadata_location)), KEYS.rename({"n": "m"}))
    table.theirs.transaction().remove_properties("schema.name-mapping.default").commit_transaction()
    with pytest.raises(Error, match=r"old\.parquet: Its columns have no field ids"):
        rows(table.read())


def test_each_transform_gives_pyicebergs_partition():
    kinds = {
        "bucket[7]": ["int", "money", "long_money", "text", "bytes", "day", "instant"],
        "truncate[3]": ["int", "money", "text", "bytes"],
        "year": ["day"],
        "month": ["instant"],
        "hour": ["local"],
    }
    frame = EVERY_TYPE.drop("list", "map").with_columns(pl.col("int") // 2, at=pl.col("local"))
    fields = [(name, kind, f"{name}_{kind[:4]}") for kind, names in kinds.items() for name in names]
    table = Iceberg(frame.schema, [*fields, ("at", "day"), ("struct.a", "identity", "a")])
    table.write(frame)
    theirs = table.theirs
    for task in theirs.scan().plan_files():
        row = pl.read_parquet(task.file.file_path.removeprefix("file://"), glob=False).row(
            0, named=True
        )
        row["struct.a"] = (row["struct"] or {}).get("a")
        for place, each in enumerate(theirs.spec().fields):
            kind, value = (
                theirs.schema().find_type(each.source_id),
                row[theirs.schema().find_column_name(each.source_id)],
            )
            expected = None if value is None else each.transform.transform(kind)(value)
            assert task.file.partition[place] == expected, each


def test_times_uuids_and_fixed_bytes():
    kinds = {"t": types.TimeType(), "u": types.UUIDType(), "f": types.FixedType(2)}
    schema = Schema(*(types.NestedField(n, *each) for n, each in enumerate(kinds.items(), 1)))
    table = Iceberg(schema, [("t", "bucket[3]"), ("u", "bucket[5]"), "f"])
    frame = pl.DataFrame({"t": [dt.time(1, 2, 3, 4)], "u": uuid.UUID(int=9).bytes, "f": b"ab"})
    table.write(frame)
    found = table.theirs.scan(f"u = '{uuid.UUID(int=9)}' and t = '01:02:03.000004'").to_arrow()
    assert found.to_pylist() == [{"t": frame["t"][0], "u": uuid.UUID(int=9), "f": b"ab"}]
    assert_same(rows(table.read().filter(t=frame["t"][0])), frame)
    with pytest.raises(Error, match="must have 2 bytes"):
        table.write(frame.with_columns(f=b"abc"))


def test_a_bucketed_table_is_indexed():
    theirs, ours = (Iceberg(KEYS.schema, [("id", "bucket[4]")]) for _ in range(2))
    theirs.they_append(KEYS)
    run = ours.write(theirs.read())
    assert not any(stage.may_shuffle for stage in run.stages.all)
    assert len(ours.files()) == 5
    joined = ours.read().join(theirs.read(), "id", nulls_equal=True)
    assert joined.explain().endswith("No shuffle.")
    assert len(rows(joined)) == 41
    other = gb.from_frame(KEYS).distribute("id", 4)
    assert len(rows(ours.read().join(other, "id", nulls_equal=True))) == 41
    assert ours.theirs.scan("id = 17").to_arrow()["n"].to_pylist() == [17]
    assert files_read(ours.read().filter(id=17))[0] == 1


def test_but_not_by_decimals_or_with_files_of_another_spec():
    frame = KEYS.cast({"n": pl.Decimal(9, 2)})
    table = Iceberg(frame.schema, [("n", "bucket[4]")])
    table.write(frame)
    assert table.read().index is None
    with table.theirs.update_spec() as spec:
        spec.add_field("id", "bucket[4]")
    table.write(frame)
    assert table.read().index is None
    assert len(rows(table.read().filter(id=17))) == 2
    with pytest.raises(UsageError, match="files of an earlier partition spec"):
        table.write(frame, "partitions")
    table.write(frame, "overwrite")
    assert table.read().index.columns == ("id",)


def test_the_column_of_an_earlier_partition_has_been_dropped():
    table = Iceberg(KEYS[:3].schema, ["n"])
    table.write(KEYS[:3])
    with table.theirs.update_spec() as spec:
        spec.remove_field("n")
    with table.theirs.update_schema() as change:
        change.delete_column("n")
    table.write(KEYS[3:4].drop("n"))
    assert_same(rows(table.read()), KEYS[:4].drop("n"))
    table.write(KEYS[4:5].drop("n"), "overwrite")
    assert_same(rows(table.read()), KEYS[4:5].drop("n"))


def test_format_1_and_metrics_that_are_turned_off():
    unusual = {
        "write.metadata.metrics.column.n": "none",
        "write.avro.compression-codec": "uncompressed",
    }
    table = Iceberg(KEYS.schema, **unusual, **{"format-version": "1"})
    for mode in ("append", "overwrite", "append"):
        table.write(KEYS, mode)
    assert len(table.they_read()) == len(rows(table.read())) == 82
    assert list(next(iter(table.theirs.scan().plan_files())).file.lower_bounds) == [1]


def test_format_3_is_read_with_its_defaults_but_not_written():
    table = Iceberg(KEYS.schema)
    table.write(KEYS)
    metadata = json.loads(table.theirs.metadata.model_dump_json()) | {"format-version": 3}
    default = {
        "id": 3,
        "name": "d",
        "type": "date",
        "required": False,
        "initial-default": "2020-01-02",
    }
    metadata["schemas"][0]["fields"].append(default)
    Path("v3.metadata.json").write_text(json.dumps(metadata))
    assert set(rows(gb.read_iceberg("v3.metadata.json"))["d"]) == {dt.date(2020, 1, 2)}
    newer = table.catalog.register_table("n.newer", str(Path("v3.metadata.json").absolute()))
    with pytest.raises(UsageError, match="format version 3"):
        gb.from_frame(KEYS).write_iceberg(newer, mode="append")


def test_no_secret_of_a_catalog_is_in_a_jobs_files():
    table = Iceberg(KEYS.schema)
    secrets = dict.fromkeys(["token", "s3.secret-access-key", "header.X-Own"], "hunter2")
    catalog = load_catalog(
        "lake", **table.catalog.properties | secrets | {"warehouse": "s3://u:hunter2@b"}
    )
    loaded = catalog.load_table(table.name)
    gb.read_iceberg(loaded).union(gb.from_frame(KEYS)).write_iceberg(loaded, mode="append")
    stored = b"".join(path.read_bytes() for path in Path(".cmr").rglob("*") if path.is_file())
    assert b"catalog.db" in stored
    assert b"hunter2" not in stored


def test_mistakes():
    table = Iceberg(KEYS.schema)
    with pytest.raises(UsageError, match="Only a catalog can commit"):
        gb.from_frame(KEYS).write_iceberg(table.theirs.metadata_location, mode="append")
    with pytest.raises(UsageError, match="not an Iceberg metadata file"):
        rows(gb.read_iceberg("lake/t"))
    with pytest.raises(UsageError, match="not as a SqlCatalog"):
        gb.read_iceberg(table.catalog)
    in_memory = load_catalog("m", type="in-memory", warehouse=str(Path.cwd()))
    in_memory.create_namespace("n")
    with pytest.raises(UsageError, match="Workers cannot reach the catalog"):
        gb.from_frame(KEYS).write_iceberg(
            in_memory.create_table("n.t", table.table.schema()), mode="append"
        )


def test_format_1_keeps_a_removed_partition_field_whose_column_is_required_or_gone():
    schema = pa.schema([("id", pa.int64()), pa.field("n", pa.int64(), nullable=False)])
    table = Iceberg(schema, ["n"], **{"format-version": "1"})
    with table.theirs.update_spec() as spec:
        spec.remove_field("n")
    table.write(KEYS[:2])
    with pytest.raises(UsageError, match="needs partitions"):
        table.write(KEYS[:1], "partitions")
    with table.theirs.update_schema() as change:
        change.delete_column("n")
    table.write(KEYS[2:3].drop("n"))
    assert_same(table.they_read(), KEYS[:3].drop("n"))


def test_a_partitions_source_is_a_required_field_of_a_null_struct():
    inner = pa.struct([pa.field("n", pa.int64(), nullable=False)])
    table = Iceberg(pa.schema([("id", pa.int64()), ("s", inner)]), ["s.n"])
    frame = pl.DataFrame({"id": [1, 2], "s": [{"n": 1}, None]})
    table.write(frame)
    assert_same(rows(table.read()), frame)


def test_a_file_that_is_listed_twice_is_read_twice_each_with_its_own_deletes():
    frame, path = KEYS[:2], str(Path("twice.parquet").absolute())
    frame.write_parquet(path)
    table = Iceberg(frame.schema)
    table.theirs.add_files([path])
    log_deletes(table, {"id": [0]}, [1])
    table.theirs.add_files([path], check_duplicate_files=False)
    assert sorted(rows(table.read())["id"]) == [0, 1, 1]


def test_a_copy_between_catalogs_of_one_name():
    source = Iceberg(KEYS.schema)
    source.they_append(KEYS)
    other = load_catalog("lake", uri="sqlite:///other.db", warehouse=str(Path("other").absolute()))
    other.create_namespace("n")
    copy = other.create_table(source.name, KEYS.to_arrow().schema)
    source.read().write_iceberg(copy, mode="append")
    assert copy.scan().count() == len(KEYS)


def test_a_partition_past_the_year_9999():
    frame = pl.DataFrame({"at": pl.Series([2 * 10**18]).cast(pl.Datetime("us"))})
    table = Iceberg(frame.schema, [("at", "day")])
    for mode in ("append", "partitions"):
        table.write(frame, mode)
    assert table.they_read().equals(frame)
