"""The reports of a workspace, live. It listens on loopback, needs a token, and only reads.

The token stays in each URL. A browser would send a cookie to every other port of this machine.
"""

import json
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock
from typing import Any
from urllib.parse import parse_qs

from cmr.errors import DataError, Error, MissingError, UsageError
from cmr.protocol import jobs
from cmr.protocol.view import JobView
from cmr.report import page
from cmr.report.facts import Reporter
from cmr.report.job_list import job_list
from cmr.services.workspace import Workspace, marker_url
from cmr.task.request import Access

HOST = "127.0.0.1"
# Any port, since a tunnel may change it. A rebinding attack cannot use these names.
_OUR_NAMES = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_PATHS = re.compile(r"/(jobs/(?P<job>[\w-]{1,64}))?", re.ASCII)
_REPORTERS_KEPT = 4


class Dashboard(ThreadingHTTPServer):
    def __init__(self, connect: Callable[[str | None], Access], port: int) -> None:
        """`connect` gives a new connection once a workspace has been deleted and made again."""
        self._connect, self._access = connect, connect(None)
        try:
            super().__init__((HOST, port), _Handler)
        except OSError as error:
            message = f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
            raise UsageError(message) from None
        self.token = secrets.token_hex(24)
        self.url = f"http://{HOST}:{self.server_port}/?token={self.token}"
        self._reporters: dict[str, Reporter] = {}
        self._reading = Lock()

    def job(self, job: str) -> dict[str, Any]:
        with self._reading:
            return self._present().call(self._job, job)

    def jobs(self, words: str, page: int) -> dict[str, Any]:
        with self._reading:
            return self._present().call(job_list, words, page)

    def _present(self) -> Access:
        url = self._access.url
        if not self._access.store.stat(marker_url(url)):  # Connecting would make a new one.
            raise MissingError(f"The workspace {url} has been deleted.")
        if (access := self._connect(url)) is not self._access:
            self._access, self._reporters = access, {}
        return access

    async def _job(self, workspace: Workspace, job: str) -> dict[str, Any]:
        if (await jobs.get(workspace, job)).expired:
            raise MissingError(f"gc has removed job {job}.")
        if job not in self._reporters:
            self._reporters[job] = Reporter(await JobView.open(workspace, job))
            if len(self._reporters) > _REPORTERS_KEPT:
                del self._reporters[next(iter(self._reporters))]
        return await self._reporters[job].facts()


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
        status = HTTPStatus.OK
        try:
            facts = self._facts(path, options)
        except Error as error:
            missing = isinstance(error, UsageError | DataError)
            status = HTTPStatus.NOT_FOUND if missing else HTTPStatus.BAD_GATEWAY
            facts = {"problem": str(error)}
        if "facts" in options:
            return self._reply(status, json.dumps(facts), "application/json")
        return self._reply(status, page.render(facts, live=True), "text/html")

    def _facts(self, path: str, options: dict[str, list[str]]) -> dict[str, Any]:
        if not (asked := _PATHS.fullmatch(path)):
            raise UsageError("There is no such page.")
        if asked["job"]:
            return self.server.job(asked["job"])
        number = re.fullmatch(r"[0-9]{1,9}", options.get("page", [""])[0])
        return self.server.jobs(options.get("filter", [""])[0], int(number[0]) if number else 1)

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
        with suppress(ConnectionError):  # The page has gone, or has given up.
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_: Any, **__: Any) -> None:
        """A page asks every two seconds, which would flood the terminal."""
