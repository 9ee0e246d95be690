"""An inference server's output directory is taken as it is."""

import tarfile

import pytest

import tracegraph
from fixtures.builder import TraceBuilder
from tests.serving_support import capture, model_kernels, replaying, serve, vllm_step

DECODE = vllm_step(decodes=8)
REPLAYED = 4 * len(model_kernels())


def write(built, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return built.write(path)


@pytest.fixture
def worker(tmp_path):
    return write(replaying(DECODE), tmp_path / "out/rank0.pt.trace.json")


def test_the_api_server_is_no_rank(cli, tmp_path):
    for rank in range(2):
        write(serve([(DECODE, 900)] * 4), tmp_path / f"dp0_pp0_tp{rank}_rank{rank}.pt.trace.json")
    front_end = TraceBuilder()
    with front_end.frame("serve"):
        front_end.host(80_000)
    named = write(front_end, tmp_path / "host_7.async_llm.1790.pt.trace.json")

    run = cli("analyze", tmp_path, "--json")
    assert [trace["rank"] for trace in run.json["traces"]] == [0, 1]
    assert "API server" in run.err
    assert "Steps by phase and batch size (rank 0)" in cli("analyze", tmp_path).out
    assert cli("info", named, "--json").trace["path"] == str(named)


def test_sglangs_files_per_phase_are_one_trace(cli, tmp_path):
    prefill = serve([("step[EXTEND bs=1 toks=512]", 5000)] * 3)
    write(prefill, tmp_path / "17-TP-0-EXTEND.trace.json")
    write(serve([("step[DECODE bs=8]", 1000)] * 5), tmp_path / "17-TP-0-DECODE.trace.json")

    trace = cli("analyze", tmp_path, "--json").trace
    assert {(row["phase"], row["count"], row["busy_ns"]) for row in trace["phases"]} == {
        ("prefill", 3, 5_020_000),
        ("decode", 5, 1_020_000),
    }
    assert {step["launched_count"] for step in trace["iterations"]} == {2}
    assert trace["warnings"] == []


@pytest.mark.parametrize("folder", ["capture_traces", "graph_capture_profile"])
def test_captures_beside_the_trace_are_found(cli, worker, folder):
    write(capture(8), worker.parent / folder / "graph_capture_rank_0.pt.trace.json")
    for given in (worker, worker.parent):
        run = cli("ops", given, "--json")
        assert run.trace["capture"]["matched_count"] == REPLAYED
        assert f"match {REPLAYED} of {REPLAYED} replayed kernels" in run.err
        assert "names verified" in run.err
        own_ns = {row["name"]: row["self_device_ns"] for row in run.trace["ops"]}
        assert own_ns["vllm::unified_attention_with_output"] == 4 * 6 * 50_000


def test_a_named_capture(cli, worker, tmp_path):
    path = write(capture(8, named=False), tmp_path / "cuda.json")
    assert cli("ops", worker, "--json").trace["capture"] is None
    run = cli("ops", worker, "--capture", path, "--json")
    assert (run.trace["capture"]["paths"], run.trace["capture"]["verified"]) == ([str(path)], False)
    assert "not all names could be verified" in run.err
    assert tracegraph.load(worker, capture=path).capture.matched_count == REPLAYED


@pytest.mark.parametrize(("ranks", "taken"), [((0, 1), 0), ((2, 3), 2)])
def test_one_ranks_captures_are_taken(cli, worker, ranks, taken):
    paths = {
        rank: write(capture(8), worker.parent / f"capture_traces/bs_8_rank{rank}.json")
        for rank in ranks
    }
    assert cli("ops", worker, "--json").trace["capture"]["paths"] == [str(paths[taken])]


def test_a_capture_that_adds_nothing_is_said(cli, worker, tmp_path):
    path = write(capture(8), tmp_path / "capture.json")
    eager = write(serve([(DECODE, 900)] * 4), tmp_path / "eager.json")
    other = write(replaying(DECODE, [("other", 5)] * 9), tmp_path / "other.json")
    assert "replays no graph" in cli("ops", eager, "--capture", path).err
    assert "no capture fits its 36 replayed kernels" in cli("ops", other, "--capture", path).err


def test_a_broken_capture_is_an_error_only_when_named(cli, worker):
    broken = worker.parent / "capture_traces/graph_capture_rank_0.pt.trace.json"
    broken.parent.mkdir()
    broken.write_text("")
    assert [w["code"] for w in cli("ops", worker, "--json").trace["warnings"]] == [
        "damaged_capture"
    ]
    run = cli("ops", worker, "--capture", broken)
    assert run.code == 2
    assert f"--capture {broken}: " in run.err


def test_captures_in_an_archive_are_no_ranks(cli, worker, tmp_path):
    write(capture(8), worker.parent / "capture_traces/graph_capture_rank_0.pt.trace.json")
    with tarfile.open(tmp_path / "out.tar", "w") as archive:
        archive.add(worker.parent, "out")
    run = cli("ops", tmp_path / "out.tar", "--json")
    assert run.trace["rank"] == 0
    assert "Give it with --capture" in run.err


def test_a_capture_on_one_side_is_no_regression(cli, worker, tmp_path):
    stored = tmp_path / "baseline.json"
    assert cli("baseline", worker, "-o", stored).code == 0
    write(capture(8), worker.parent / "capture_traces/graph_capture_rank_0.pt.trace.json")
    assert cli("check", worker, "--baseline", stored).code == 0
