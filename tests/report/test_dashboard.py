import http.client
import shutil
import threading

import pytest

import cmr
from cmr.client.session import session
from cmr.protocol import names
from cmr.protocol.records import JobRow
from cmr.report.dashboard import Dashboard
from tests.conftest import python, until
from tests.report.conftest import HOSTILE, page_of


def test_the_dashboard_follows_a_job_without_a_reload(tab, dashboard):
    cmr.configure(slots=0)
    job = cmr.from_items([1, 2]).write_text("out", wait=False)
    tab.open(dashboard.url)
    tab.open(tab.run("document.querySelector('#jobs a').href"))
    assert "No worker is running" in tab.text("#notes")

    cmr.configure(slots=2)
    cmr.attach(job.id).wait()
    until(lambda: "succeeded" in tab.text("h1"))
    assert "3 of 3" in tab.text(".figures")
    assert tab.complaints == []
    assert all(url.startswith(dashboard.url.partition("?")[0]) for url in tab.requests)
    assert "referer" not in {
        name.lower()
        for event in tab.events
        if event.get("method") == "Network.requestWillBeSentExtraInfo"
        for name in event["params"]["headers"]
    }
    assert tab.call("Network.getCookies")["cookies"] == []
    tab.open(tab.run("document.querySelector('header a').href"))
    assert job.id in tab.text("#jobs")


def ask(dashboard, path, host="localhost", method="GET"):
    connection = http.client.HTTPConnection(*dashboard.server_address)
    connection.request(method, path, headers={"Host": host})
    with connection.getresponse() as reply:
        return reply.status, f"{reply.headers}{reply.read().decode()}"


def test_the_dashboard_needs_its_token_and_never_tells_it(dashboard):
    job = cmr.from_items([1]).write_text("out")
    for path in ("/?", "/?facts&", f"/jobs/{job.id}?", f"/jobs/{job.id}?facts&"):
        assert ask(dashboard, f"{path}token={dashboard.token}")[0] == 200
        for wrong in ("", "token=", f"token={dashboard.token[:-1]}", "token=%C3%A9%FF"):
            for host in ("localhost", "example.test"):
                status, text = ask(dashboard, path + wrong, host)
                assert status == 403
                assert dashboard.token not in text
    with Dashboard(session, 0) as other:
        assert other.token != dashboard.token


def test_the_dashboard_only_reads_and_only_under_its_own_name(dashboard):
    def status(path, host=f"localhost:{dashboard.server_port}", method="GET"):
        path += f"{'&' if '?' in path else '?'}token={dashboard.token}"
        return ask(dashboard, path, host, method)[0]

    assert dashboard.server_address[0] == "127.0.0.1"
    assert status("/") == status("/?facts") == 200
    for host in ("example.test", "localhost.example.test", "127.0.0.1.example.test:80", ""):
        assert status("/?facts", host) == 403
    for path in ("/jobs/none", "/jobs/../workspace.json", "/workspace.sqlite"):
        assert status(path) == 404
    assert {status("/", method=method) for method in ("POST", "PUT", "DELETE")} == {501}
    with pytest.raises(cmr.UsageError, match="--port"):
        Dashboard(session, dashboard.server_port)


def test_a_refresh_keeps_the_selection_the_focus_the_scroll_and_a_click(tab, dashboard):
    cmr.configure(slots=0)
    job = cmr.from_items([1, 2]).write_text("out", wait=False)
    tab.open(page_of(dashboard, job))
    tab.resize(500, 300)
    tab.click("#cost summary")
    tab.run(
        """window.pane = document.querySelector('#cost details .scrolls');
        pane.scrollLeft = 20;
        const words = document.querySelector('h1').lastChild;
        getSelection().setBaseAndExtent(words, 4, words, 4 + 24);"""
    )
    place = "[getSelection().toString(), document.activeElement.tagName, scrollY, pane.scrollLeft]"
    before, headline = tab.run(place), tab.text("h1")
    assert (before[:2], before[2] > 0, before[3]) == ([job.id, "SUMMARY"], True, 20)
    until(lambda: tab.refresh() or tab.text("h1") != headline)
    assert tab.run(place) == before
    assert tab.run("document.querySelector('#cost details').open")

    link = tab.middle("header a")
    tab.mouse("Pressed", *link)
    job.cancel()
    tab.refresh()
    tab.mouse("Released", *link)
    until(lambda: tab.run("location.pathname") == "/", 10)


async def record_jobs(workspace, count):
    for number in range(count):
        name, created = HOSTILE if number == 7 else f"job{number}.py", 1_700_000_000 + number * 3600
        row = JobRow(id=f"{number:03}", name=name, created=created, state="succeeded")
        await workspace.ledger.swap(names.job_key(row.id), None, row.dump())


def test_the_list_has_a_first_step_and_then_dates_names_pages_and_a_filter(tab, dashboard):
    tab.open(dashboard.url)
    assert "cmr run your_script.py" in tab.text("#jobs")

    session().call(record_jobs, 120)
    tab.refresh()
    assert tab.count(".job") == 50
    assert "job119.py" in tab.text(".job")
    assert "2023-11-19 21:13:20 UTC" in tab.text(".job")
    assert "1 to 50 of 120" in tab.text("nav")
    for _ in range(2):
        tab.open(tab.run("document.querySelector('nav [data-key=Older]').href"))
    assert (tab.text("nav"), tab.count(".job")) == ("101 to 120 of 120Newer", 20)
    assert HOSTILE in tab.text("#jobs")

    tab.click("input")
    tab.call("Input.insertText", text="JOB11 2023-11-19")
    until(lambda: "1 to 10 of 10 that match, among 120" in tab.text("nav"), 10)
    tab.call("Input.insertText", text="x")
    until(lambda: "No job matches" in tab.text("#jobs"), 10)
    assert tab.run("document.activeElement.value") == "JOB11 2023-11-19x"
    assert (tab.complaints, tab.count("img")) == ([], 0)


@pytest.mark.parametrize("path", ["/jobs/none", "/no/such/page"])
def test_a_wrong_address_leads_back_to_the_list(tab, dashboard, path):
    tab.open(dashboard.url.replace("/?", f"{path}?"))
    assert "There is no" in tab.text("#problem")
    tab.open(tab.run("document.querySelector('#problem a').href"))
    assert "none yet" in tab.text("#jobs")


def test_a_deleted_workspace_is_not_shown_nor_made_again(tab, dashboard, workspace):
    session().call(record_jobs, 1)
    tab.open(dashboard.url)
    shutil.rmtree(workspace)
    tab.refresh()
    assert "has been deleted" in tab.text("main")
    assert (tab.count(".job"), workspace.exists()) == (0, False)

    python("-m", "cmr", "jobs")
    tab.refresh()
    assert "none yet" in tab.text("#jobs")


def test_a_page_whose_server_hangs_says_that_it_is_out_of_date(tab, dashboard, monkeypatch):
    tab.open(dashboard.url)
    answering, jobs = threading.Event(), dashboard.jobs
    monkeypatch.setattr(dashboard, "jobs", lambda *asked: answering.wait(30) and jobs(*asked))
    tab.run("void refresh()")
    until(lambda: tab.box("#stale")["height"], 20)
    assert "out of date: the dashboard has not answered" in tab.text("#stale")
    answering.set()
    until(lambda: not tab.box("#stale")["height"], 20)
