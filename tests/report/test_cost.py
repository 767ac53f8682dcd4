import json
import os
import time
from collections import Counter
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from cmr import words
from cmr.client.session import session
from cmr.protocol import cleanup, usage
from cmr.protocol.usage import UsageRow
from cmr.report import prices
from cmr.services import meter
from cmr.services.interfaces import LedgerKey
from cmr.services.meter import Usage
from scripts import cost_model
from scripts.emulators import RECEIVED_PATH
from tests.conftest import command
from tests.report.conftest import facts_of

only_on_moto = pytest.mark.skipif(
    os.environ.get("CMR_TEST_EMULATOR", "moto") != "moto" or "CMR_TEST_LOCALSTACK" in os.environ,
    reason="Only moto counts what it receives.",
)


def received():
    with build_opener(ProxyHandler({})).open(os.environ["AWS_ENDPOINT_URL"] + RECEIVED_PATH) as got:
        return Counter(json.load(got))


@only_on_moto
def test_the_report_and_the_model_agree_with_what_the_emulator_received(on_aws):
    before = received()
    trial = cost_model.Trial("small", megabytes=6, tasks=16, partitions=16, two_rounds=True)
    job, compiled = cost_model.run(trial, on_aws)
    sent = received() - before

    reported = Usage(**facts_of(job)["cost"]["usage"])
    assert reported.requests == pytest.approx(sent.total(), rel=0.02)
    for service, count in reported.by_service().items():  # A few are the test's own.
        assert count == pytest.approx(sent[service.lower()], rel=0.02, abs=5)
    assert max(map(abs, cost_model.errors(*cost_model.compare(job, compiled)))) < 0.15


def test_the_embedded_services_count_the_units_that_aws_does(aws_workspace, workspace):
    async def use(workspace):
        await workspace.queues.address("input")
        meter.charge(counted := meter.Meter())
        await workspace.queues.create("q")
        await workspace.queues.send("q", ["x" * 100_000])
        await workspace.queues.receive("q", 1, wait_seconds=1, hide_seconds=60)
        await workspace.queues.send("q", ["small"] * 21)
        await workspace.ledger.swap(LedgerKey("g"), None, "x" * 5000)
        await workspace.ledger.get([LedgerKey("g", f"{n}") for n in range(100)] + [LedgerKey("g")])
        workspace.store.put(f"{workspace.url}/f/file", b"12345")
        list(workspace.store.walk(f"{workspace.url}/f"))
        return counted.read()

    expected = Usage(6, 8, 2, 102, 1, 5, store_writes=2, bytes_written=5)
    assert session(aws_workspace).call(use) == expected
    assert session(str(workspace)).call(use) == expected


def test_the_requests_and_time_of_attempts_that_died_are_counted():
    def dies_twice(_):
        with open("attempts", "a") as attempts:
            attempts.write("x")
        if len(Path("attempts").read_text()) < 3:
            time.sleep(0.05)
            os._exit(1)

    Path("in.txt").write_text("x" * 1_000_000)
    cmr.configure(split_bytes="2MB")
    cmr.read_text("in.txt").map(dies_twice).count()
    cost = facts_of(cmr.last_job())["cost"]
    # Each new process also fetches the local modules, which here are all of the loaded tests.
    modules_bytes = sum(archive.stat().st_size for archive in Path(".cmr/code").iterdir())
    # One of the four attempts only leaves the record to a child.
    assert 4_000_000 < cost["usage"]["bytes_read"] < 4_100_000 + 4 * modules_bytes
    assert 0.1 < cost["wasted_seconds"] < cost["slot_seconds"]
    assert "On AWS" in cost["summary"]


def test_each_job_has_its_own_bill_until_gc_removes_it():
    jobs = []
    for size in (5_000_000, 10):
        Path("in.txt").write_text("x" * size)
        cmr.read_text("in.txt").count()
        jobs.append(cmr.last_job())
    large, small = (facts_of(job)["cost"]["usage"]["bytes_read"] for job in jobs)
    assert small < 1_000_000 < 5_000_000 < large  # Each job reads the tests' own modules.
    session().call(cleanup.collect_garbage, 0)
    assert [session().call(usage.usage_rows, job.id) for job in jobs] == [[], []]


def test_a_terabyte_is_shuffled_in_two_rounds_for_less_than_60_cents(on_aws):
    shapes, used = cost_model.terabyte(on_aws, slots=64)
    assert [shape.feeds.size_bytes for shape in shapes if shape.feeds] == [10**12, 10**12]
    assert prices.of_requests(used) < 0.60


def test_a_dry_run_describes_the_job_and_starts_nothing(workspace):
    for name in "ab":
        Path(f"{name}.txt").write_text("some words\n" * 50_000)
    Path("script.py").write_text(
        "import cmr\n"
        "pairs = cmr.read_text('*.txt').map_reduce(lambda line: [(line, 1)], combiner=sum)\n"
        "pairs.write_jsonl('out')\n"
        "print('went on')\n"
    )
    shown = command("run", "--dry-run", "--split-bytes", "110000", "script.py").stdout
    assert "Input: 2 files, 1.1 MB" in shown
    assert "Stage 2 (reduce)" in shown
    assert ["1", "map", "10"] in [line.split()[:3] for line in shown.splitlines()]
    assert "went on" not in shown
    assert [path.name for path in workspace.iterdir() if path.is_dir()] == []
    assert not Path("out").exists()


def test_a_dry_run_foresees_the_tasks_of_a_join_and_a_sort(capsys):
    rows = gb.from_frame(pl.select(k=pl.int_range(100))).distribute("k", chunks=3)
    table = rows.join(rows.map(lambda row: row).distribute("k", chunks=3), on="k").sort("k")
    cmr.configure(dry_run=True)
    with pytest.raises(SystemExit):
        table.write_parquet("out")
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    cmr.configure(dry_run=False)
    tasks = table.write_parquet("out").status().tasks_total
    assert ["Total", str(tasks)] in [line[:2] for line in lines]


def test_prices_are_by_the_million_units():
    million = Usage(*[10**6] * len(Usage._fields))
    assert prices.by_service(million) == {"SQS": 0.40, "DynamoDB": 0.75, "S3": 5.40}
    assert prices.of_slot_time(3600, lambda_megabytes=2048) == pytest.approx(0.12, rel=1e-4)


def test_amounts_are_rounded_into_the_next_unit():
    assert [words.size(n) for n in (0, 999, 999_600, 1.5e15)] == [
        *("0 B", "999 B", "1.0 MB", "1,500 TB")
    ]
    assert [words.duration(s) for s in (0.04, 59.7, 3599.9)] == ["0.0 s", "1 min 0 s", "1 h 0 min"]
    assert [words.dollars(d) for d in (0, 0.00123456, 1234.5)] == ["$0.00", "$0.00123", "$1,234.50"]


def test_a_usage_row_keeps_its_stored_field_names():
    span = '{"worker":"w","slots":2,"joined":1.0,"left":true,"lambda_megabytes":0}'
    row = f'{{"format":1,"stages":{{}},"written":2.0,"visit":{span}}}'
    assert UsageRow.load(row).dump() == row
