"""Nsight Systems' own .nsys-rep. It has no public layout, so `nsys` exports it to SQLite."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from tracegraph.core.base.errors import NotATraceError, ReadError
from tracegraph.parsers.build.databases import DatabaseReader
from tracegraph.parsers.build.draft import Draft, Header
from tracegraph.parsers.build.reader import TraceFile
from tracegraph.parsers.io import sniff
from tracegraph.parsers.io.sources import Source
from tracegraph.parsers.io.sqlite import save
from tracegraph.parsers.io.stream import ByteStream
from tracegraph.parsers.producers.nsight import database

# NCCL's payloads are left out without it. Older releases refuse it.
_WITH_PAYLOADS = "--include-blobs=true"
_READER = DatabaseReader([database])


def _command(source: Source) -> str:
    """For the user to run. `nsys` reads only a plain file."""
    path = source.path if source.is_stored_as(sniff.NSYS_REP) else "report.nsys-rep"
    target = f"{os.path.splitext(path)[0]}.sqlite"
    return shlex.join(["nsys", "export", "--type", "sqlite", "-o", target, path])


def _stage(file: TraceFile, folder: str) -> str:
    """A path that `nsys` takes: it goes by the suffix, and may write beside its input."""
    source = file.source
    path = os.path.join(folder, "report.qdrep" if ".qdrep" in source.name else "report.nsys-rep")
    if source.is_stored_as(sniff.NSYS_REP) and os.name == "posix":
        os.symlink(source.file, path)
    else:
        save(file.stream, path)
    return path


def _export(nsys: str, report: str, source: Source) -> str:
    target = os.path.join(os.path.dirname(report), "export.sqlite")
    for options in ([_WITH_PAYLOADS], []):
        command = [nsys, "export", "--type", "sqlite", *options, "-o", target, report]
        run = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if os.path.exists(target):
            if run.returncode == 0:
                return target
            os.remove(target)
    lines = (run.stderr.strip() or run.stdout.strip()).decode("utf-8", "replace").splitlines()
    said = " ".join(" ".join(lines[-3:]).replace(report, source.name).split())[:300]
    raise ReadError(
        f"`nsys export` failed ({said or f'exit {run.returncode}'}). The report may be cut, or "
        f"newer than this nsys. Where it was recorded, run `{_command(source)}`."
    )


@contextmanager
def _exported(file: TraceFile) -> Iterator[TraceFile]:
    nsys = shutil.which("nsys")
    if nsys is None:
        raise NotATraceError(
            "this is an Nsight Systems report, and `nsys` is not on the PATH to export it. "
            f"Run `{_command(file.source)}` where it is, and give that file."
        )
    try:
        with tempfile.TemporaryDirectory(prefix="tracegraph-") as folder:
            report = _stage(file, os.path.abspath(folder))
            source = Source.of_file(_export(nsys, report, file.source))
            with closing(
                source.blocks(file.diagnostics, file.options.max_unpacked_bytes)
            ) as blocks:
                yield replace(file, source=source, stream=ByteStream(blocks))
    except OSError as error:
        raise ReadError(
            f"it cannot be exported: {error.strerror or error}. Run `{_command(file.source)}`."
        ) from None


def read_header(file: TraceFile) -> Header:
    with _exported(file) as export:
        return _READER.read_header(export)


def read(file: TraceFile) -> list[Draft]:
    with _exported(file) as export:
        return _READER.read(export)
