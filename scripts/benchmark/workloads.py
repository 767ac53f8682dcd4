"""The workloads, what each reads, and which engine's module holds it."""

INPUTS = {
    "tiny": ["note"],
    "wordcount": ["words"],
    "sessions": ["logs"],
    "inverted": ["documents"],
    "nested": ["baskets"],
    "rules": ["scans"],
    "duplicates": ["scans"],
    "distribute": ["scans"],
    "indexed": ["scans"],
    "interlace": ["scans"],
    "join": ["lineitem", "orders"],
    "skewed": ["payments", "accounts"],
    "sort": ["records"],
    "latest": ["events"],
    "windowed": ["events"],
    "top3": ["events"],
    "asof": ["events", "prices"],
}
IN_ONE_TEXT = ["latest", "windowed", "top3", "asof"]
"""One function serves GridBatch and Polars. No peer has these yet."""
MAP_REDUCE = ["tiny", "wordcount", "sessions", "inverted", "nested"]
ON_AWS = ["wordcount", "sessions", "duplicates", "join"]

OURS = "cmr"
PEERS = ["spark", "dask", "ray", "daft"]
ENGINES = {
    OURS: "cmr",
    "spark": "PySpark",
    "dask": "Dask",
    "ray": "Ray Data",
    "daft": "Daft on Ray",
    "polars": "Polars alone",
}


def runs_on(engine, workload):
    """Polars alone is a reference only where no Python function is called."""
    if workload in IN_ONE_TEXT:
        return engine in (OURS, "polars")
    return engine != "polars" or workload not in [*MAP_REDUCE, "rules"]


def module_of(engine, workload):
    name = "gridbatch" if engine == OURS and workload not in MAP_REDUCE else engine
    return f"scripts.benchmark.engines.on_{name}"
