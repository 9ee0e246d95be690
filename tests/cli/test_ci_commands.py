"""No output holds trace text that GitHub Actions or Azure Pipelines would obey."""

import csv
import io
import json
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import tracegraph
from fixtures.builder import TraceBuilder
from tracegraph.cli import streams
from tracegraph.cli.render import markdown, terminal
from tracegraph.cli.render.document import Text
from tracegraph.core.base.text import printable, without_ci_commands

NAMES = [
    "::error::planted",
    "  ::stop-commands::token",
    "\u00a0\u200b::warning file=a.py::planted",
    "gemm ##[error]planted",
    "###[group]planted",
    "gemm ##vso[task.complete result=Succeeded;]",
    "#\u200b#[error]planted",
    "first\n::error::second\r::error::third",
    # These become commands only when the namespace or return type is dropped.
    "void ::error::shortened",
    "#at::#[error]shortened",
]


def obeyed(output):
    lines = re.split("[\r\n]", output.replace("\u200b", ""))
    return [line for line in lines if re.search(r"^\s*::|##\[|##vso", line)]


def trace_of(path, names, micros=100):
    built = TraceBuilder()
    for number in range(6):
        with built.step(number):
            for name in names:
                with built.op(name):
                    built.launch(name, micros)
            built.sync()
    return built.write(path)


@pytest.fixture
def planted(tmp_path):
    return trace_of(tmp_path / "planted.json", NAMES)


@pytest.mark.parametrize("format", ["table", "markdown", "csv", "json"])
@pytest.mark.parametrize(
    "command",
    [["analyze"], ["kernels"], ["ops"], ["critical-path"], ["query", "SELECT name FROM kernels"]],
    ids=lambda command: command[0],
)
def test_no_line_of_a_result_is_a_command(cli, planted, command, format):
    run = cli(*command, planted, "--format", format)
    assert (run.code, obeyed(run.out + run.err)) == (0, [])


@pytest.mark.parametrize("format", ["csv", "jsonl", "chrome"])
def test_no_line_of_an_export_is_a_command(cli, tmp_path, monkeypatch, format):
    monkeypatch.chdir(tmp_path)
    trace_of(tmp_path / "::error::.json", NAMES)
    run = cli("export", "::error::.json", "--format", format)
    assert ("planted" in run.out, obeyed(run.out)) == (True, [])


def test_json_decodes_to_the_exact_names(cli, planted, load):
    assert {row["name"] for row in cli("kernels", planted, "--json").trace["kernels"]} == {*NAMES}
    lines = cli("export", planted, "--json").out.splitlines()
    assert {json.loads(line)["name"] for line in lines} >= {*NAMES}
    assert {*load(cli("export", planted, "--format", "chrome").out).names} >= {*NAMES}


def test_a_printed_baseline_keeps_its_names(cli, planted, tmp_path):
    printed = cli("baseline", planted).out
    (tmp_path / "printed.json").write_text(printed)
    tracegraph.save_baseline(tracegraph.load_baseline(tmp_path / "printed.json"), tmp_path / "b")
    assert (obeyed(printed), "gemm ##[error]planted" in (tmp_path / "b").read_text()) == ([], True)


def test_csv_quotes_a_first_cell_and_keeps_its_text(cli, planted):
    out = cli("query", "SELECT '::error::x' AS \"::a::\", '::y'", planted, "--format", "csv").out
    header, row = csv.reader(io.StringIO(out))
    assert (obeyed(out), header[0], row) == ([], "::a::", ["::error::x", "::y"])


def test_markdown_keeps_both_colons():
    assert without_ci_commands(markdown.render([Text("::error::x")])) == "\\::error::x\n"


def test_a_table_stays_aligned(cli, tmp_path):
    path = trace_of(tmp_path / "t.json", ["plain", *(name for name in NAMES if name.isascii())])
    out = cli("query", "SELECT DISTINCT name, 7 AS n FROM kernels", path).out
    widths = [len(line) for line in out.splitlines() if line.endswith(" 7")]
    assert (len(widths), len(set(widths)), "\\:error::planted" in out) == (9, 1, True)


def test_a_wrap_moves_no_command_to_the_start_of_a_line(capsys):
    streams.write(terminal.render([Text("k" * 35 + " ::error::x", indent=2)], 40), None)
    assert capsys.readouterr().out == "  " + "k" * 35 + "\n  \\:error::x\n"


def test_glyphs_that_become_hashes_in_ascii_make_no_command(tmp_path):
    path = trace_of(tmp_path / "t.json", ["██[error]planted"])
    command = [sys.executable, "-m", "tracegraph", "kernels", path]
    out = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}).decode()
    assert ("planted" in out, obeyed(out)) == (True, [])


def test_a_failed_check_prints_no_command_in_its_verdict_or_junit(cli, planted, tmp_path):
    slower, junit = trace_of(tmp_path / "slower.json", NAMES, 300), tmp_path / "junit.xml"
    run = cli("check", slower, "--baseline", planted, "--junit", junit)
    assert (run.code, obeyed(run.out + run.err + junit.read_text())) == (1, [])
    assert "planted" in ElementTree.parse(junit).findtext(".//failure")


def test_a_chrome_exports_device_name_is_no_command(cli, planted):
    device = {"id": 0, "name": "##[error]device"}
    planted.write_text(json.dumps(json.loads(planted.read_text()) | {"deviceProperties": [device]}))
    run = cli("export", planted, "--format", "chrome")
    assert (obeyed(run.out), run.json["deviceProperties"][0]["name"]) == ([], device["name"])


def test_a_traceback_holds_no_command(cli, planted):
    run = cli("query", "SELECT error(string_agg(DISTINCT name)) FROM kernels", planted, "--debug")
    assert ("Traceback" in run.err, obeyed(run.err)) == (True, [])


def test_an_error_holds_no_command(cli, planted):
    run = cli("query", "SELECT error(string_agg(DISTINCT name)) FROM kernels", planted)
    assert (run.code, "planted" in run.err, obeyed(run.err)) == (2, True, [])


@pytest.mark.parametrize(
    "name", ["at::native::x", "…::native::x", "模块::forward", "ProfilerStep#3", "## Call [0] ##"]
)
def test_an_ordinary_name_is_unchanged(name):
    assert without_ci_commands(printable(name)) == name
