import sys

import pytest

from tests.conftest import Run
from tests.record_support import FAKE_TORCH, write_program
from tracegraph.cli.main import main


@pytest.fixture
def record_command(tmp_path, monkeypatch, capfd):
    """`tracegraph record ARGUMENTS` in this process, with the program's output captured too."""
    monkeypatch.chdir(tmp_path)
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PYTHONPATH", "PYTHONUNBUFFERED"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["record", *map(str, arguments)])
        out, err = capfd.readouterr()
        assert "This is a bug" not in err, err
        assert not list(tmp_path.rglob(".tracegraph-*"))
        return Run(stop.value.code or 0, out, err)

    return run


@pytest.fixture
def record(record_command, monkeypatch):
    """record("source", "more source", options="--steps 2")"""
    monkeypatch.setenv("PYTHONPATH", str(FAKE_TORCH))

    def run(*parts, options=""):
        return record_command(*options.split(), "--", sys.executable, write_program(*parts))

    return run
