"""Delta's own features. Logs are written by hand where deltalake cannot make them."""

import base64
import datetime as dt
import io
import json
import os
import random
import struct
import uuid
import zlib
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest
from pyroaring import BitMap

import gridbatch_ops as gb
from cmr.errors import Error, UsageError
from cmr.lake.bitmaps import positions_in
from cmr.protocol.names import JobPaths
from cmr.protocol.records import Graph
from cmr.services.interfaces import Span
from cmr.services.routing import RoutingStore
from tests.lake.tables import EVERY_TYPE, Delta, assert_same, rows

_B85 = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"
_Z85 = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def z85(data):
    return base64.b85encode(data, pad=True).translate(bytes.maketrans(_B85, _Z85)).decode()


def vector(positions):
    bitmap = BitMap(positions)
    bitmap.run_optimize()
    return struct.pack("<IQI", 1681511377, 1, 0) + bitmap.serialize()


def framed(data):
    return struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))


def field(name, kind="long", **metadata):
    return {"name": name, "type": kind, "nullable": True, "metadata": metadata}


def by_hand(fields, adds=(), features=(), only_writers=(), partition_by=(), **configuration):
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features}
    metadata = {
        "id": "by-hand",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": partition_by,
        "configuration": configuration,
    }
    actions = [
        {"protocol": protocol | {"writerFeatures": [*features, *only_writers]}},
        {"metaData": metadata},
        *({"add": add} for add in adds),
    ]
    Path("t/_delta_log").mkdir(parents=True, exist_ok=True)
    Path(f"t/_delta_log/{0:020}.json").write_text("\n".join(map(json.dumps, actions)))


def added(path, frame, options=None, **more):
    Path("t").mkdir(exist_ok=True)
    pq.write_table(frame.to_arrow(), buffer := io.BytesIO(), **options or {})
    size = Path("t", path).write_bytes(buffer.getvalue())
    usual = {"partitionValues": {}, "modificationTime": 1, "dataChange": True}
    return (
        usual | {"path": path, "size": size, "stats": json.dumps({"numRecords": len(frame)})} | more
    )


def write(frame, mode="append", **options):
    return gb.from_frame(frame).write_delta("t", mode=mode, **options)


def test_every_kind_of_roaring_container():
    draw = random.Random(1)
    for positions in (
        [],
        [0, 65535, 65536, 2**32 - 1],
        range(60_000, 70_000),
        [*draw.sample(range(65536), 9000), *range(100_000, 300_000), 400_000],
    ):
        assert sorted(positions_in(vector(positions))) == sorted(positions)


def test_deletion_vectors():
    numbers, name = pl.DataFrame({"id": range(1000)}), uuid.UUID(int=7)
    first, second = vector(range(0, 1000, 3)), vector([999, 250])
    stored = {"storageType": "u", "pathOrInlineDv": "ab" + z85(name.bytes), "offset": 1}
    inline = {"storageType": "i", "pathOrInlineDv": z85(second)}
    adds = [
        added(
            path,
            frame,
            {"row_group_size": 100},
            deletionVector=descriptor,
            partitionValues={"p": "x"},
        )
        for path, frame, descriptor in [
            ("a", numbers, stored | {"sizeInBytes": len(first), "cardinality": 334}),
            ("b", numbers + 1000, inline | {"sizeInBytes": len(second), "cardinality": 2}),
        ]
    ]
    by_hand([field("id"), field("p", "string")], adds, ["deletionVectors"], partition_by=["p"])
    (file := Path(f"t/ab/deletion_vector_{name}.bin")).parent.mkdir()
    file.write_bytes(b"\1" + framed(first))
    table = Delta.__new__(Delta)
    table.uri = "t"
    expected = table.they_read()
    assert len(expected) == 1664
    assert_same(rows(table.read()), expected)
    assert_same(rows(table.read().filter(pl.col("id") > 450)), expected.filter(pl.col("id") > 450))
    assert len(rows(table.read().select("p"))) == 1664

    file.write_bytes(b"\1" + framed(first)[:-1] + b"?")
    with pytest.raises(Error, match=r"deletion vector of .*/t/a, in .* is damaged"):
        rows(table.read())
    with pytest.raises(Error, match="a deletion vector in one of them"):
        write(expected[:1], "partitions")
    write(expected[:1], "overwrite")
    assert_same(table.they_read(), expected[:1])


def test_renamed_added_dropped_and_widened_columns():
    def mapped(name, stored, id, kind="long", **more):
        notes = {"delta.columnMapping.physicalName": stored, "delta.columnMapping.id": id}
        return field(name, kind, **notes, **more)

    inner = {
        "type": "struct",
        "fields": [mapped("a", "b", 3), mapped("b", "a", 4), mapped("c", "new", 5)],
    }
    widened = {"delta.typeChanges": [{"fromType": "date", "toType": "timestamp_ntz"}]}
    fields = [
        mapped("id", "old", 1),
        mapped("items", "l", 2, {"type": "array", "elementType": inner, "containsNull": True}),
        mapped("at", "day", 6, "timestamp_ntz", **widened),
        mapped("gone", "again", 7),
        mapped("city", "p", 8, "string"),
    ]
    old = pl.DataFrame(
        {
            "old": [1],
            "l": [[{"a": 1, "b": 2, "c": 3}, None]],
            "day": dt.date(2020, 1, 2),
            "gone": 5,
        },
        schema_overrides={"old": pl.Int8},
    )
    adds = [added("a", old, partitionValues={"p": "Oslo"})]
    features, mapping = (
        ["columnMapping", "typeWidening", "timestampNtz"],
        {"delta.columnMapping.mode": "name"},
    )
    by_hand(fields, adds, features, partition_by=["city"], **mapping)
    assert rows(gb.read_delta("t").filter(id=1, city="Oslo")).rows() == [
        (1, [{"a": 2, "b": 1, "c": None}, None], dt.datetime(2020, 1, 2), None, "Oslo")
    ]


@pytest.mark.parametrize("mapping", ["name", "id"])
def test_writing_with_column_mapping(mapping):
    table = Delta(EVERY_TYPE.schema, ["day"], **{"delta.columnMapping.mode": mapping})
    for mode in ("append", "overwrite", "partitions"):
        table.write(EVERY_TYPE, mode)
    assert_same(table.they_read(), EVERY_TYPE)
    assert_same(rows(table.read()), EVERY_TYPE)


def test_sparks_timestamps_and_names_in_another_case():
    frame = pl.DataFrame({"AT": [dt.datetime(2020, 1, 2, 3)]})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    by_hand([field("at", "timestamp")], [added("a", frame, options)])
    assert rows(gb.read_delta("t"))["at"].to_list() == [dt.datetime(2020, 1, 2, 3, tzinfo=dt.UTC)]


@pytest.mark.parametrize(
    ("table", "named"),
    [
        ({"fields": [field("id", **{"delta.invariants": "{}"})]}, "an invariant on 'id'"),
        ({"fields": [field("id", **{"delta.generationExpression": "1"})]}, "generated column 'id'"),
        ({"only_writers": ["domainMetadata", "rowTracking"]}, "feature rowTracking"),
        ({"only_writers": ["appendOnly"], "delta.appendOnly": "true"}, "delta.appendOnly"),
        ({"features": ["fromTheFuture"]}, "fromTheFuture"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(table, named):
    by_hand(**{"fields": [field("id")]} | table)
    with pytest.raises(Error, match=named):
        write(pl.DataFrame({"id": [1]}), "overwrite")


@pytest.mark.parametrize("mode", ["overwrite", "partitions"])
def test_a_file_is_removed_or_the_write_is_refused(mode):
    """deltalake spells a path afresh as it removes it, and readers match paths by their text."""
    frame, fields = pl.DataFrame({"id": [1], "p": "x"}), [field("id"), field("p", "string")]
    for path, spelt in (
        ("Zürich", "Zürich"),
        ("a:b", "a%3Ab"),
        ("ü %+,~!$&'();@=", "%C3%BC%20%25+,~!$&'();@="),
    ):
        add = added(path, frame, partitionValues={"p": "x"}) | {"path": spelt}
        by_hand(fields, [add], partition_by=["p"])
        if len(path) < 8:
            with pytest.raises(Error, match="would spell otherwise"):
                write(frame, mode)
        else:
            write(frame, mode)
        assert len(rows(gb.read_delta("t"))) == 1


def test_a_new_table_gets_the_nearest_types():
    frame = pl.DataFrame(
        {
            "n": pl.Series([255], dtype=pl.UInt8),
            "kind": pl.Series(["a"], dtype=pl.Categorical),
            "pair": pl.Series([[1, 2]], dtype=pl.Array(pl.UInt32, 2)),
            "at": pl.Series([1], dtype=pl.Datetime("ms", "Asia/Tokyo")),
        }
    )
    gb.from_frame(frame).map(lambda f: f, batch=True).write_delta(
        "a b/ü%20#?", mode="append", partition_by="kind"
    )
    found = rows(gb.read_delta("a b/ü%20#?"))
    assert found.dtypes == [pl.Int16, pl.String, pl.List(pl.Int64), pl.Datetime("us", "UTC")]
    assert found.rows() == frame.rows()


def test_mistakes():
    frame = pl.DataFrame({"id": [1], "p": [""]})
    for bad, options, problem in [
        (frame, {"partition_by": "p"}, "which Delta reads as null"),
        (frame, {"partition_by": "q"}, "'q'"),
        (frame, {"partition_by": ["id", "p"]}, "every column"),
        (frame.with_columns(t=dt.time(1)), {}, "'t' holds Time"),
        (frame.with_columns(ID=1), {}, "for one name"),
    ]:
        with pytest.raises(Error, match=problem):
            write(bad, **options)
    with pytest.raises(Error, match="is not a Delta table"):
        rows(gb.read_delta("t"))
    write(frame)
    with pytest.raises(UsageError, match=r"is partitioned by \[\]"):
        write(frame, partition_by="id")
    for folder, problem in ((".", "holds other files"), ("t/inner", "is inside the Delta table")):
        with pytest.raises(UsageError, match=problem):
            gb.from_frame(frame).write_delta(folder, mode="overwrite")


def test_s3_is_reached_as_our_store_reaches_it(aws_bucket, dead_endpoint, monkeypatch):
    keys = {
        name: os.environ[name.upper()] for name in ("aws_access_key_id", "aws_secret_access_key")
    }
    Path("keys").write_text("[own]\n" + "".join(f"{k} = {v}\n" for k, v in keys.items()))
    for name in keys:
        monkeypatch.delenv(name.upper())
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(Path("keys").absolute()))
    monkeypatch.setenv("AWS_PROFILE", "own")
    own = os.environ.get("AWS_ENDPOINT_URL_S3", os.environ["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", own)
    monkeypatch.setenv("AWS_ENDPOINT_URL", dead_endpoint)
    uri, frame = f"{aws_bucket}/a b/ü", pl.DataFrame({"id": [1], "p": ["x y/é"]})
    for mode in ("append", "partitions"):
        gb.from_frame(frame).write_delta(uri, mode=mode, partition_by="p")
    assert rows(gb.read_delta(uri)).equals(frame)
    stored = b"".join(path.read_bytes() for path in Path(".cmr").rglob("*") if path.is_file())
    assert keys["aws_secret_access_key"].encode() not in stored


def test_a_real_job_on_aws_uploads_a_local_table_and_asks_for_the_library(on_aws, aws_bucket):
    table = Delta(EVERY_TYPE.schema)
    table.they_append(EVERY_TYPE)
    with pytest.raises(UsageError, match="Workers on AWS cannot reach"):
        table.write(EVERY_TYPE)
    job = table.read().write_delta(f"{aws_bucket}/t", mode="append")
    assert_same(rows(gb.read_delta(f"{aws_bucket}/t")), EVERY_TYPE)
    graph = Graph.load(RoutingStore().get(Span(JobPaths(on_aws, job.id).graph)))
    assert any(each.startswith("deltalake==") for each in graph.environment.recipe.requirements)
