"""`write_files` in the simulator."""

import cmr
from cmr.formats.output_folders import files_in
from cmr.services.interfaces import Span
from tests.simulator.scenarios import counters_of, dice, expect

FOLDER = "s3://simulated/files"


def marked(path):
    """All are of one size, so that only its bytes tell a new file from an old one."""
    cmr.increment("total", mark := dice.randrange(10**8, 10**9))
    return path, b"%d" % mark


async def files_over_files(world):
    """The first job's zombies meet the second's files, which have the same names."""

    def contents():
        found = files_in(world.store, FOLDER)
        return {name: int(world.store.get(Span(entry.url))) for name, entry in found.items()}

    async def write(paths):
        files = cmr.from_items(paths).map(marked)
        job = await world.run(lambda: files.write_files(FOLDER, overwrite=True, wait=False))
        found, counters = contents(), await counters_of(world, job)
        assert counters in (None, {"total": sum(found[path] for path in paths)})
        return found

    old = await write(["a", "b/c", "kept"])
    new = await write(["a", "b/c", "b/d"])
    expect(sorted(new), ["a", "b/c", "b/d", "kept"])
    expect([path for path in old if old[path] == new[path]], ["kept"])
    return lambda: expect(contents(), new)


async def files_in_an_empty_folder(world):
    """A planner that runs again must not refuse the job's own files."""
    files = cmr.from_items(["a", "b/c"]).map(marked)
    # If gc takes a job that failed as it published, its rerun is rightly refused.
    excuses = ["already holds files"] if "gc at once" in world.weather.rates else []
    job = await world.run(lambda: files.write_files(FOLDER, wait=False), excuses)
    return lambda: job and expect(sorted(files_in(world.store, FOLDER)), ["a", "b/c"])
