"""Read snapshots and flight-recorder dumps in this process, which is quicker than in a worker."""

import pickle
import tempfile
from pathlib import Path

from tests.support import FIXTURES
from tracegraph.parsers.io.sources import Source
from tracegraph.parsers.sidecars.pickles import Input

SNAPSHOTS = FIXTURES / "snapshots"
HANGS = FIXTURES / "recorded/hangs"
OUT_OF_MEMORY = FIXTURES / "recorded/memory/out_of_memory.json.gz"


def read_here(path, reader):
    return reader(Input(Source.of_file(str(path)), 1 << 30, lambda _: None))


def parsed(data, reader):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "file").write_bytes(pickle.dumps(data))
        return read_here(Path(folder, "file"), reader)
