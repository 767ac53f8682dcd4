"""Time cmr beside its peers: scripts/python -m scripts.benchmark --help"""

import argparse
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from scripts.benchmark import measure, processes, report
from scripts.benchmark.results import Results, contends, faults
from scripts.benchmark.workloads import ENGINES, INPUTS, ON_AWS, OURS, PEERS, runs_on

WARM_UP_SCALE = 0.001


def parse_options():
    parser = argparse.ArgumentParser(
        prog="scripts/python -m scripts.benchmark",
        description=measure.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    option = parser.add_argument
    option("--workloads", nargs="+", choices=INPUTS, metavar="NAME", help=" ".join(INPUTS))
    option("--engines", nargs="+", choices=ENGINES, metavar="NAME", help=" ".join(ENGINES))
    option("--scale", type=float, default=1, help="of the inputs; 1 takes 5 GB (default)")
    option("--runs", type=int, default=3, help="rounds (3); 0 only prints the kept results")
    option("--limit", type=float, default=120, help="seconds that one process may take (120)")
    option("--contenders", action="store_true", help="repeat only peers within 1.5x of the best")
    option("--exact", action="store_true", help="time the peers' whole commands separately")
    option("--aws", action="store_true", help="inputs on MinIO; queues and ledger on ministack")
    option("--latency", action="store_true", help="as --aws, with a delay on every request")
    option("--data", type=Path, default=Path(tempfile.gettempdir(), "cmr-benchmark"))
    option("--results", type=Path, help="a JSON file to add to (results.json in the data folder)")
    option("--chart", type=Path, metavar="FILE.svg", help="draw the whole-command times")
    options = parser.parse_args()
    on_aws = options.aws or options.latency
    options.workloads = options.workloads or (ON_AWS if on_aws else list(INPUTS))
    options.engines = options.engines or ([OURS, *PEERS] if on_aws else list(ENGINES))
    options.results = options.results or options.data / "results.json"
    if on_aws and ({*options.workloads} - {*ON_AWS} or {*options.engines} - {OURS, *PEERS}):
        parser.error(f"On AWS services, cmr and its peers run only {', '.join(ON_AWS)}.")
    if options.scale < WARM_UP_SCALE:
        parser.error(f"The least scale is {WARM_UP_SCALE}.")
    return options


def generated(data, scale, names):
    folder = data.resolve() / f"scale-{scale:g}"
    if missing := sorted(name for name in names if not (folder / name).exists()):
        print(f"Generating {', '.join(missing)} in {folder}", file=sys.stderr)
        command = [processes.PEERS_PYTHON, "-m", "scripts.benchmark.data", folder, str(scale)]
        subprocess.run([*command, *missing], cwd=processes.ROOT, check=True)
    return str(folder)


def alternate(runners, workloads, rows, options, save):
    """Engines take turns, so that a change in the machine's speed falls on all alike."""
    for round_number in range(options.runs):
        for workload in workloads:
            row = rows.setdefault(workload, {})
            for name, runner in runners.items():
                if not runs_on(runner.engine, workload):
                    continue
                if round_number == 0:
                    row[name] = []
                elif row[name][-1].problem or (
                    options.contenders and name in PEERS and not contends(row, name)
                ):
                    continue
                row[name].append(run := runner.measure(workload))
                outcome = run.problem or f"{run.whole:.2f} s whole, {run.started:.2f} s started"
                print(f"{round_number + 1} {workload} {name}: {outcome}", file=sys.stderr)
                save()


def run_rounds(options, rows, save):
    processes.install_peers(options.engines)
    names = {name for workload in ["tiny", *options.workloads] for name in INPUTS[workload]}
    inputs = [generated(options.data, scale, names) for scale in (options.scale, WARM_UP_SCALE)]
    with ExitStack() as stack:
        scratch, variables = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        if on_aws := options.aws or options.latency:
            from scripts.benchmark import cloud

            variables = stack.enter_context(cloud.emulated_workspace())
            inputs = [cloud.uploaded(Path(folder), names) for folder in inputs]
            if options.latency:
                variables = stack.enter_context(cloud.behind_proxies(variables))
        ours = measure.Runner(OURS, *inputs, scratch, options.limit, options.exact, variables)
        runners = {engine: replace(ours, engine=engine) for engine in options.engines}
        handed_over = ["tiny"] if on_aws and "tiny" in options.workloads else []
        workloads = [name for name in options.workloads if name not in handed_over]
        alternate(runners, workloads, rows, options, save)
        if handed_over:
            if OURS in runners:
                runners[OURS] = stack.enter_context(cloud.waiting_worker(ours))
            alternate(runners, handed_over, rows, options, save)


def main():
    # Trials have sessions of their own, so they end only if this process unwinds.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options = parse_options()
    kept = options.results
    results = Results.model_validate_json(kept.read_text()) if kept.exists() else Results()
    place = (
        "added latency" if options.latency else "AWS emulators" if options.aws else "local files"
    )
    setting = f"Scale {options.scale:g}, {place}"
    rows = results.settings.setdefault(setting, {})
    if options.runs:
        run_rounds(options, rows, lambda: kept.write_text(results.model_dump_json(indent=1)))
    print(f"{setting}. Median seconds.\n")
    print(report.comparison(rows))
    if options.chart:
        options.chart.write_text(report.chart(rows))
    sys.exit("\n".join(faults(rows)) or None)


if __name__ == "__main__":
    main()
