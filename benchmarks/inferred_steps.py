"""How well steps are inferred, on traces whose `ProfilerStep` markers are renamed or removed.

python -m benchmarks.inferred_steps FOLDER
"""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tracegraph
from tracegraph import Role, Trace

TOLERANCE = 0.03


def recordings(folder: Path) -> Iterator[Trace]:
    """The first rank of each file or job, one level below the folder."""
    for path in sorted(folder.glob("*/*")):
        try:
            yield tracegraph.load_all(path)[0]
        except tracegraph.TracegraphError:
            continue


def main() -> None:
    outcomes: dict[str, Counter[str]] = {"renamed": Counter(), "removed": Counter()}
    for trace in recordings(Path(sys.argv[1])):
        markers = trace.select(r"^ProfilerStep#", Role.ANNOTATION, Role.OP)
        marked = tracegraph.iterations(trace).step_time
        if len(markers) < 3 or marked is None:
            continue
        renamed = trace.updated(
            args={name: column for name, column in trace.args.items() if name != "step"},
            names=tuple(name.replace("ProfilerStep#", "x") for name in trace.names),
        )
        removed = renamed.subset(np.setdiff1d(np.arange(len(trace)), markers))
        for how, changed in (("renamed", renamed), ("removed", removed)):
            inferred = tracegraph.iterations(changed).step_time
            if inferred is None:
                outcome = "no steps"
            else:
                is_near = abs(inferred.median_ns / marked.median_ns - 1) <= TOLERANCE
                outcome = "within 3%" if is_near else "wrong"
            outcomes[how][outcome] += 1
            if outcome != "within 3%":
                print(f"{trace.path}, {how}: {outcome}")
    for how, counts in outcomes.items():
        print(how, dict(counts))


if __name__ == "__main__":
    main()
