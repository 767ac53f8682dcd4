import os
import time
from pathlib import Path

import pytest

import cmr
from cmr.client.session import session
from cmr.protocol import names
from cmr.protocol.records import PLAN, Attempt, Commit, Result, TaskId, TaskRow
from cmr.report import page
from tests.conftest import command, until
from tests.report.conftest import HOSTILE, facts_of

PAINTED = """(name => {
  const canvas = document.querySelector('.plot canvas');
  const wanted = getComputedStyle(document.body).getPropertyValue(name).match(/\\w\\w/g);
  const {data} = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
  const [red, green, blue] = wanted.map(hex => parseInt(hex, 16));
  let count = 0;
  for (let at = 0; at < data.length; at += 4)
    count += Math.hypot(data[at] - red, data[at + 1] - green, data[at + 2] - blue) < 4;
  return count;
})"""


def pixels(tab, colour):
    return tab.run(f"{PAINTED}({colour!r})")


def test_a_calm_job_in_light_and_dark(tab):
    def pairs(number):
        cmr.increment("large", 2**60 + 1)
        yield number, "x" * (100_000 if number == 2 else 1)

    items = cmr.from_items(range(4))
    by_number = {"partitions": 4, "partitioner": lambda key, _: key}
    items.map_reduce(pairs, lambda key, _: [key], **by_number).write_jsonl("out")
    facts_of(cmr.last_job())
    report = Path(command("report").stdout.strip())
    backgrounds = set()
    for scheme in ("light", "dark"):
        tab.open(report, scheme)
        assert (tab.complaints, tab.requests) == ([], [report.resolve().as_uri()])
        assert pixels(tab, "--stage-0") > 0 == pixels(tab, "--failed")
        backgrounds.add(tab.run("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    assert "mapper pairs" in tab.text("#stage-0")
    assert tab.run("document.querySelectorAll('.graph path').length") == 3
    assert "Partition 2 is the largest" in tab.text("#skew")
    assert f"{4 * (2**60 + 1):,}" in tab.text("#counters")
    assert "would have cost $0.000" in tab.text("#cost")


def test_a_failed_job_whose_every_text_is_markup(tab):
    def check(record):
        cmr.increment(HOSTILE)
        if record == "skip " + HOSTILE:
            raise ValueError(HOSTILE)
        yield 1, record

    def give_up(key, values):
        print(HOSTILE)
        raise SystemExit(HOSTILE)

    check.__name__ = HOSTILE
    cmr.configure(max_bad_records=1, workspace="<i>")
    with pytest.raises(cmr.JobFailedError):
        cmr.from_items([HOSTILE, "skip " + HOSTILE]).map_reduce(check, give_up).count()
    tab.open(cmr.last_job().report())
    for part in ("#error", "#error .printed", "#stages", "#failures", "#skipped", "#counters"):
        assert HOSTILE in tab.text(part)
    assert "/<i>" in tab.text("header")
    assert tab.run("[window.hacked, document.querySelector('img, i')]") == [None, None]
    assert (tab.complaints, len(tab.requests)) == ([], 1)
    assert pixels(tab, "--failed") > 0

    tab.run("document.body.append(Object.assign(new Image(), {src: 'other.png'}))")
    until(lambda: tab.run("1") and "Content Security Policy" in str(tab.complaints))


def test_the_demo_gets_one_answer_and_leaves_only_its_report(tmp_path_factory, request):
    temporary = tmp_path_factory.mktemp("temporary")
    shown = command("demo", TMPDIR=temporary, CMR_WORKSPACE="s3://not/used", CMR_SLOTS=0).stdout
    calm, chaotic, report = (line.split()[-1] for line in shown.splitlines())
    assert calm == chaotic
    assert (os.listdir(), os.listdir(temporary)) == ([report], [])

    tab = request.getfixturevalue("tab")
    tab.open(Path(report))
    assert ", 3 died" in tab.text(".figures")
    cut_off = tab.run("timeline.bars.filter(bar => bar.outcome === 'lost').length")
    assert int(tab.tile("Failed or cut off")) == cut_off > 0
    assert "None of that work is kept" in tab.text("#events")
    assert all(word in tab.text(".legend") for word in ("cut off", "joined", "died"))
    assert pixels(tab, "--failed") > 0 < pixels(tab, "--succeeded")


async def record_tasks(workspace, job, count):
    """Stand in for 250 workers of four slots, each task taking a thousandth of a second."""
    for number in range(PLAN, count):
        start = job.created + max(number, 0) // 1000 / 1000
        times = {"started": start, "until": start + 0.001, "outcome": "committed"}
        attempt = Attempt(id="a", worker=f"worker-{number % 250}", epoch=0, **times)
        commit = Commit(attempt="a", seconds=0.001, tasks=count, result=Result())
        row = TaskRow(attempts=(attempt,), commit=commit).dump()
        await workspace.ledger.swap(names.task_key(TaskId(job.id, 0, number)), None, row)


def test_fifty_thousand_tasks_can_be_zoomed_into_and_pointed_at(tab):
    cmr.configure(slots=0)
    job = cmr.from_items([1]).write_text("out", wait=False)
    session().call(record_tasks, job.status(), 50_000)
    facts = facts_of(job.cancel())
    facts["timeline"]["seconds"] = 0.05
    page.write_report(Path("report.html"), facts)
    assert Path("report.html").stat().st_size < 3_000_000

    tab.open(Path("report.html"))
    assert tab.run("timeline.bars.length") == 50_001
    assert tab.run("document.querySelectorAll('*').length") < 500
    tab.run("document.querySelector('.plot').scrollIntoView()")
    plot = tab.box(".plot canvas")
    assert plot["height"] < 900
    top = plot["y"] + tab.run("timeline.tops[1] + timeline.laneHeight * 2")
    tab.mouse("Pressed", 500, top)
    tab.mouse("Released", 600, top)
    start, stop = tab.run("timeline.span")
    assert 0 < stop - start < 0.01
    tab.mouse("Moved", 550, top)
    assert "of stage 1 map\ncommitted" in tab.text(".tip")
    assert tab.complaints == []


def test_a_phone_has_a_wide_timeline_that_answers_a_tap_and_sees_the_dollars(tab):
    cmr.from_items([0.1] * 2).map(time.sleep).write_text("out")
    tab.open(cmr.last_job().report(), width=390)
    assert tab.run("timeline.width") > 300
    assert tab.run("document.documentElement.scrollWidth") == 390
    assert tab.box("#cost tr > :last-child")["right"] <= tab.box("#cost .scrolls")["right"]
    assert tab.text("#cost tr") == "StageTotalRequestsSlot time"

    tab.middle(".plot")
    plot = tab.box(".plot canvas")
    x, y = tab.run(
        "(bar => [timeline.x((bar.start + bar.stop) / 2), timeline.tops[0] + (bar.lane + 0.5) *"
        " timeline.laneHeight])(timeline.bars.find(bar => !bar.stage && !bar.number))"
    )
    tab.tap(plot["x"] + x, plot["y"] + y)
    until(lambda: tab.box(".tip")["width"], 5)
    assert "Task 0 of stage 1 map" in tab.text(".tip")
    assert tab.box(".tip")["right"] <= 390
