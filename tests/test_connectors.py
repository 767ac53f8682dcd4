"""Sources and sinks that are written outside the package."""

import io
import json
import tarfile
from pathlib import Path

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from tests.conftest import ROOT, python
from tests.gridbatch.tables import numbers


class Squares(cmr.Source):
    def __init__(self, typed=True, frames=False, count=3):
        self.typed, self.frames, self.count = typed, frames, count

    def schema(self):
        return {"n": pl.Int16, "square": pl.Int64} if self.typed else None

    def splits(self, columns, predicate, limit):
        Path("asked").write_text(repr((columns, str(predicate), limit)))
        return [range(start, start + 10) for start in range(0, 10 * self.count, 10)]

    def read(self, split):
        rows = [{"n": n, "square": n * n} for n in split]
        return pl.DataFrame(rows) if self.frames else rows


class Listed(cmr.Sink):
    def write(self, batches, attempt):
        rows = [
            row
            for batch in batches
            for row in (batch if isinstance(batch, list) else batch.to_dicts())
        ]
        Path(attempt).write_text(json.dumps(rows))
        return [attempt]

    def commit(self, files, job):
        Path("rows").write_text(
            json.dumps([row for f in files for row in json.loads(Path(f).read_text())])
        )


@pytest.mark.parametrize("frames", [False, True])
@pytest.mark.parametrize("typed", [False, True])
def test_records_and_frames_serve_both_kinds_of_reader(typed, frames):
    expected = [{"n": n, "square": n * n} for n in range(30)]
    assert cmr.read(Squares(typed, frames)).collect() == expected
    table = gb.read(Squares(typed, frames)).collect()
    assert table.to_dicts() == expected
    assert table.schema["n"] == (pl.Int16 if typed else pl.Int64)
    assert gb.read(Squares(typed, frames, count=0)).collect().shape == (0, 2 * typed)


def test_a_source_is_told_what_is_wanted_and_may_ignore_it():
    table = gb.read(Squares()).rename({"n": "m"})
    assert table.filter(pl.col("m") > 27).select("m").collect().rows() == [(28,), (29,)]
    assert Path("asked").read_text() == repr((["n"], str(pl.col("n") > 27), None))
    assert gb.read(Squares()).head(2).collect().height == 2
    assert Path("asked").read_text() == repr((None, "None", 2))


def test_a_sink_commits_what_the_winners_wrote_in_order():
    def fails_once(row):
        if row["n"] == 4 and not Path("failed").exists():
            Path("failed").touch()
            raise OSError
        return row

    for rows in (
        numbers(9, 3, 3).map(fails_once, schema={"n": pl.Int64}),
        numbers(9, 4).to_dataset(),
    ):
        rows.write(Listed())
        assert json.loads(Path("rows").read_text()) == [{"n": n} for n in range(9)]
        assert cmr.last_job().metrics["output_records"] == 9


def test_a_sink_cannot_lose_rows_unseen():
    class Lazy(Listed):
        def write(self, batches, attempt):
            return []

    class Deaf(Listed):
        def write(self, batches, attempt):
            try:
                return super().write(batches, attempt)
            except Exception:
                return []

    class Forgetful(Listed):
        def write(self, batches, attempt):
            super().write(batches, attempt)

    with pytest.raises(cmr.JobFailedError, match="write returned None"):
        numbers(3).write(Forgetful())
    with pytest.raises(cmr.JobFailedError, match="before it had taken every batch"):
        numbers(3).write(Lazy())
    with pytest.raises(cmr.JobFailedError, match="ZeroDivisionError"):
        cmr.from_items([0]).map(lambda n: 1 / n).write(Deaf())
    assert not Path("rows").exists()


def test_a_connectors_mistakes_are_named():
    class Broken(Squares):
        def read(self, split):
            yield {"n": 1, "cube": 1}
            raise KeyError("lost")

    with pytest.raises(cmr.JobFailedError, match=r"(?s)in read.*KeyError: 'lost'.*range\(0, 10\)"):
        cmr.read(Broken(count=1)).collect()
    Broken.read = lambda self, split: [{"n": 1, "cube": 1}]
    with pytest.raises(cmr.JobFailedError, match="'cube'"):
        gb.read(Broken()).collect()
    with pytest.raises(cmr.UsageError, match=r"takes a cmr\.Source, not a str"):
        gb.read("data/")


def test_the_example_filters_webdataset_shards():
    Path("in").mkdir()
    for shard in range(3):
        with tarfile.open(f"in/{shard}.tar", "w") as tar:
            for name in ("a.jpg", "._a.jpg", "a.cls", "b.jpg", "c.seg.png", "c.cls"):
                member = tarfile.TarInfo(f"v1.0/{shard}/{name}")
                member.size = len(name)
                tar.addfile(member, io.BytesIO(name.encode()))
    assert "6 of 9" in python(ROOT / "examples/tar_shards.py", "in", "out").stdout
    shards = json.loads(Path("out/shards.json").read_text())["shards"]
    assert sorted(path.name for path in Path("out").iterdir()) == [*shards, "shards.json"]
    with tarfile.open(f"out/{shards[2]}") as tar:
        found = [(member.name, tar.extractfile(member).read()) for member in tar]
    assert found == [(f"v1.0/2/{n}", n.encode()) for n in ("a.jpg", "a.cls", "c.seg.png", "c.cls")]
