"""How the cost of `ranks` grows with the number of files: python -m benchmarks.many_files

Ten times the files may cost at most 12 times as much, and `ranks` at most 5 times `analyze`.
The inputs come from the tools in ../shared.
"""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.measure import TRACEGRAPH, WORK, Measured, prepare, run
from benchmarks.targets import SHARED


def grown(tool: str, *arguments: object, made: Path) -> Path:
    if not made.exists():
        command = [sys.executable, SHARED / "tools" / tool, *map(str, arguments)]
        subprocess.run(command, check=True, cwd=WORK)
    return made


def ascend_tar(count: int) -> Path:
    # A relative name, since the members of a hidden folder such as .work would be skipped.
    name = f"ascend-{count}"
    return grown("grow_archives.py", count, name, made=WORK / f"{name}.tar.gz")


def folder(count: int) -> Path:
    path = WORK / f"ranks-{count}"
    return grown("grow_kineto.py", "ranks", count, path, made=path)


def zipped(count: int) -> Path:
    path = folder(count)
    if not path.with_suffix(".zip").exists():
        shutil.make_archive(str(path), "zip", path)
    return path.with_suffix(".zip")


# The smaller number of ranks, what makes the input, and more flags.
CASES: dict[str, tuple[int, Callable[[int], Path], list[str]]] = {
    "Ascend ranks in a tar.gz": (128, ascend_tar, ["--no-cache"]),
    "ranks in a folder, filling the cache": (200, folder, []),
    "ranks in a zip": (200, zipped, ["--no-cache"]),
}


def cost(command: str, path: Path, flags: list[str]) -> Measured:
    shutil.rmtree(WORK / "cache", ignore_errors=True)
    return run([*TRACEGRAPH, command, path, "--json", "--jobs", "1", *flags], watch_memory=True)


def main() -> None:
    prepare()
    print("| Input | CPU of `ranks` | Ten times the ranks | Memory | CPU of `analyze` | Memory |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (count, make, flags) in CASES.items():
        few, many = (cost("ranks", make(n), flags) for n in (count, 10 * count))
        usual = cost("analyze", make(10 * count), flags)
        growth = f"{many.cpu_seconds:.1f} s, {many.cpu_seconds / few.cpu_seconds:.1f} times"
        print(
            f"| {count} {name} | {few.cpu_seconds:.1f} s | {growth} | {many.peak_bytes / 1e6:.0f} MB "
            f"| {usual.cpu_seconds:.1f} s | {usual.peak_bytes / 1e6:.0f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
