"""Time whole processes, and add up the memory of all that they start."""

import compileall
import contextlib
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

import tracegraph

WORK = Path(__file__).parent / ".work"
TRACEGRAPH = [sys.executable, "-m", "tracegraph"]
Command = Sequence[object]


class Measured(NamedTuple):
    seconds: float
    peak_bytes: int
    cpu_seconds: float  # of all its processes and threads


def prepare(package: Path = Path(tracegraph.__file__).parent) -> None:
    """Give a checkout the bytecode that an installed copy has, and a cache of its own."""
    WORK.mkdir(exist_ok=True)
    os.environ["TRACEGRAPH_CACHE_DIR"] = str(WORK / "cache")
    for folder in ("", "cli", "core", "parsers"):
        compileall.compile_dir(package / folder, quiet=1)


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(command: Command, watch_memory: bool) -> Measured:
    began, cpu_before, peak = time.perf_counter(), _children_cpu_seconds(), 0
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet) as process:
        while watch_memory and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(process.pid)
                peak = max(peak, sum(p.memory_info().rss for p in [root, *root.children(True)]))
            time.sleep(0.01)
    if process.returncode:
        sys.exit(f"exit {process.returncode}: {' '.join(map(str, command))}")
    return Measured(time.perf_counter() - began, peak, _children_cpu_seconds() - cpu_before)


def measure(commands: Mapping[str, Command], repeats: int) -> dict[str, Measured]:
    """Median times over rounds in which the commands take turns, so that drift hits them alike.

    Watching memory takes processor time, so that is a round of its own, which also warms up.
    """
    peaks = {name: run(command, True).peak_bytes for name, command in commands.items()}
    rounds = [{name: run(c, False) for name, c in commands.items()} for _ in range(repeats)]
    return {
        name: Measured(
            statistics.median(r[name].seconds for r in rounds),
            peak,
            statistics.median(r[name].cpu_seconds for r in rounds),
        )
        for name, peak in peaks.items()
    }


def print_table(results: Mapping[str, Measured]) -> None:
    """Ratios are to the first row."""
    unit = next(iter(results.values()))
    print("\n| | Wall | Ratio | Peak memory | Ratio |\n|---|--:|--:|--:|--:|")
    for name, (seconds, peak, _) in results.items():
        times = f"{seconds:.2f} s | {seconds / unit.seconds:.2f}"
        print(
            f"| {name} | {times} | {peak / 1e6:,.0f} MB | {peak / unit.peak_bytes:.2f} |",
            flush=True,
        )
