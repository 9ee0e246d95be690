"""How often the default gate fails on noisy steps: python -m benchmarks.gate_simulation"""

import numpy as np

import tracegraph
from tracegraph.core.base.arrays import Floats
from tracegraph.core.compare.baseline import Baseline, Run
from tracegraph.core.compare.metrics import BUSY, COMPUTE, SPLIT, WALL
from tracegraph.core.compare.tables import FIELDS, NameTable

STEP_NS, NOISE, STEPS = 100_000_000, 0.03, 5
# A stalled step takes from 2 to 10 times as long.
STALL_FACTORS = (2, 10)


def _steps(random: np.random.Generator, slowdown: float, count: int, stall_share: float) -> Floats:
    stalls = np.where(random.random(count) < stall_share, random.uniform(*STALL_FACTORS, count), 1)
    return STEP_NS * (1 + slowdown) * random.normal(1, NOISE, count) * stalls


def _run(steps_ns: Floats) -> Run:
    wall, steps = np.asarray(steps_ns).astype(np.int64), len(steps_ns)
    tables = {key: NameTable.empty(steps, fields) for key, fields in FIELDS.items()}
    busy = wall * 9 // 10
    return Run(
        ranks=(),
        iterations=tuple(range(steps)),
        damage=(),
        metrics=dict.fromkeys(SPLIT, np.zeros_like(wall)) | {WALL: wall, BUSY: busy, COMPUTE: busy},
        tables=tables,
    )


def side_of(*runs: Floats) -> Baseline:
    """Runs with these step times, of which the device is busy for nine tenths."""
    return Baseline(
        accelerator_type="NVIDIA GPU",
        accelerator_model="H100 SXM",
        world_size=None,
        device_count=1,
        step_marker=None,
        communication=(),
        runs=tuple(map(_run, runs)),
    )


def alarm_rate(slowdown: float, trials: int, steps: int = STEPS, stall_share: float = 0) -> float:
    random, failures = np.random.default_rng(1), 0
    for _ in range(trials):
        new, base = (side_of(_steps(random, by, steps, stall_share)) for by in (slowdown, 0))
        failures += not tracegraph.check(new, baseline=base).passed
    return failures / trials


if __name__ == "__main__":
    print("| Steps a side | Stalled steps | No change | 5% slower | 10% slower | 20% slower |")
    for share in (0, 0.1):
        for count in (5, 20):
            rates = (alarm_rate(change, 4000, count, share) for change in (0, 0.05, 0.1, 0.2))
            cells = " | ".join(f"{rate:.1%}" for rate in rates)
            print(f"| {count} | {share:.0%} | {cells} |", flush=True)
