"""Closed standard streams, and signals in the middle of the work."""

import gzip
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support import FIXTURES, HEALTHY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and /dev/full")
PROGRAM = [sys.executable, "-m", "tracegraph"]
WARNS = FIXTURES / "malformed/bare_nan.json"


def redirected(redirection, *arguments):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *PROGRAM, *arguments]
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    return subprocess.run(command, capture_output=True, text=True, env=buffered)


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_warning_with_nowhere_to_go_is_dropped(redirection):
    done = redirected(redirection, "kernels", WARNS, "--json")
    assert (done.returncode, json.loads(done.stdout)["errors"]) == (0, [])


@pytest.mark.parametrize(("redirection", "why"), [(">&-", "closed"), (">/dev/full", "No space")])
def test_a_result_with_nowhere_to_go_is_an_error(redirection, why):
    done = redirected(redirection, "kernels", HEALTHY)
    assert (done.returncode, done.stderr.count("\n"), why in done.stderr) == (2, 1, True)


def test_an_output_file_needs_no_standard_stream(tmp_path):
    done = redirected("<&- >&- 2>&-", "kernels", WARNS, "-o", tmp_path / "out.json")
    assert (done.returncode, json.loads((tmp_path / "out.json").read_text())["errors"]) == (0, [])


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def unpacking(tmp_path, **options):
    """A command that has begun to unpack a database from a pipe, and waits for the rest."""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen([*PROGRAM, "kernels", "-"], env=environment, **pipes, **options)
    process.stdin.write(b"SQLite format 3\0" + bytes(1 << 20))
    process.stdin.flush()
    wait_for(lambda: list(tmp_path.glob("*/trace.db")))
    return process


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_sent_twice_leaves_no_unpacked_database(tmp_path, name):
    number = getattr(signal, name)
    with unpacking(tmp_path, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as process:
        process.send_signal(number)
        process.send_signal(number)
        process.stdin.close()
        assert (process.wait(), process.stderr.read()) == (130, b"")
    assert not list(tmp_path.iterdir())


def test_under_nohup_a_hangup_is_ignored(tmp_path):
    with unpacking(tmp_path, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)) as p:
        p.send_signal(signal.SIGHUP)
        p.stdin.close()
        assert (p.wait(), b"database is cut" in p.stderr.read()) == (2, True)


def test_a_signal_leaves_no_database_that_a_worker_unpacked(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    # Each unpacks to a gigabyte, which it never gets to.
    packed = gzip.compress(b"SQLite format 3\0") + gzip.compress(bytes(1 << 20)) * 1000
    files = [tmp_path / f"rank{rank}.sqlite.gz" for rank in range(2)]
    for file in files:
        file.write_bytes(packed)
    command = [*PROGRAM, "kernels", *files, "--jobs", "2"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        wait_for(lambda: list(scratch.rglob("trace.db")))
        process.terminate()
        assert process.wait() == 130
    assert not list(scratch.iterdir())


ENDLESS_SUM = "SELECT sum(hash(range)) FROM range(1e15::BIGINT)"


def interrupted_query(tmp_path, sql, number):
    """The exit code and standard error of a query that gets a signal once `sql` is under way."""
    started = tmp_path / "started.csv"
    command = [*PROGRAM, "query", f"COPY (SELECT 1) TO '{started}'; {sql}", HEALTHY]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    ) as process:
        try:
            wait_for(started.exists)
            time.sleep(0.2)  # to get past the first statement; the result is the same either way
            process.send_signal(number)
            return process.wait(60), process.stderr.read()
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("sql", "name"),
    [
        (ENDLESS_SUM, "SIGINT"),
        (ENDLESS_SUM, "SIGTERM"),
        ("FROM range(1e15::BIGINT)", "SIGINT"),
        # DuckDB looks for an interrupt only between two calls of a function.
        ("SELECT levenshtein(repeat('a', 900000), repeat('b', 900000))", "SIGINT"),
    ],
    ids=["executing", "terminated", "fetching", "inside one function"],
)
def test_a_signal_stops_a_query(tmp_path, sql, name):
    assert interrupted_query(tmp_path, sql, getattr(signal, name)) == (130, b"")


def test_a_signal_stops_the_loading_of_a_querys_tables():
    program = f"""
import os, signal
from tracegraph.cli import main
from tracegraph.cli.export import sql
def insert_for_ever(database, *_):
    os.kill(os.getpid(), signal.SIGTERM)
    database._connection.execute({ENDLESS_SUM!r}).fetchall()
sql.QueryEngine._insert = insert_for_ever
main.main()
"""
    command = [sys.executable, "-c", program, "query", "FROM kernels", HEALTHY]
    done = subprocess.run(command, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (130, b"")
