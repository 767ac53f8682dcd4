"""Opening a table's catalog on a worker, with no secret in the job's files."""

import os
import pkgutil
import re
from typing import Any

from pyiceberg.catalog import Catalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io import PY_IO_IMPL
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import StaticTable
from pyiceberg.utils.config import Config

from cmr.connectors.submission import Submission
from cmr.errors import UsageError
from cmr.lake.iceberg.location import CatalogRecipe, InCatalog
from cmr.lake.iceberg.store_io import StoreIO
from cmr.lake.tables import store_url
from cmr.services.interfaces import Store, is_remote

# Only these travel, since any other may be a secret.
_PLAIN = re.compile(
    r"type|uri|warehouse|prefix|scope|audience|resource|oauth2-server-uri|table-name|schema_version"
    r"|rest\.(sigv4-enabled|signing-region|signing-name)|(client|glue|dynamodb)\.region"
    r"|glue\.(id|endpoint|skip-archive)|hive\.(hive2-compatible|kerberos-[\w-]+)|ugi"
)
_URL_WITH_A_SECRET = re.compile(
    r"://[^/]*:.*@|[?;].*(pass|pwd|token|secret|key|sig)", re.IGNORECASE
)
_SIGNS_IN = re.compile(r"uri|token|credential|auth.*|header\.authorization", re.IGNORECASE)
_SQLITE = re.compile(r"(sqlite[+\w]*:///)([^?]*)(.*)")
_VARIABLES = "PYICEBERG_CATALOG__"


def static_table(url: str, store: Store) -> StaticTable:
    if not url.endswith((".metadata.json", ".metadata.json.gz")):
        raise UsageError(
            f"{url} is not an Iceberg metadata file, whose name ends in .metadata.json. Only a "
            "catalog knows which one is current, so give that file, or catalog.load_table(name)."
        )
    io = StoreIO(store=store)
    metadata = FromInputFile.table_metadata(io.new_input(url))
    return StaticTable(("static", url), metadata, url, io, NoopCatalog("static"))


def opened(recipe: CatalogRecipe) -> Catalog:
    properties: dict[str, Any] = {**(Config().get_catalog_config(recipe.name) or {})}
    properties |= recipe.properties | {PY_IO_IMPL: f"{StoreIO.__module__}.{StoreIO.__name__}"}
    catalog: Catalog = pkgutil.resolve_name(recipe.class_path)(recipe.name, **properties)
    return catalog


def recipe_for(location: InCatalog, job: Submission) -> CatalogRecipe:
    """It is tried here, so that a job does not run only to fail at its commit."""
    catalog, kind = location.catalog, type(location.catalog)
    plain = {
        key: value
        for key, value in catalog.properties.items()
        if _PLAIN.fullmatch(key) and isinstance(value, str) and not _URL_WITH_A_SECRET.search(value)
    }
    if sqlite := _SQLITE.fullmatch(plain.get("uri", "")):
        if is_remote(job.access.url) or sqlite[2] in ("", ":memory:"):
            raise UsageError(f"Workers cannot reach the catalog of {location}, at {sqlite[0]}.")
        plain["uri"] = sqlite[1] + os.path.abspath(sqlite[2]) + sqlite[3]
    recipe = CatalogRecipe(catalog.name, f"{kind.__module__}:{kind.__qualname__}", plain)
    withheld = sorted(catalog.properties.keys() - plain.keys())
    given = any(name.upper().startswith(_VARIABLES) for name in job.settings.env)
    if is_remote(job.access.url) and any(map(_SIGNS_IN.fullmatch, withheld)) and not given:
        raise _without_secrets(location, withheld, "the setting env names no variable for it")
    own = catalog.load_table(location.identifier)
    if not job.access.store.stat(store_url(own.metadata_location)):
        raise UsageError(
            f"The files of {location} are not found at {own.metadata_location}. Its catalog's "
            "settings for S3 are not used: set AWS_ENDPOINT_URL and credentials as for any bucket."
        )
    try:
        theirs = recipe.load_table(location.identifier).metadata.table_uuid
    except Exception as error:  # Its text may quote a secret.
        raise _without_secrets(location, withheld, f"it gave {type(error).__name__}") from None
    if theirs != own.metadata.table_uuid:
        raise _without_secrets(location, withheld, "it gave another table")
    job.imports.update(["pyiceberg", "arro3", kind.__module__, *_drivers(catalog)])
    return recipe


def _drivers(catalog: Any) -> list[str]:
    """What PyIceberg leaves to its extras."""
    if engine := getattr(catalog, "engine", None):
        return ["sqlalchemy", engine.dialect.loaded_dbapi.__name__]
    return ["thrift"] if type(catalog).__name__ == "HiveCatalog" else []


def _without_secrets(location: InCatalog, withheld: list[str], why: str) -> UsageError:
    text = f"Workers could not open the catalog of {location}: {why}."
    if withheld:
        key = next(filter(_SIGNS_IN.fullmatch, withheld), withheld[0])
        variable = f"{location.catalog_name}__{key}".replace("-", "_").replace(".", "__").upper()
        text += (
            f" They are not given {', '.join(withheld)}, which may be secret. Set what they need "
            f"in variables such as {_VARIABLES}{variable}, which on AWS the setting env names."
        )
    return UsageError(text)
