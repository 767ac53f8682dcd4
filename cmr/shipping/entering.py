"""Making a job's own modules importable in the process that runs its tasks."""

from collections import Counter
from pathlib import Path

from cmr.protocol import names
from cmr.protocol.records import Environment
from cmr.services.cache import CachingReader
from cmr.services.interfaces import Span, Store
from cmr.shipping.module_globals import adopt
from cmr.shipping.modules import make_importable


def set_up_modules(
    environment: Environment, workspace: str, store: Store, cache: CachingReader, folder: Path
) -> None:
    changes = environment.changed_globals and store.get(Span(environment.changed_globals))
    if environment.modules:
        span = Span(names.modules_url(workspace, environment.modules))
        (archive,) = cache.get_all([span], Counter())
        make_importable(environment, archive, folder)
    if changes:
        adopt(changes)
