"""The workloads, what each reads, and which engine's module holds it."""

INPUTS = {
    "tiny": ["note"],
    "wordcount": ["words"],
    "sessions": ["logs"],
    "inverted": ["documents"],
    "nested": ["baskets"],
    "minhash": ["articles"],
    "spans": ["logs"],
    "requests": ["requests"],
    "centres": ["points"],
    "rules": ["scans"],
    "duplicates": ["scans"],
    "distribute": ["scans"],
    "indexed": ["scans"],
    "interlace": ["scans"],
    "join": ["lineitem", "orders"],
    "skewed": ["payments", "accounts"],
    "by_text": ["sales", "products"],
    "by_decimal": ["sales", "products"],
    "pagerank": ["links"],
    "sort": ["records"],
    "latest": ["events"],
    "windowed": ["events"],
    "top3": ["events"],
    "asof": ["events", "prices"],
}
IN_ONE_TEXT = ["latest", "windowed", "top3", "asof"]
"""One function serves GridBatch and Polars. No peer has these yet."""
MAP_REDUCE = ["tiny", "wordcount", "sessions", "inverted", "nested", "minhash", "spans", "requests"]
IN_PYTHON = [*MAP_REDUCE, "centres", "rules"]
SECOND = "-2"
"""Ends the name of a workload whose functions are those of `layered`."""
INPUTS |= {name + SECOND: INPUTS[name] for name in IN_PYTHON if name != "tiny"}
ON_AWS = ["tiny", "wordcount", "sessions", "duplicates", "join"]
"""There, a `cmr worker` that is already waiting runs the tiny job."""

OURS, ALONE = "cmr", "alone"
PEERS = ["spark", "dask", "ray", "daft", "sail"]
ENGINES = {
    OURS: "cmr",
    "spark": "PySpark",
    "dask": "Dask",
    "ray": "Ray Data",
    "daft": "Daft on Ray",
    "sail": "Sail",
    "polars": "Polars alone",
    ALONE: "Function alone",
}


def runs_on(engine, workload):
    """Polars alone is a reference only where no Python function is called."""
    if workload in IN_ONE_TEXT:
        return engine in (OURS, "polars")
    if engine == ALONE:
        return base_of(workload) in IN_PYTHON and workload != "tiny"
    if engine == "sail":  # It has no bucketed tables, and does not write sorted rows in order.
        return workload not in ("distribute", "indexed", "sort")
    return engine != "polars" or base_of(workload) not in IN_PYTHON


def base_of(workload):
    return workload.removesuffix(SECOND)


def module_of(engine, workload):
    name = "gridbatch" if engine == OURS and base_of(workload) not in MAP_REDUCE else engine
    return f"scripts.benchmark.engines.on_{name}"
