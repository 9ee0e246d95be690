"""Print the table of speed targets: python -m benchmarks.targets [--huge] [--before REVISION]

It tiles public traces from ../shared into benchmarks/.work, which takes a few minutes once.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import TRACEGRAPH, WORK, Command, Measured, measure, prepare, run
from benchmarks.run import uncached
from tracegraph.parsers.io.extension import available_backends

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
BENCHMARK, COPIES, HUGE_COPIES = "a100_ddp_resnet", 25, 1000
TILED_BYTES = 250_000_000
OTHERS = {
    "kineto2023_stack": "Python stacks",
    "h100_owlv2": "shapes",
    "mi300x_ddp_resnet": "ROCm, shapes",
    "b200_vllm_eager": "vLLM",
    "v100_epoch_ns": "times since the epoch",
}


def source_of(name: str) -> Path:
    return SHARED / "traces/kineto" / f"{name}.json.gz"


def tiled(name: str, copies: int | None = None) -> Path:
    """By default, as many copies as make about 250 MB."""
    copies = copies or round(TILED_BYTES / len(gzip.decompress(source_of(name).read_bytes())))
    path = WORK / f"{name}-{copies}.json.gz"
    if not path.exists():
        partial = path.with_suffix(".partial")
        tool = SHARED / "tools/tile_trace.py"
        subprocess.run([sys.executable, tool, source_of(name), str(copies), partial], check=True)
        partial.rename(path)
    return path


def checkout_command(revision: str, trace: Path) -> Command:
    """`analyze` as it was at an earlier commit, which has no extension built."""
    commit = subprocess.check_output(["git", "rev-parse", revision], cwd=ROOT, text=True).strip()
    if not (folder := WORK / commit).exists():
        folder.mkdir()
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        prepare(folder / "tracegraph")
    python, *rest = uncached(trace)
    return ["env", f"PYTHONPATH={folder}", python, "-P", *rest]


def totals(report: Path) -> tuple[int, int, int]:
    (trace,) = json.loads(report.read_text())["traces"]
    (device,) = trace["devices"]
    return device["busy_ns"], device["kernel_count"], len(trace["iterations"])


def row(what: str, seconds: float, against: str, unit_seconds: float, target: str = "") -> None:
    ratio = seconds / unit_seconds
    print(
        f"| {what} | {seconds:.2f} s | {against}, {unit_seconds:.2f} s | {ratio:.2f} | {target} |"
    )


def huge(usual: Measured) -> str:
    """One round, in which its memory is watched too. Returns a line on memory and totals."""
    one, many = WORK / "one.json", WORK / "huge.json"
    run(uncached(source_of(BENCHMARK), "-o", one), watch_memory=False)
    found = run(uncached(tiled(BENCHMARK, HUGE_COPIES), "-o", many), watch_memory=True)
    row("one file of 10 GB", found.seconds, "the 251 MB file", usual.seconds, "45")
    is_exact = totals(many) == tuple(HUGE_COPIES * total for total in totals(one))
    return (
        f"\nThe 10 GB file takes {found.peak_bytes / 1e9:.2f} GB of memory; the target is under 4. "
        f"Its busy time, kernels and steps are {'exact' if is_exact else 'WRONG'}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--huge", action="store_true", help="also one file of 10 GB")
    parser.add_argument("--before", metavar="REVISION", help="compare orjson with this commit")
    options = parser.parse_args()
    if not SHARED.is_dir():
        sys.exit(f"{SHARED} is absent. `python -m benchmarks.run` needs no public trace.")
    if "native" not in available_backends():
        sys.exit("the extension is not built. Run `make bench-targets`, with a C compiler.")
    prepare()
    trace, others = tiled(BENCHMARK, COPIES), {name: tiled(name) for name in OTHERS}
    commands = {
        "gzip": ["gzip", "-dc", trace],
        "native": uncached(trace),
        "cached": [*TRACEGRAPH, "analyze", trace, "--json"],
        "orjson": uncached(trace, "--backend", "orjson"),
    } | ({"before": checkout_command(options.before, trace)} if options.before else {})
    found = measure(commands, options.repeats)
    unzip, native, orjson = found["gzip"], found["native"], found["orjson"]
    print(f"{os.cpu_count()} cores\n\n| | Time | Against | Ratio | Target |\n|---|--:|---|--:|--:|")
    row("`analyze --json --no-cache`, wall", native.seconds, "`gzip -dc`", unzip.seconds, "1.25")
    row("the same, CPU", native.cpu_seconds, "`gzip -dc`", unzip.cpu_seconds, "1.8")
    row("from the cache", found["cached"].seconds, "`gzip -dc`", unzip.seconds, "0.6")
    row("without the extension", orjson.seconds, "`gzip -dc`", unzip.seconds)
    if options.before:
        row("the same", orjson.seconds, f"`{options.before}`", found["before"].seconds, "1.1")
    for name, path in others.items():
        pair = measure({"gzip": ["gzip", "-dc", path], "ours": uncached(path)}, options.repeats)
        row(f"`{name}`: {OTHERS[name]}", pair["ours"].seconds, "`gzip -dc`", pair["gzip"].seconds)
    if options.huge:
        print(huge(native))


if __name__ == "__main__":
    main()
