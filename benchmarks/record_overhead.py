"""How much each kind of evidence slows a step under `tracegraph record`.

    python -m benchmarks.record_overhead PYTHON_WITH_TORCH [RUNS]

Each ratio is within one process: the median CPU time of its recorded steps, over that of its
unprofiled warm-up steps. CPU time, because a shared machine's wall time varies more than the effect.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile

PROGRAM = """
import sys, time, torch
width, steps = map(int, sys.argv[1:])
layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 4)
optimizer = torch.optim.AdamW(model.parameters())
times_s = []
optimizer.register_step_post_hook(lambda *_: times_s.append(time.process_time() - began_s))
for _ in range(steps):
    began_s = time.process_time()
    optimizer.zero_grad()
    model(torch.rand(4, width // 2, width)).square().mean().backward()
    optimizer.step()
print(times_s)
"""
WIDTHS = (32, 160)
OPTIONS = ("--no-shapes", "--shapes", "--memory", "--stacks")
STEPS = 10


def measure(python: str, width: int, option: str) -> tuple[float, float]:
    """The median unprofiled step in milliseconds, and the recorded one over it."""
    warmup = STEPS + 2
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tracegraph", "record", "-o", folder, option]
        command += ["--keep-running", f"--warmup={warmup}", f"--steps={STEPS}", "--"]
        command += [python, "-c", PROGRAM, str(width), str(warmup + STEPS)]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "TRACEGRAPH_CACHE_DIR": f"{folder}/.c"}
        done = subprocess.run(command, env=environment, check=True, capture_output=True)
    times_s = json.loads(done.stdout.splitlines()[0])
    unprofiled_s = statistics.median(times_s[1 : warmup - 1])
    return unprofiled_s * 1000, statistics.median(times_s[warmup:]) / unprofiled_s


def main(python: str, runs: str = "5") -> None:
    for width in WIDTHS:
        # In turns, so that a busy minute on the machine does not fall on one option.
        rounds = [[measure(python, width, option) for option in OPTIONS] for _ in range(int(runs))]
        step_ms = statistics.median(ms for results in rounds for ms, _ in results)
        print(f"width {width}: {step_ms:.1f} ms a step without the profiler")
        for option, results in zip(OPTIONS, zip(*rounds, strict=True), strict=True):
            ratios = sorted(ratio for _, ratio in results)
            median = statistics.median(ratios)
            print(f"  {option:12} {median:.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
