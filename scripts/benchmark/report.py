"""Results as Markdown tables and as an SVG chart."""

from statistics import geometric_mean

from scripts.benchmark.results import MEASURES, best_peer, medians
from scripts.benchmark.workloads import ALONE, ENGINES, INPUTS, OURS, PEERS

TITLES = {"whole": "Whole command", "started": "Engine already started"}


def _markdown(header, lines):
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *lines])


def _cell(row, engine, measure):
    if engine in (seconds := medians(row, measure)):
        return f"{seconds[engine]:.2f}"
    return next((run.problem for run in row.get(engine, []) if run.problem), "")


def _speedup(row, measure):
    ours, best = medians(row, measure).get(OURS), best_peer(row, measure)
    return best / ours if ours and best else None


def _in_order(rows):
    return {workload: rows[workload] for workload in INPUTS if workload in rows}


def _table(rows, measure):
    engines = [engine for engine in ENGINES if any(engine in row for row in rows.values())]
    lines = [
        [
            workload,
            *(_cell(row, engine, measure) for engine in engines),
            f"{speedup:.2f}" if (speedup := _speedup(row, measure)) else "",
        ]
        for workload, row in _in_order(rows).items()
    ]
    return _markdown([TITLES[measure], *map(ENGINES.get, engines), "Best peer / cmr"], lines)


def _beside_the_best(rows):
    def cells(row, measure):
        seconds, speedup = medians(row, measure), _speedup(row, measure)
        if not speedup:
            return [_cell(row, OURS, measure), "", ""]
        best = min((peer for peer in PEERS if peer in seconds), key=seconds.get)
        return [f"{seconds[OURS]:.2f}", f"{ENGINES[best]} {seconds[best]:.2f}", f"{speedup:.2f}"]

    lines = [
        [name, *cells(row, "started"), _cell(row, ALONE, "started"), *cells(row, "whole")]
        for name, row in _in_order(rows).items()
    ]
    peer = ["Best peer", "Ratio"]
    return _markdown(["Workload", "Started", *peer, ENGINES[ALONE], "Whole", *peer], lines)


def comparison(rows):
    parts = [*(_table(rows, measure) for measure in MEASURES), _beside_the_best(rows)]
    long = [row for row in _in_order(rows).values() if (best_peer(row, "started") or 0) > 1]
    speedups = [speedup for row in long if (speedup := _speedup(row, "started"))]
    if speedups:
        parts.append(
            f"Already started, on {len(speedups)} of the {len(long)} workloads that take the best "
            f"peer over a second: geometric mean {geometric_mean(speedups):.2f}, "
            f"least {min(speedups):.2f}."
        )
    return "\n\n".join(parts)


def chart(rows):
    """Whole-command times: ours and the best peer's, as two bars a workload on one scale."""
    pairs = {}
    for workload, row in _in_order(rows).items():
        seconds = medians(row, "whole")
        if OURS in seconds and (peers := [peer for peer in PEERS if peer in seconds]):
            pairs[workload] = {name: seconds[name] for name in (OURS, min(peers, key=seconds.get))}
    longest = max((seconds for pair in pairs.values() for seconds in pair.values()), default=1)
    shapes = []
    for number, (workload, pair) in enumerate(pairs.items()):
        top = 44 + 38 * number
        shapes.append(f'<text x="88" y="{top + 18}" text-anchor="end">{workload}</text>')
        for y, (engine, seconds) in zip((top, top + 15), pair.items(), strict=True):
            width, colour = 410 * seconds / longest, "#0969da" if engine == OURS else "#afb8c1"
            shapes.append(
                f'<rect x="96" y="{y}" width="{width:.1f}" height="13" fill="{colour}"/>'
                f'<text x="{101 + width:.1f}" y="{y + 11}" font-size="11">'
                f"{seconds:.1f} {ENGINES[engine]}</text>"
            )
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{50 + 38 * len(pairs)}" '
            'font-family="sans-serif" font-size="13" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            '<text x="16" y="26" font-weight="bold">'
            "Seconds for the whole command: cmr and the fastest peer</text>",
            *shapes,
            "</svg>\n",
        ]
    )
