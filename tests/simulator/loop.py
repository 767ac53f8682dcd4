"""An event loop whose clock jumps to the next timer, and whose threads are greenlets."""

import asyncio
from functools import partial

from greenlet import getcurrent, greenlet


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._selector = self
        self._now = 0.0

    def time(self):
        return self._now

    def select(self, timeout):
        assert timeout is not None, "Everything is waiting, and no timer is set."
        self._now += timeout

    def run_in_executor(self, executor, function, *args):
        # A thread goes on when its caller is cancelled, and asyncio then drops its exception.
        thread = self.create_task(run_blocking(partial(function, *args)))
        thread.add_done_callback(lambda _: thread.cancelled() or thread.exception())
        return asyncio.shield(thread)

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def run(main):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main)


async def run_blocking(function):
    """Run blocking code, and let the loop go on whenever it calls `block_on`."""
    thread = greenlet(function)
    try:
        wanted = thread.switch()
        while not thread.dead:
            try:
                value = await wanted
            except Exception as error:
                wanted = thread.throw(error)
            else:
                wanted = thread.switch(value)
        return wanted
    finally:
        while not thread.dead:  # Killed: whatever its `finally` blocks ask for does not happen.
            if asyncio.iscoroutine(wanted := thread.throw()):
                wanted.close()


def block_on(awaitable):
    return getcurrent().parent.switch(awaitable)
