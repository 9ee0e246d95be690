"""Commands on inputs that grow along one axis, against `analyze` and against a tenth of the input.

python -m benchmarks.costs TOOLS_FOLDER [AXIS...]

The folder holds the generators grow_kineto.py and grow_others.py.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROUNDS = 3


class Case(NamedTuple):
    generator: str
    axis: str
    size: int
    commands: tuple[str, ...]


CASES = (
    Case("grow_kineto.py", "streamiters", 10_000, ("critical-path", "what-if")),
    Case("grow_kineto.py", "iters", 10_000, ("iterations",)),
    Case("grow_kineto.py", "names", 20_000, ("kernels --top 0",)),
    Case("grow_kineto.py", "stack", 1000, ("idle", "report -o /dev/null")),
    Case("grow_kineto.py", "collectives", 60_000, ("ranks", "collectives")),
    Case("grow_others.py", "tf", 30_000, ("memory --limit 1MiB",)),
)


def cost(command: str, trace: Path) -> tuple[float, float]:
    """Processor seconds, and the peak memory in MB."""
    name, *options = command.split()
    words = [sys.executable, "-m", "tracegraph", name, str(trace), *options, "--no-cache"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as child:
        _, status, used = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{command} failed on {trace}")
    return used.ru_utime + used.ru_stime, used.ru_maxrss / 1000


def medians(runs: list[tuple[str, Path]]) -> dict[tuple[str, Path], list[float]]:
    """The runs take turns, so that drift hits them alike."""
    rounds = [[cost(*run) for run in runs] for _ in range(ROUNDS)]
    return dict(zip(runs, np.median(rounds, axis=0).tolist(), strict=True))


def main() -> None:
    tools, *axes = sys.argv[1:]
    print(
        "| Input | Command | CPU | Over `analyze` | Memory over `analyze` | Over a tenth of the input |"
    )
    print("|---|---|--:|--:|--:|--:|")
    for case in (case for case in CASES if not axes or case.axis in axes):
        with tempfile.TemporaryDirectory() as folder:
            small, large = (Path(folder, f"{name}.json") for name in ("small", "large"))
            for path, size in ((small, case.size // 10), (large, case.size)):
                generator = Path(tools, case.generator)
                subprocess.run([sys.executable, generator, case.axis, str(size), path], check=True)
            runs = [("analyze --json", large)]
            runs += [(command, path) for command in case.commands for path in (large, small)]
            found = medians(runs)
            base_s, base_mb = found[runs[0]]
            for command in case.commands:
                (cpu_s, peak_mb), (tenth_s, _) = found[command, large], found[command, small]
                print(
                    f"| `{case.axis} {case.size}` | `{command.partition(' -o')[0]}` | "
                    f"{cpu_s:.1f} s | {cpu_s / base_s:.1f} | "
                    f"{peak_mb / base_mb:.1f} | {cpu_s / tenth_s:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
