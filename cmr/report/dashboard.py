"""The reports of a workspace, live. It listens on loopback, needs a token, and only reads.

The token stays in each URL. A browser would send a cookie to every other port of this machine.
"""

import json
import re
import secrets
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock
from typing import Any
from urllib.parse import parse_qs

from cmr.errors import DataError, Error, UsageError
from cmr.protocol import jobs
from cmr.protocol.status import JobStatus, job_status
from cmr.protocol.view import JobView
from cmr.report import page
from cmr.report.facts import Reporter
from cmr.services.workspace import Workspace
from cmr.task.request import Access
from cmr.words import duration

HOST = "127.0.0.1"
# Any port, since a tunnel may change it. A rebinding attack cannot use these names.
_OUR_NAMES = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_PATHS = re.compile(r"/(jobs/(?P<job>[\w-]{1,64}))?", re.ASCII)
_REPORTERS_KEPT = 4
_JOBS_LISTED = 100


class Dashboard(ThreadingHTTPServer):
    def __init__(self, access: Access, port: int) -> None:
        try:
            super().__init__((HOST, port), _Handler)
        except OSError as error:
            message = f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
            raise UsageError(message) from None
        self.token = secrets.token_hex(24)
        self.url = f"http://{HOST}:{self.server_port}/?token={self.token}"
        self._access = access
        self._reporters: dict[str, Reporter] = {}
        self._succeeded: dict[str, JobStatus] = {}
        self._reading = Lock()

    def facts(self, job: str | None) -> dict[str, Any]:
        with self._reading:
            return self._access.call(self._job, job) if job else self._access.call(self._jobs)

    async def _job(self, workspace: Workspace, job: str) -> dict[str, Any]:
        if job not in self._reporters:
            await jobs.get(workspace, job)
            self._reporters[job] = Reporter(await JobView.open(workspace, job))
            if len(self._reporters) > _REPORTERS_KEPT:
                del self._reporters[next(iter(self._reporters))]
        return await self._reporters[job].facts()

    async def _jobs(self, workspace: Workspace) -> dict[str, Any]:
        rows = [row for row in await jobs.all_jobs(workspace) if not row.expired]
        listed = []
        for row in reversed(rows[-_JOBS_LISTED:]):
            if not (status := self._succeeded.get(row.id)):
                view = await JobView.open(workspace, row.id)
                status = await job_status(view, row, await view.ready_stages())
            if row.state == "succeeded":
                self._succeeded[row.id] = status
            listed.append(
                {
                    "id": row.id,
                    "name": row.name,
                    "state": row.state,
                    "tasks": f"{status.tasks_done:,} of {status.tasks_total:,}",
                    "time": duration(max((row.ended or workspace.now()) - row.created, 0)),
                }
            )
        return {"workspace": workspace.url, "jobs": listed}


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard

    def do_GET(self) -> None:
        if not _OUR_NAMES.fullmatch(self.headers.get("Host", "")):
            return self._reply(HTTPStatus.FORBIDDEN, f"Use the address {HOST}, or localhost.")
        path, _, query = self.path.partition("?")
        options = parse_qs(query, keep_blank_values=True)
        token = options.get("token", [""])[0]
        if not secrets.compare_digest(token.encode(), self.server.token.encode()):
            advice = "Open the URL that `cmr dashboard` printed, with its token."
            return self._reply(HTTPStatus.FORBIDDEN, advice)
        if not (asked := _PATHS.fullmatch(path)):
            return self._reply(HTTPStatus.NOT_FOUND, "There is no such page.")
        try:
            facts = self.server.facts(asked["job"])
        except (UsageError, DataError) as error:
            return self._reply(HTTPStatus.NOT_FOUND, str(error))
        except Error as error:
            return self._reply(HTTPStatus.BAD_GATEWAY, str(error))
        if "facts" in options:
            return self._reply(HTTPStatus.OK, json.dumps(facts), "application/json")
        return self._reply(HTTPStatus.OK, page.render(facts, live=True), "text/html")

    def _reply(self, status: HTTPStatus, text: str, kind: str = "text/plain") -> None:
        body = text.encode(errors="replace")
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Referrer-Policy", "no-referrer")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Content-Security-Policy", "frame-ancestors 'none'")
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any, **__: Any) -> None:
        """A page asks every two seconds, which would flood the terminal."""
