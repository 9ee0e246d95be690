"""Output files that stand for an open descriptor, such as /dev/stdout."""

import json
import os
import subprocess
import sys

import pytest

import tracegraph
from tests.support import HEALTHY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and a shell")
PROGRAM = [sys.executable, "-m", "tracegraph"]


def logged(tmp_path, command, redirection=">>log"):
    """What `command` adds to a log between two lines that the shell writes."""
    script = f'{{ echo earlier; "$@"; echo later; }} {redirection}'
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    subprocess.run(["sh", "-c", script, "sh", *command], cwd=tmp_path, env=buffered, check=True)
    first, *lines, last = (tmp_path / "log").read_text().splitlines(keepends=True)
    assert (first, last) == ("earlier\n", "later\n")
    return "".join(lines)


@pytest.mark.parametrize(
    ("target", "redirection"),
    [
        ("/dev/stdout", ">>log"),
        ("/dev/stdout", ">log"),
        ("/dev/stderr", ">log 2>&1"),
        ("/dev/fd/3", ">>log 3>&1"),
        ("/proc/self/fd/1", ">log"),
        ("/proc/thread-self/fd/1", ">log"),
        ("link", ">>log"),
    ],
)
def test_a_descriptor_is_written_where_it_stands(cli, tmp_path, target, redirection):
    (tmp_path / "descriptors").symlink_to("/dev/fd")
    (tmp_path / "link").symlink_to("descriptors/1")
    written = logged(tmp_path, [*PROGRAM, "kernels", HEALTHY, "-o", target], redirection)
    assert written == cli("kernels", HEALTHY).out


@pytest.mark.parametrize("command", ["baseline", "report", "export"])
def test_standard_output_gets_the_data_and_no_confirmation(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)  # a report names its input from the working folder
    written = logged(tmp_path, [*PROGRAM, command, HEALTHY, "-o", "/dev/stdout"])
    assert written == cli(command, HEALTHY, "-o", "-").out


def test_junit_is_appended_before_the_verdict(tmp_path):
    check = ["check", HEALTHY, "--baseline", HEALTHY, "--junit", "/dev/stdout", "--json"]
    junit, _, verdict = logged(tmp_path, [*PROGRAM, *check]).partition("</testsuites>\n")
    assert (junit.startswith("<?xml"), json.loads(verdict)["passed"]) == (True, True)


def test_a_refusal_is_appended_as_junit(tmp_path):
    check = ["check", "absent.json", "--baseline", HEALTHY, "--junit", "/dev/stdout"]
    assert 'type="refused"' in logged(tmp_path, [*PROGRAM, *check])


def test_save_baseline_comes_after_what_python_has_printed(cli, tmp_path):
    cli("baseline", HEALTHY, "-o", tmp_path / "base.json")
    program = (
        "import tracegraph as t; print('first'); "
        "t.save_baseline(t.load_baseline('base.json'), '/dev/stdout'); print('last')"
    )
    written = logged(tmp_path, [sys.executable, "-c", program], ">log")
    assert written == f"first\n{(tmp_path / 'base.json').read_text()}last\n"


def test_another_processs_descriptor_is_appended_to(cli, tmp_path):
    with open(tmp_path / "log", "a") as log:
        print("earlier", file=log, flush=True)
        target = f"/proc/{os.getpid()}/fd/{log.fileno()}"
        subprocess.run([*PROGRAM, "kernels", HEALTHY, "-o", target], check=True)
    assert (tmp_path / "log").read_text() == "earlier\n" + cli("kernels", HEALTHY).out


def test_a_descriptor_that_is_open_for_reading_keeps_its_file(cli, tmp_path):
    (tmp_path / "notes").write_text("kept")
    with open(tmp_path / "notes") as notes:
        run = cli("kernels", HEALTHY, "-o", f"/dev/fd/{notes.fileno()}")
    assert (run.code, "cannot be written" in run.err) == (2, True)
    assert (tmp_path / "notes").read_text() == "kept"


def test_a_link_to_an_ordinary_file_still_replaces_its_content(cli, tmp_path):
    (tmp_path / "base.json").write_text("old")
    (tmp_path / "link").symlink_to("base.json")
    assert cli("baseline", HEALTHY, "-o", tmp_path / "link").out.startswith("Wrote ")
    assert tracegraph.load_baseline(tmp_path / "base.json").runs
