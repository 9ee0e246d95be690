"""The report's size, and the time to write and open it: python -m benchmarks.report [INPUT]

INPUT is a trace or a job's directory. Without one, a job of 1,024 ranks is made.
"""

import gzip
import shutil
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.measure import TRACEGRAPH, WORK, measure, prepare, print_table
from benchmarks.ranks import SIZES, write_job

VIEWS = ("", "timeline", "timeline&from=0&to=1e15", "kernels", "kernel&name=0", "flame")
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def print_opening_times(report: Path) -> None:
    """Each view in a new page, from the request until it is painted."""
    print("\n| Address | Opens in |\n|---|--:|")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for view in VIEWS:
            page, began = browser.new_page(), time.perf_counter()
            page.goto(f"{report.resolve().as_uri()}#view={view}")
            page.wait_for_selector("html[data-drawn]", state="attached")
            page.evaluate(PAINTED)
            print(f"| `#view={view}` | {time.perf_counter() - began:.2f} s |", flush=True)
            page.close()


def main(given: str | None = None) -> None:
    prepare()
    ranks = sorted(Path("fixtures/synthetic/job").glob("*.gz"))
    source = given or write_job([gzip.decompress(path.read_bytes()) for path in ranks], SIZES[-1])
    target = WORK / "report.html"
    for title, options in (("Read anew", ["--no-cache"]), ("From the cache", []))[
        : 1 + bool(given)
    ]:
        print(f"\n{title}:")
        commands = {
            "`analyze`": [*TRACEGRAPH, "analyze", source, *options],
            "`report`": [*TRACEGRAPH, "report", source, "-o", target, *options],
        }
        print_table(measure(commands, repeats=3 if given else 1))
    print(f"\nThe report has {target.stat().st_size / 1e6:.2f} MB.")
    print_opening_times(target)


if __name__ == "__main__":
    main(*sys.argv[1:])
