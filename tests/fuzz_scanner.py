"""Fuzz the C scanner against orjson, under AddressSanitizer and UBSan. It needs gcc.

python -m tests.fuzz_scanner SECONDS [FIRST_SEED [MOST_INPUTS]]
"""

import importlib.util
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import orjson

from tests import generators
from tests.support import ROOT
from tracegraph.core.base.errors import LimitError
from tracegraph.core.model.args import ArgRequest
from tracegraph.parsers.chrome import decoding
from tracegraph.parsers.chrome.backends import backend_named
from tracegraph.parsers.chrome.events import Columns
from tracegraph.parsers.io.extension import MODULE

# Set for the process that runs under the sanitizers, to the build that it must load.
BUILD_VARIABLE = "TRACEGRAPH_SANITIZED_SCANNER"
REQUESTS = [ArgRequest(), ArgRequest.of(["shapes", "rank_", "a", "input#"]), ArgRequest.of("all")]


def summary(backend, batch, request):
    """All that a reader takes from a batch, however it was cut into chunks."""
    try:
        decoded = backend_named(backend, request).decode(batch)
    except LimitError as error:
        return {"error": str(error)}
    columns, suspects, events_before = Columns(), {}, 0
    for chunk in decoded.chunks:
        columns.add(chunk)
        suspects = {code: events_before + at for code, at in chunk.suspects.items()} | suspects
        events_before += int(chunk.counts.sum())
    whole = columns.finish()
    return {
        "end": (decoded.used_bytes, decoded.closed),
        "warnings": decoded.warnings,
        "suspects": suspects,
        "signatures": whole.signatures,
        **{n: getattr(whole, n).tolist() for n in "counts signature start_ns duration_ns".split()},
        **{
            f"arg {name}": (column.key, column.rows.tolist(), column.data.tolist(), column.table)
            for name, column in whole.args.items()
        },
    }


def check_batch(data, lines=False, final=True, request=REQUESTS[-1]):
    """Both backends must give the same. Returns whether the scanner took the whole batch."""
    batch = decoding.TextBatch(data, 0, lines, final)
    found, expected = (summary(name, batch, request) for name in ("native", "orjson"))
    differences = {key: (found.get(key), expected.get(key)) for key in found | expected}
    assert found == expected, (data, {k: v for k, v in differences.items() if v[0] != v[1]})
    scan = sys.modules[MODULE].scan(data, lines)
    if scan:
        assert expected["warnings"] == (), data
        if not lines:
            events = data[: scan[1] - scan[2]].strip().removeprefix(b",").removesuffix(b",")
            assert len(orjson.loads(b"[%b]" % events)) == sum(expected["counts"]), data
    return scan is not None


def check(seed):
    rng = random.Random(seed)
    lines = rng.random() < 0.15
    data = generators.odd_batch(rng, lines)
    if rng.random() < 0.4:
        data = generators.damage(rng, data, rng.choice([1, 1, 1, 2, 10]))
    if rng.random() < 0.1:
        data = data[: rng.randrange(len(data) + 1)]
    decoding.PIECE_BYTES = rng.choice([1, 200, 1 << 16])
    is_taken = check_batch(data, lines, rng.random() < 0.5, rng.choice(REQUESTS))
    # The scanner alone is quick, so it gets many more inputs. Cuts test its reads near the end.
    for _ in range(20):
        damaged = generators.damage(rng, data, 1)
        for text in (damaged, damaged[: rng.randrange(len(damaged) + 1)]):
            if scan := sys.modules[MODULE].scan(text, False):
                events = text[: scan[1] - scan[2]].strip().removeprefix(b",").removesuffix(b",")
                orjson.loads(b"[%b]" % events)
    return is_taken


def fuzz(seconds, first_seed=0, most_inputs=sys.maxsize):
    warnings.simplefilter("error")
    outcomes, deadline = Counter(), time.monotonic() + seconds
    for seed in range(first_seed, first_seed + most_inputs):
        try:
            outcomes["taken" if check(seed) else "left to Python"] += 1
        except Exception:
            outcomes["failed"] += 1
            print(f"seed {seed}: {traceback.format_exc(-2)[-1500:]}", flush=True)
        if time.monotonic() > deadline or outcomes["failed"] >= 10:
            break
    counts = ", ".join(f"{outcomes[name]} {name}" for name in ("taken", "left to Python", "failed"))
    print(f"{outcomes.total()} batches in {time.process_time():.0f} s of CPU: {counts}")
    return bool(outcomes["failed"])


def sanitizer_runtime():
    """The library that has to be loaded before Python, or None if gcc has none."""
    try:
        path = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
    return path if os.path.isabs(path) else None


def run_sanitized(arguments):
    """Build the scanner with the sanitizers, and fuzz it in a process that has loaded them."""
    with tempfile.TemporaryDirectory() as folder:
        build = Path(folder, "_scanner.abi3.so")
        flags = "-shared -fPIC -g -O1 -std=c11 -Wall -Wextra -Werror -DPy_LIMITED_API=0x030B0000"
        sanitizers = "-fsanitize=address,undefined -fno-sanitize-recover=all"
        sources = sorted(ROOT.glob("parsers/chrome/scanner/*.c"))
        include = ["-isystem", sysconfig.get_paths()["include"]]
        subprocess.run(
            ["gcc", *flags.split(), *sanitizers.split(), *include, *sources, "-o", build],
            check=True,
        )
        environment = {
            BUILD_VARIABLE: str(build),
            "LD_PRELOAD": sanitizer_runtime(),
            "PYTHONMALLOC": "malloc",  # so that a read past the end of a `bytes` is seen
            "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at its exit
        }
        command = [sys.executable, "-m", "tests.fuzz_scanner", *map(str, arguments)]
        return subprocess.run(command, env=os.environ | environment, cwd=ROOT).returncode


def main(arguments):
    if BUILD_VARIABLE not in os.environ:
        return run_sanitized(arguments) if sanitizer_runtime() else "gcc has no AddressSanitizer"
    assert MODULE not in sys.modules
    spec = importlib.util.spec_from_file_location(MODULE, os.environ[BUILD_VARIABLE])
    sys.modules[MODULE] = importlib.util.module_from_spec(spec)
    return fuzz(*map(int, arguments))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
