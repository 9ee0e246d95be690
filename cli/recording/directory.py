"""The output directory. Traces of two recordings side by side would be analysed as one job."""

import os
import re
from pathlib import Path

from tracegraph.cli.recording.agent import protocol
from tracegraph.core.base.errors import UsageError
from tracegraph.core.base.units import plural

_SUFFIXES = "|".join(map(re.escape, (protocol.TRACE_SUFFIX, protocol.SNAPSHOT_SUFFIX)))
_RECORDED = re.compile(f"{protocol.STEM_PATTERN}({_SUFFIXES})")
_RUN = re.compile(r"run\d+")


def run_directories(directory: Path, runs: int) -> list[Path]:
    return [directory] if runs == 1 else [directory / f"run{n}" for n in range(1, runs + 1)]


def _recorded_files(directory: Path) -> list[Path]:
    runs = [path for path in directory.iterdir() if _RUN.fullmatch(path.name) and path.is_dir()]
    files = (path for folder in (directory, *runs) for path in folder.iterdir())
    return [path for path in files if _RECORDED.fullmatch(path.name)]


def prepare(directory: Path, overwrite: bool) -> None:
    """Create it, or clear an earlier recording out of it. Other files are never touched."""
    if os.pathsep in str(directory.absolute()):
        raise UsageError(
            f"{directory.absolute()}: a path with {os.pathsep!r} cannot go on PYTHONPATH. "
            "Choose another directory."
        )
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory}: is a file. Name a directory for the traces.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        earlier = _recorded_files(directory)
        if earlier and not overwrite:
            raise UsageError(
                f"{directory}: holds {plural(len(earlier), 'file')} of an earlier recording. "
                "Name another directory with -o, or pass --overwrite."
            )
        for path in earlier:
            path.unlink()
        for folder in {path.parent for path in earlier} - {directory}:
            if not any(folder.iterdir()):
                folder.rmdir()
    except OSError as error:
        raise UsageError(f"{directory}: cannot be written: {error.strerror or error}.") from None


def holds_other_files(directory: Path) -> bool:
    return any(not path.name.startswith(".") for path in directory.iterdir())


def inputs_for(directory: Path, names: list[str]) -> list[str]:
    """The directory where it holds just these traces, since that is shorter in a next command."""
    visible = {path.name for path in directory.iterdir() if not path.name.startswith(".")}
    if len(names) > 1 and visible == set(names):
        return [str(directory)]
    return [str(directory / name) for name in names]
