"""A loopback proxy that holds each HTTP request back, as the distance to a real service would."""

import asyncio
import threading
from contextlib import contextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

_READ_BYTES = 1 << 20


async def _relay(port, delay_seconds, from_client, to_client):
    from_server, to_server = await asyncio.open_connection("127.0.0.1", port, limit=_READ_BYTES)
    # Clients do not pipeline, so the first bytes after a reply begin the next request.
    answered = True

    async def requests():
        nonlocal answered
        while data := await from_client.read(_READ_BYTES):
            if answered:
                answered = False
                await asyncio.sleep(delay_seconds)
            to_server.write(data)
            await to_server.drain()

    async def replies():
        nonlocal answered
        while data := await from_server.read(_READ_BYTES):
            answered = not data.startswith(b"HTTP/1.1 100 ")
            to_client.write(data)
            await to_client.drain()

    async def until_closed(copy, writer):
        with suppress(ConnectionError):
            await copy()
        writer.close()

    # Python 3.11 logs an error for a handler that is cancelled when the proxy stops.
    with suppress(asyncio.CancelledError):
        await asyncio.gather(until_closed(requests, to_server), until_closed(replies, to_client))


@contextmanager
def delayed(endpoint, delay_seconds):
    """The address of a proxy for a loopback endpoint."""
    relay = partial(_relay, urlsplit(endpoint).port, delay_seconds)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        server = runner.run(asyncio.start_server(relay, "127.0.0.1", 0, limit=_READ_BYTES))
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            server.close()
