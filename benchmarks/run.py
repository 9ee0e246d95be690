"""Compare tracegraph with its peers on one trace: python -m benchmarks.run [TRACE]"""

import argparse
import gzip
import json
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

from benchmarks.measure import TRACEGRAPH, WORK, Command, measure, prepare, print_table
from fixtures.make_synthetic import train

JSON_LOAD = "import gzip, json, sys; json.load(gzip.open(sys.argv[1]))"
HTA = (
    "import sys; from hta.trace_analysis import TraceAnalysis;"
    "TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False)"
)
COMMANDS = "analyze kernels ops spans idle launches critical-path what-if roofline memory".split()
DAMAGED_EVENTS = 25


def own_trace() -> Path:
    path = WORK / "synthetic.json.gz"
    return path if path.exists() else train(4000, steps=8000, rank=0, world_size=1).write(path)


def hta_command(trace: Path) -> Command:
    """HolisticTraceAnalysis needs pandas below 3, so it gets an environment of its own."""
    environment, folder = WORK / "hta", WORK / "hta-input"
    if not (environment / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        packages = ["HolisticTraceAnalysis", "pandas<3"]
        subprocess.run([environment / "bin/pip", "install", "-q", *packages], check=True)
        (environment / "ready").touch()
    folder.mkdir(exist_ok=True)
    shutil.copy(trace, folder / "trace.json.gz")
    return [environment / "bin/python", "-c", HTA, folder]


def uncached(trace: Path, *flags: object) -> Command:
    return [*TRACEGRAPH, "analyze", trace, "--json", "--no-cache", *flags]


def peers(trace: Path, with_hta: bool) -> dict[str, Command]:
    return {
        "`json.load(gzip.open(...))`": [sys.executable, "-c", JSON_LOAD, trace],
        "`analyze --json --no-cache`": uncached(trace),
        "the same with `--jobs 1`": uncached(trace, "--jobs", "1"),
        "the same with `--backend orjson`": uncached(trace, "--backend", "orjson"),
        "the same with `--backend ijson`": uncached(trace, "--backend", "ijson"),
        "`analyze --json` from the cache": [*TRACEGRAPH, "analyze", trace, "--json"],
        "`gzip -dc`": ["gzip", "-dc", trace],
    } | ({"HTA, load and temporal breakdown": hta_command(trace)} if with_hta else {})


def layouts(trace: Path) -> dict[str, Command]:
    text = gzip.decompress(trace.read_bytes())
    names = [found.end() for found in re.finditer(rb'"cat": "kernel",\s*"name": "', text)]
    cuts = [0, *names[:: -(-len(names) // DAMAGED_EVENTS)], len(text)]
    variants = {
        "compact, on one line": json.dumps(json.loads(text), separators=(",", ":")).encode(),
        f"{DAMAGED_EVENTS} damaged events": b'a "b" '.join(text[a:b] for a, b in pairwise(cuts)),
    }
    commands = {"as recorded": uncached(trace)}
    for number, (name, data) in enumerate(variants.items()):
        (path := WORK / f"layout{number}.json.gz").write_bytes(gzip.compress(data, 6))
        commands[name] = uncached(path)
    return commands


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, help="gzipped; by default a synthetic one")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-hta", action="store_true")
    parser.add_argument("--commands", action="store_true", help="each command, from the cache")
    parser.add_argument("--layouts", action="store_true", help="compact and damaged copies")
    parser.add_argument("--larger", type=Path, metavar="TRACE", help="how time and memory grow")
    parser.add_argument("--small", type=Path, metavar="TRACE", help="start-up against bare imports")
    options = parser.parse_args()
    prepare()
    trace = options.trace or own_trace()
    tables = [peers(trace, not options.no_hta)]
    if options.commands:
        tables.append({f"`{name}`": [*TRACEGRAPH, name, trace, "--json"] for name in COMMANDS})
    if options.layouts:
        tables.append(layouts(trace))
    if options.larger:
        tables.append({path.name: uncached(path) for path in (trace, options.larger)})
    if options.small:
        imports = "import numpy, typer, rich.table"
        small = [*TRACEGRAPH, "analyze", options.small, "--no-cache"]
        tables.append({f"`{imports}`": [sys.executable, "-c", imports], options.small.name: small})
    for commands in tables:
        print_table(measure(commands, options.repeats))


if __name__ == "__main__":
    main()
