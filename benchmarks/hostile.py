"""Input that must end quickly under a 1 GB address-space limit: python -m benchmarks.hostile"""

import gzip
import resource
import subprocess
import time

from benchmarks.measure import TRACEGRAPH, WORK, prepare

EVENT = b'{"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": 1, "dur": 1}'
BAD = EVENT.replace(b'"k"', b'"a "b" \\q"') + b",\n"
OPEN, MEGA = b'{"traceEvents": [' + EVENT + b",", 1_000_000
# A start, a piece, and how many times it is repeated.
CASES = {
    "1 GB of spaces": (b"", b" " * MEGA, 1000),
    "1 GB of spaces between events": (OPEN, b" " * MEGA, 1000),
    "1 GB of spaces inside an event": (OPEN + b'{"ph":', b" " * MEGA, 1000),
    "a 1 GB string in an event": (OPEN + b'{"name": "', b"x" * MEGA, 1000),
    "a 1 GB string in the metadata": (b'{"note": "', b"x" * MEGA, 1000),
    "a million open brackets": (b"", b"[" * MEGA, 1),
    "a million open brackets in an event": (OPEN + b'{"args":', b"[" * MEGA, 1),
    "100,000 damaged events": (OPEN, BAD * 10_000, 10),
    "400,000 damaged events": (OPEN, BAD * 10_000, 40),
}


def limit_memory() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))


def main() -> None:
    prepare()
    path = WORK / "hostile.json.gz"
    print("| Input | Wall | Exit | Last message |\n|---|--:|--:|---|")
    for name, (start, piece, times) in CASES.items():
        path.write_bytes(gzip.compress(start) + gzip.compress(piece) * times)
        began = time.perf_counter()
        command = [*TRACEGRAPH, "analyze", path, "--no-cache"]
        done = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit_memory)
        message = done.stderr.strip().rpartition(f"{path}: ")[2][:70]
        print(f"| {name} | {time.perf_counter() - began:.1f} s | {done.returncode} | {message} |")


if __name__ == "__main__":
    main()
