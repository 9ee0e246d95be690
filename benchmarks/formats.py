"""Time and memory of the profilers' own formats at two sizes: python -m benchmarks.formats [MB]

Each figure is a whole process's, by CPU time. The xplanes are also held against protobuf's own
parse of the whole file.
"""

import gzip
import os
import subprocess
import sys

from benchmarks.measure import WORK, prepare
from fixtures import make_native as make
from fixtures.make_producers import write_database
from tests.support import SHARED

LOAD = """
import sys, tracegraph
from tracegraph.parsers.producers.xla import xplane
from tracegraph.parsers.producers.perfetto import reader
began = time.process_time()
tracegraph.load(sys.argv[1], cache=False)
"""
PARSE = """
import sys
from tracegraph.parsers.io.messages import Schema
schema = Schema({
    "Plane": "1 id int, 2 name bytes, 3 lines Line*, 4 events Entry*, 5 names Entry*, 6 stats Stat*",
    "Line": "1 id int, 2 name bytes, 3 timestamp int, 4 events Event*",
    "Event": "1 id int, 2 offset int, 3 duration int, 4 stats Stat*",
    "Stat": "1 id int, 2 a double|, 3 b uint|, 4 c int|, 5 d bytes|, 6 e bytes|, 7 f uint|",
    "Entry": "1 key int, 2 value Metadata",
    "Metadata": "1 id int, 2 name bytes, 3 more bytes, 4 short bytes, 5 stats Stat*",
})
data = open(sys.argv[1], "rb").read()
began = time.process_time()
space = schema.parse_list("Plane", data)
"""
REPORT = """
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(time.process_time() - began, int(peak) * 1024 / 1e6)
"""


def one_line_xplane(path, size):
    """The hardest layout: one stream and one thread, with an id on every event."""
    count, details = size // 72, make.Ref("regs:32 grid:8,1,1")
    work = [
        (
            f"fusion.{n % 500}",
            10 * n + 5,
            4,
            {
                "correlation_id": n,
                "kernel_details": details,
                "name": make.Ref(f"jit(f)/layer{n % 500}/dot"),
            },
        )
        for n in range(count)
    ]
    calls = [
        ("cuLaunchKernel", 10 * n, 2, {"correlation_id": n, "device_id": 0}) for n in range(count)
    ]
    path.write_bytes(
        make.plane("/device:GPU:0", {"Stream #1": work}) + make.plane("/host:CPU", {"main": calls})
    )


def repeated(name):
    def write(path, size):
        data = gzip.decompress((SHARED / f"traces/native/xplane/{name}.xplane.pb.gz").read_bytes())
        path.write_bytes(data * max(round(size / len(data)), 1))

    return write


def steps(size, step_bytes):
    return list(make.rocm_run(size // step_bytes))


WRITERS = {
    "xplane, one line": one_line_xplane,
    "xplane, tf2_v100 repeated": repeated("tf2_v100"),
    "xplane, jax_tpu_v6e repeated": repeated("jax_tpu_v6e"),
    "Perfetto": lambda path, size: path.write_bytes(
        make.perfetto(make.rocprofv3_packets(steps(size, 8000)))
    ),
    "rocprofv3 JSON": lambda path, size: path.write_text(make.rocprofv3_json(steps(size, 8000))),
    "rocprofv3 CSV": lambda path, size: path.write_text(
        "".join(make.rocprofv3_csv(steps(size, 8000)).values())
    ),
    "rocpd": lambda path, size: write_database(path, make.rocpd(steps(size, 8000))),
}


def measured(program, path):
    """The least CPU seconds of two runs, and the peak in MB."""
    command = [sys.executable, "-c", f"import time\n{program}{REPORT}", path]
    return min(tuple(map(float, subprocess.check_output(command).split())) for _ in range(2))


def main(megabytes=100):
    prepare()
    path = WORK / "formats"
    print(
        "| Input | MB | Seconds | Peak MB | Time over a tenth's | Peak over a tenth's | Over "
        "protobuf's parse |"
    )
    print("|---|---|---|---|---|---|---|")
    for name, write in WRITERS.items():
        if "repeated" in name and not SHARED.is_dir():
            continue
        runs = []
        for size in (megabytes * 10**5, megabytes * 10**6):
            write(path, size)
            runs.append(measured(LOAD, path))
        (small_s, small_mb), (seconds, peak_mb) = runs
        parse = f"{seconds / measured(PARSE, path)[0]:.1f}" if "xplane" in name else ""
        cells = (
            f"{seconds:.1f} | {peak_mb:.0f} | {seconds / small_s:.1f} | {peak_mb / small_mb:.1f}"
        )
        print(f"| {name} | {os.path.getsize(path) / 1e6:.0f} | {cells} | {parse} |", flush=True)
    path.unlink()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
