"""How the gate gets its ranks, baselines and settings, and what it prints when it is unsure."""

import gzip
import json
import os
import random
import shutil
import subprocess
import sys
import threading
from xml.etree import ElementTree

import pytest

import tracegraph
from tests.gate_support import NCCL, microbatches, run_of
from tests.support import FIXTURES, HEALTHY, JOB, SLOWER_GEMM

BUDGET = ("--budget", "iteration.wall<=1s")
PAGE, POINTER = "<html>403</html>", "version https://git-lfs.github.com/spec/v1\n"


@pytest.fixture(autouse=True)
def _no_config(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def job(tmp_path):
    return shutil.copytree(JOB, tmp_path / "job")


def junit_counts(path):
    root = ElementTree.parse(path).getroot()
    return root.get("failures"), root.get("errors")


@pytest.mark.parametrize(
    "content",
    [
        *(PAGE, POINTER, "", "403 Forbidden", "[]", '{"error": "denied"}', '{"traceEvents": []}'),
        '{"distributedInfo": {"rank": 2, "world_size": 4}, "traceEvents": []}',
    ],
)
def test_an_unreadable_rank_ends_the_gate(cli, job, content):
    assert cli("check", job, *BUDGET, "--junit", "j.xml").code == 0
    (job / "rank2.json.gz").write_text(content)
    for flags in ((), ("--allow-missing-ranks", "--allow-damaged")):
        run = cli("check", job, *BUDGET, "--junit", "j.xml", *flags)
        assert (run.code, run.out, "rank2.json.gz" in run.err) == (2, "", True)
    assert junit_counts("j.xml") == ("0", "1")
    assert (cli("baseline", job, "-o", "b.json").code, os.path.exists("b.json")) == (2, False)
    assert cli("diff", JOB, job).code == 2


@pytest.mark.parametrize(
    ("name", "content", "code"),
    [
        ("run2.json", PAGE, 2),
        ("run2.sqlite", POINTER, 2),
        ("run2.json", '{"traceEvents": []}', 2),
        ("host.pt.trace.json", "{}", 2),
        ("report.html", PAGE, 0),
        ("model.bin", POINTER, 0),
        ("config.json", '{"lr": 0.1}', 0),
        ("rank0_metrics.json", '{"loss": 2}', 0),
        ("rank7_et.json", '{"schema": "1.0.1", "nodes": []}', 0),
    ],
)
def test_what_else_may_lie_among_the_traces(cli, job, name, content, code):
    (job / name).write_text(content)
    assert cli("check", job, *BUDGET).code == code


def test_a_missing_rank_must_be_on_purpose(cli, job, tmp_path):
    (job / "rank2.json.gz").unlink()
    for paths in ([job], sorted(job.iterdir()), [job / "rank0*"], [job, "--rank", "0-2"]):
        run = cli("check", *paths, *BUDGET)
        assert (run.code, "--allow-missing-ranks" in run.err) == (2, True)
    assert cli("baseline", job).code == cli("check", JOB, "--baseline", job).code == 2
    assert cli("baseline", job, "--allow-missing-ranks", "-o", "b.json").code == 0
    for flags in (["--allow-missing-ranks"], ["--rank", "0,1,3"], ["--baseline", "b.json"]):
        run = cli("check", job, *BUDGET, *flags, "--json", "--junit", "j.xml")
        assert (run.code, run.json["new"]["missing_ranks"]) == (0, [2])
        assert "rank 2 of world size 4" in (tmp_path / "j.xml").read_text()
        assert "1 rank not judged" in cli("check", job, *BUDGET, *flags).out
    assert cli("check", job / "rank1.json.gz", *BUDGET).code == 0
    assert cli("diff", JOB, job, "--json").json["new"]["missing_ranks"] == [2]
    (job / "rank3.json.gz").unlink()
    shutil.copy(JOB / "rank2.json.gz", job)
    assert "lacks rank 3" in cli("check", job, "--baseline", "b.json").err
    (tmp_path / "tracegraph.toml").write_text("allow-missing-ranks = true")
    assert cli("check", job, *BUDGET).code == 0


def test_one_run_of_several_lacks_a_rank(cli, job):
    (job / "rank2.json.gz").unlink()
    run = cli("check", JOB, job, *BUDGET)
    assert (run.code, "some of its runs lack rank 2" in run.err) == (2, True)


def test_a_refusal_writes_over_no_other_file(cli, tmp_path):
    (tmp_path / "notes.xml").write_text("mine")
    assert cli("check", HEALTHY, "--budget", "nonsense", "--junit", "notes.xml").code == 2
    assert (tmp_path / "notes.xml").read_text() == "mine"
    assert cli("check", HEALTHY, "--budget", "nonsense", "--junit", "new.xml").code == 2
    assert "not a rule" in ElementTree.parse("new.xml").find(".//error").get("message")


def test_another_marker_than_the_baselines(cli, tmp_path):
    cli("baseline", microbatches(100).write("a.json"), "-o", "b.json")
    slow = microbatches(200).write("slow.json")
    run = cli("check", slow, "--baseline", "b.json", "--step-marker", "microbatch")
    assert (run.code, "different step marker" in run.err) == (2, True)
    assert "improved" not in cli("diff", "b.json", slow, "--step-marker", "microbatch").out
    (tmp_path / "tracegraph.toml").write_text('step-marker = "microbatch"')
    assert cli("check", slow, "--baseline", "b.json").code == 2
    cli("baseline", "a.json", "-o", "b.json")
    assert cli("check", slow, "--baseline", "b.json", "--json").json["rules"][0]["base"] == 107_000
    assert cli("report", slow, "--baseline", "b.json").code == 0
    assert "different step marker" not in (tmp_path / "report.html").read_text()


def test_the_users_own_collective_is_blamed(cli):
    base, new = (
        run_of(*[{"my_dispatch": own, NCCL: nccl}] * 5).write(f"{own}.json")
        for own, nccl in ((1000, 100), (3000, 105))
    )
    cli("baseline", base, "--communication", "my_dispatch", "-o", "b.json")
    rule = "--rule=device.exposed_communication<=+5%"
    for flags in (["--baseline", base, "--communication", "my_dispatch"], ["--baseline", "b.json"]):
        (first,) = cli("check", new, rule, *flags, "--json").json["rules"][-1]["contributors"]
        assert (first["name"], first["change_ns"]) == ("my_dispatch", 2_000_000)
    stored = tracegraph.load_baseline("b.json")
    result = tracegraph.check(tracegraph.load(new), baseline=stored, rules=[rule[7:]])
    assert result.rules[-1].new == 3_105_000


def test_too_noisy_to_tell(cli):
    micros = [9900, 15000, 7000, 11500, 19000, 5200, 10100, 9100]
    base = run_of(*micros).write("base.json")
    new = run_of(*[each + 20 for each in reversed(micros)]).write("new.json")
    run = cli("check", new, "--baseline", base, "--json", "--junit", "j.xml")
    rule = run.json["rules"][0]
    assert (run.code, rule["verdict"], rule["change"]) == (0, "inconclusive", 20_000)
    assert 40 < rule["detectable_pct"] < 90 and rule["contributors"] == []
    assert cli("check", new, "--baseline", base, "--fail-inconclusive").code == 1
    text = " ".join(cli("diff", base, new).out.split())
    advice = f"About {rule['needed_count']:,} steps a side"
    assert text.startswith("Step time inconclusive") and advice in text
    assert advice in " ".join(ElementTree.parse("j.xml").find(".//system-out").text.split())
    assert text.index("launch.count") < text.index("iteration.wall")
    clear = cli("diff", HEALTHY, SLOWER_GEMM).out
    assert clear.index("launch.count") > clear.index("iteration.wall")


@pytest.fixture
def pipe(tmp_path):
    """The path of a pipe that gives these bytes once."""

    def pipe(data):
        path = tmp_path / f"pipe{len(os.listdir(tmp_path))}"
        os.mkfifo(path)
        threading.Thread(target=path.write_bytes, args=(data,), daemon=True).start()
        return path

    return pipe


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_either_side_comes_through_a_pipe(cli, pipe, pack):
    baseline = pack(cli("baseline", HEALTHY).out.encode())
    # Padded, so that most of the trace comes after what was read to recognise it.
    padding = random.Random(0).randbytes(1 << 21).hex()
    text = gzip.decompress(SLOWER_GEMM.read_bytes()).decode()
    trace = pack(text.replace('"synthetic": true', f'"note": "{padding}"').encode())
    expected = cli("check", SLOWER_GEMM, "--baseline", HEALTHY, "--json").json["rules"]
    for base in (baseline, HEALTHY.read_bytes()):
        run = cli("check", pipe(trace), "--baseline", pipe(base), "--json")
        assert (run.code, run.json["rules"]) == (1, expected)
    assert "Step time regressed" in cli("diff", pipe(baseline), pipe(trace)).out


def test_an_empty_pipe_is_no_baseline(cli, pipe):
    run = cli("check", HEALTHY, "--baseline", pipe(b""))
    assert (run.code, "empty" in run.err) == (2, True)


def test_a_baseline_on_standard_input():
    command = [sys.executable, "-m", "tracegraph", "check", SLOWER_GEMM, "--baseline", "-"]
    baseline = (FIXTURES / "baselines/format1.json").read_bytes()
    assert subprocess.run(command, input=baseline, capture_output=True).returncode == 1


def shuffled(value, draw):
    if isinstance(value, dict):
        return {key: shuffled(value[key], draw) for key in draw.sample(list(value), len(value))}
    return [shuffled(item, draw) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(6))
def test_a_baseline_survives_a_formatter(cli, tmp_path, seed):
    cli("baseline", HEALTHY, "-o", "b.json")
    path = tmp_path / "b.json" if seed % 2 else FIXTURES / "baselines/format1.json"
    expected = cli("check", SLOWER_GEMM, "--baseline", path, "--json").out
    # So wide that the keys after the runs are far from the file's start.
    text = json.dumps(shuffled(json.loads(path.read_text()), random.Random(seed)), indent=60)
    (tmp_path / "c.json").write_text(text.replace("/", "\\/").replace("13000,", "1.3e4,"))
    run = cli("check", SLOWER_GEMM, "--baseline", "c.json", "--json")
    assert (run.code, run.out) == (1, expected)


def test_a_reordered_baseline_among_the_traces_is_written_again(cli, job):
    plain = json.loads(cli("baseline", job).out)
    (job / "b.json").write_text(json.dumps(plain, sort_keys=True))
    assert cli("check", job, "--baseline", job / "b.json").code == 0
    assert cli("baseline", job, "-o", job / "b.json").code == 0


TABLE = '[tool.tracegraph]\nbudgets = ["iteration.wall<=1s"]\n'


@pytest.mark.parametrize("name", ["tracegraph.toml", "pyproject.toml"])
def test_top_level_keys_beside_the_table_apply(cli, tmp_path, name):
    (tmp_path / name).write_text(f'budgets = ["kernel.count<=20"]\n[project]\nname = "x"\n{TABLE}')
    run = cli("check", HEALTHY, "--json")
    assert (run.code, run.err) == (1, "")
    assert [rule["passed"] for rule in run.json["rules"]] == [False, True]


@pytest.mark.parametrize(
    ("top", "message"),
    [("allow-damaged = true", "sets it too"), ('owner = "me"', "owner is no setting")],
)
def test_a_top_level_key_that_is_overridden_or_foreign_is_a_warning(cli, tmp_path, top, message):
    (tmp_path / "tracegraph.toml").write_text(f"{top}\n{TABLE}allow-damaged = false")
    run = cli("check", HEALTHY, "--json")
    assert (run.code, message in run.err, message in run.json["notes"][-1]) == (0, True, True)
    assert cli("check", HEALTHY, "--strict").code == 2


@pytest.mark.parametrize(
    ("top", "message"),
    [("budget = []", "Did you mean 'budgets'"), ("max-regression = 5", "should be a string")],
)
def test_a_setting_that_cannot_be_applied_is_an_error(cli, tmp_path, top, message):
    (tmp_path / "tracegraph.toml").write_text(f"{top}\n{TABLE}")
    run = cli("check", HEALTHY)
    assert (run.code, message in run.err) == (2, True)


def test_settings_in_the_wrong_place_are_a_warning(cli, tmp_path):
    (tmp_path / "pyproject.toml").write_text('budgets = ["kernel.count<=1"]')
    run = cli("check", HEALTHY, *BUDGET)
    assert (run.code, "Move them to [tool.tracegraph]" in run.err) == (1, True)
    (tmp_path / "pyproject.toml").write_text(TABLE)
    (tmp_path / "tracegraph.toml").write_text("")
    assert "tracegraph.toml comes first" in cli("check", HEALTHY, *BUDGET).err


def test_the_configs_patterns_are_stored(cli, tmp_path):
    (tmp_path / "c.toml").write_text('communication = ["a_b"]\nnot-communication = ["c_d"]')
    plain = json.loads(cli("baseline", HEALTHY, "--config", "c.toml").out)
    assert (plain["communication"], plain["not_communication"]) == (["a_b"], ["c_d"])


def test_a_trace_without_slices_cannot_be_allowed(cli, tmp_path):
    (tmp_path / "t.json").write_text('[{"ph": "i", "name": "start", "pid": 1, "tid": 1, "ts": 5}]')
    run = cli("check", "t.json", *BUDGET, "--allow-damaged")
    assert (run.code, "t.json: it has no slices" in run.err) == (2, True)
