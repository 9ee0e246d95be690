"""The output directory. Traces of two recordings side by side would be analysed as one job."""

import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path

from tracegraph.cli.recording.agent import protocol
from tracegraph.core.base.errors import UsageError
from tracegraph.core.base.units import plural

_SUFFIXES = "|".join(map(re.escape, (protocol.TRACE_SUFFIX, protocol.SNAPSHOT_SUFFIX)))
_RECORDED = re.compile(f"{protocol.STEM_PATTERN}({_SUFFIXES})")
_RUN = re.compile(r"run\d+")
# Hidden, so that commands given the directory do not read it with the earlier recording.
INCOMPLETE = ".incomplete-recording"


def run_directories(directory: Path, runs: int) -> list[Path]:
    return [directory] if runs == 1 else [directory / f"run{n}" for n in range(1, runs + 1)]


def _recorded_files(directory: Path) -> list[Path]:
    runs = [path for path in directory.iterdir() if _RUN.fullmatch(path.name) and path.is_dir()]
    files = (path for folder in (directory, *runs) for path in folder.iterdir())
    return [path for path in files if _RECORDED.fullmatch(path.name)]


def prepare(directory: Path, overwrite: bool) -> Path:
    """Create it, and return where to record: a hidden folder, if it holds an earlier recording."""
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
        if not earlier:
            return directory
        return Path(tempfile.mkdtemp(prefix=".new-recording-", dir=directory))
    except OSError as error:
        raise _unwritable(directory, error) from None


def _unwritable(directory: Path, error: OSError) -> UsageError:
    return UsageError(f"{directory}: cannot be written: {error.strerror or error}.")


def replace_recording(directory: Path, new: Path) -> None:
    """Swap the earlier recording for the one in `new`, wholly or not at all. Other files stay."""
    moved: list[tuple[Path, Path]] = []
    replaced = new / ".replaced"
    earlier = _recorded_files(directory)
    # All the old files leave first, so that the two recordings never lie side by side.
    moves = [(path, replaced / path.relative_to(directory)) for path in earlier]
    moves += [(path, directory / path.relative_to(new)) for path in _recorded_files(new)]
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            moved.append((source, target))
            shutil.move(source, target)
    except BaseException as error:
        for source, target in reversed(moved):
            if not os.path.lexists(source):
                shutil.move(target, source)
        if isinstance(error, OSError):
            raise _unwritable(directory, error) from None
        raise
    for folder in (new, directory / INCOMPLETE):
        shutil.rmtree(folder, ignore_errors=True)
    for folder in {path.parent for path in earlier} - {directory}:
        with contextlib.suppress(OSError):  # it is not empty
            folder.rmdir()


def set_aside(directory: Path, new: Path) -> Path | None:
    """Where the files of a recording that replaces nothing now are, if it has any."""
    if not _recorded_files(new):
        shutil.rmtree(new, ignore_errors=True)
        return None
    shutil.rmtree(directory / INCOMPLETE, ignore_errors=True)
    try:
        return new.rename(directory / INCOMPLETE)
    except OSError:
        return new


def holds_other_files(directory: Path) -> bool:
    recorded = set(_recorded_files(directory))
    paths = [path for path in directory.iterdir() if not path.name.startswith(".")]
    runs = {path.parent for path in recorded}
    return any(
        not recorded.issuperset(path.iterdir() if path in runs else [path]) for path in paths
    )


def inputs_for(directory: Path, names: list[str]) -> list[str]:
    """The directory where it holds just these traces, since that is shorter in a next command."""
    visible = {path.name for path in directory.iterdir() if not path.name.startswith(".")}
    if len(names) > 1 and visible == set(names):
        return [str(directory)]
    return [str(directory / name) for name in names]
