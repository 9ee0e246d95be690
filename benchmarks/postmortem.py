"""`memory` on a snapshot and `hang` on dumps, against unpickling: python -m benchmarks.postmortem

The figures are processor seconds of whole processes, workers included: the median of three rounds.
"""

import os
import pickle
import resource
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import TRACEGRAPH, WORK, Command, prepare
from fixtures.make_snapshots import TORCH, Allocator, stack, train

ENTRIES, RANKS, RING_ENTRIES = 1_000_000, 1024, 2000
LIBRARY_FRAMES, CALL_SITES = 25, 200
RECORDED = Path(__file__).parent.parent / "fixtures/recorded/hangs/absent/trace_0"
UNPICKLE = """
import gc, pickle, sys
if sys.argv[1] == "off":
    gc.disable()
for path in sys.argv[2:]:
    with open(path, "rb") as file:
        pickle.load(file)
"""


def write_snapshot() -> Path:
    """A step is repeated, with stacks of about 30 frames, as deep as those of real files."""
    before, after = (train(Allocator(), steps, layers=32) for steps in (2, 3))
    step, snapshot = after.entries[len(before.entries) :], after.snapshot()
    library = [f"{TORCH}/nn/functional.py:{line}:linear" for line in range(LIBRARY_FRAMES)]
    sites = [stack(*library, f"layers.py:{line}:forward")[:-1] for line in range(CALL_SITES)]
    history = snapshot["device_traces"][0]
    while len(history) < ENTRIES:
        for site, entry in enumerate(step):
            frames = entry["frames"] and sites[site % CALL_SITES] + entry["frames"]
            if entry["action"] == "free_completed":
                frames = history[-1]["frames"]  # PyTorch shares the list between the two
            history.append(entry | {"frames": frames, "time_us": history[-1]["time_us"] + 5})
    path = WORK / "million.pickle"
    path.write_bytes(pickle.dumps(snapshot, 4))
    return path


def write_dumps(entry_count: int) -> Path:
    """A recorded entry is repeated. Rank 700 lacks the last."""
    folder = WORK / f"dumps{entry_count}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    dump = pickle.loads(RECORDED.read_bytes())
    dump["pg_config"] = {"0": {"name": "0", "desc": "default_pg", "ranks": str([*range(RANKS)])}}
    last = dump["entries"][-1]
    entries = [
        last
        | {"record_id": n, "collective_seq_id": n + 1, "retired": n < entry_count - 1}
        | {"input_sizes": [[n % 50]], "output_sizes": [[n % 50]], "frames": [*last["frames"]]}
        | {"input_dtypes": ["Float"], "output_dtypes": ["Float"]}
        for n in range(entry_count)
    ]
    (folder / "trace_0").write_bytes(pickle.dumps(dump | {"entries": entries}, 2))
    (folder / "trace_700").write_bytes(pickle.dumps(dump | {"entries": entries[:-1]}, 2))
    for rank in set(range(RANKS)) - {0, 700}:
        os.link(folder / "trace_0", folder / f"trace_{rank}")
    return folder


def cpu_seconds(command: Command) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main(rounds: str = "3") -> None:
    prepare()
    cases = {"`memory`, a million entries": ("memory", write_snapshot())}
    for count in (RING_ENTRIES, 200, 12):
        cases[f"`hang`, {RANKS:,} ranks of {count:,} entries"] = ("hang", write_dumps(count))
    print("| | tracegraph | `pickle.load` | Ratio | With the collector off | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (command, path) in cases.items():
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        commands = [[*TRACEGRAPH, command, path]]
        commands += [[sys.executable, "-c", UNPICKLE, gc, *files] for gc in ("on", "off")]
        times = [[cpu_seconds(each) for each in commands] for _ in range(int(rounds))]
        ours, *others = map(statistics.median, zip(*times, strict=True))
        cells = " | ".join(f"{other:.2f} s | {ours / other:.2f}" for other in others)
        print(f"| {name} | {ours:.2f} s | {cells} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
