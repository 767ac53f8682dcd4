import os

import pytest

from cmr.errors import AccessError, DataError
from cmr.formats.table_formats import find_table
from cmr.services.aws.s3 import S3Store
from cmr.services.routing import RoutingStore
from tests.formats.test_listing import fill, names

UUID = "8a14161c-65ad-45fc-b665-ec16dcbf647e"
LOGS = [
    ("Delta", "_delta_log/00000000000000000000.json"),
    ("Hudi", ".hoodie/hoodie.properties"),
    ("Iceberg", "metadata/v2.metadata.json"),
    ("Iceberg", f"metadata/00001-{UUID}.gz.metadata.json"),
]
ROWS = "lake/t/data/d=1/a.parquet"


@pytest.mark.parametrize(("kind", "log"), LOGS)
def test_a_table_is_refused_however_it_is_reached(root, kind, log):
    fill(root, ROWS, f"lake/t/{log}", "lake/a.csv", "lake/t2/b.csv")
    folders = ["", "lake", "lake/t", "lake/t/data", "lake/t/data/d=1"]
    for path in [*folders, "**/*.parquet", "lake/*/data/*/*.parquet", "lake/t/data/d=1/a*"]:
        with pytest.raises(DataError, match=f"the {kind} table {root}/lake/t,"):
            names(root, path)
    assert names(root, ROWS) == [ROWS]
    assert names(root, "**/*.csv") == ["lake/a.csv", "lake/t2/b.csv"]
    assert names(root, "lake/t2") == ["lake/t2/b.csv"]
    log_folder = os.path.dirname(f"lake/t/{log}")
    assert names(root, log_folder) == [f"lake/t/{log}"]
    with pytest.raises(DataError, match=kind):
        names(root, log_folder, "lake/t/data")


def test_a_link_into_a_table_is_refused(tmp_path):
    fill(tmp_path, ROWS, f"lake/t/{LOGS[0][1]}", "in/a")
    os.symlink(tmp_path / "lake/t/data", "in/link")
    for path in ("in", "in/link"):
        with pytest.raises(DataError, match="Delta"):
            names(tmp_path, path)


def test_ordinary_folders_may_be_named_data_and_metadata(root):
    files = ["data/a.csv", "metadata/0001.metadata.json", "metadata/a.avro", "metadata/v1.json"]
    fill(root, *files)
    assert names(root, "") == files
    assert names(root, "data") == files[:1]


def test_a_folder_that_is_empty_or_holds_only_a_log(root):
    store, log = RoutingStore(), f"lake/t/{LOGS[0][1]}"
    fill(root, log)
    assert find_table(store, f"{root}/lake/t/new", []).format == "Delta"
    for folder in ("lake", "lake/t"):
        assert find_table(store, f"{root}/{folder}", [f"{root}/{log}"]).folder == f"{root}/lake/t"
    assert find_table(store, f"{root}/lake/new", []) is None


def test_parents_are_probed_once_and_may_refuse(aws_bucket, monkeypatch):
    days = [f"in/day={day}" for day in range(5)]
    fill(aws_bucket, *(f"{day}/a" for day in days))
    refused, walk = [], S3Store.walk

    def only_the_days(store, folder):
        if "day=" not in folder:
            refused.append(folder)
            raise AccessError("s3:ListBucket was denied.")
        return walk(store, folder)

    monkeypatch.setattr(S3Store, "walk", only_the_days)
    assert len(names(aws_bucket, *days)) == 5
    assert len(refused) == 7  # One is for the days beside them.
