"""Time against the number of ranks: python -m benchmarks.ranks [DIRECTORY]

The job is made by numbering copies of the directory's gzipped traces.
"""

import gzip
import re
import shutil
import sys
from pathlib import Path

from benchmarks.measure import TRACEGRAPH, WORK, measure, prepare, print_table

SIZES = (128, 256, 1024)


def write_job(sources: list[bytes], size: int) -> Path:
    folder = WORK / f"job{size}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for rank in range(size):
        text = re.sub(rb'"rank": ?\d+', b'"rank": %d' % rank, sources[rank % len(sources)], count=1)
        text = re.sub(rb'"world_size": ?\d+', b'"world_size": %d' % size, text, count=1)
        (folder / f"rank{rank}.json.gz").write_bytes(gzip.compress(text, 6))
    return folder


def main(directory: str = "fixtures/synthetic/job") -> None:
    prepare()
    sources = [gzip.decompress(path.read_bytes()) for path in sorted(Path(directory).glob("*.gz"))]
    jobs = {size: write_job(sources, size) for size in SIZES}
    runs = [*(("ranks", size) for size in SIZES), ("analyze", SIZES[-1])]
    commands = {
        f"`{name}`, {size:,} ranks": [*TRACEGRAPH, name, jobs[size], "--no-cache"]
        for name, size in runs
    }
    print_table(measure(commands, repeats=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
