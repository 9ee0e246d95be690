import pytest

import tracegraph
from fixtures.builder import TraceBuilder
from tests.serving_support import mix_of, serve, vllm_step
from tests.support import FIXTURES
from tracegraph.core.analyses.compare.baseline_format import dumps, loads


@pytest.fixture
def base(load):
    return loads(dumps(tracegraph.baseline(load(mix_of(5, 20)))))


def verdicts(result):
    return [
        (r.phase, r.batch_size, r.verdict) for r in result.rules if r.metric == "iteration.wall"
    ]


def test_a_slower_prefill_fails(load, base):
    result = tracegraph.check(load(mix_of(5, 20, prefill_us=7500)), baseline=base)
    assert verdicts(result) == [("decode", 8, "unchanged"), ("prefill", 512, "regressed")]
    assert not result.passed


def test_more_prefills_pass_and_the_mix_is_said(load, base):
    new = load(mix_of(20, 5))
    result = tracegraph.check(
        new, baseline=base, fail_inconclusive=True, rules=["kernel[nvjet].time<=+1%"]
    )
    assert result.passed and "prefill 20% to 80%" in result.notes[0]
    changes = tracegraph.diff(base, new)
    assert {change.verdict for change in changes.metrics} <= {"unchanged", "inconclusive"}
    assert changes.kernels == changes.families == ()
    assert [(row.phase, row.base_count, row.new_count) for row in changes.mix] == [
        ("decode", 20, 5),
        ("prefill", 5, 20),
    ]


def test_rare_batch_sizes_are_judged_together(load):
    def run(factor, sizes):
        return load(serve([(vllm_step(decodes=size), factor * (1000 + size)) for size in sizes]))

    result = tracegraph.check(run(2, range(5, 20)), baseline=run(1, range(1, 15)))
    assert verdicts(result) == [("decode", None, "regressed")]
    assert result.rules[0].new_count == 10 and "5 of 15 decode" in result.notes[0]
    with pytest.raises(tracegraph.TracegraphError, match="no phase and batch size occurs on both"):
        tracegraph.check(run(1, [64] * 5), baseline=run(1, [8] * 5))


def test_the_headline_is_the_phase_that_regressed(cli, tmp_path):
    paths = [mix_of(5, 20, us).write(tmp_path / f"{us}.json") for us in (5000, 7500)]
    assert "Step time (prefill, 512 tokens) regressed" in cli("diff", *paths).out
    run = cli("check", paths[1], "--baseline", paths[0], "--junit", tmp_path / "junit.xml")
    assert run.code == 1 and "(prefill, 512 tokens)" in (tmp_path / "junit.xml").read_text()


def test_families_compare_across_vendors(load):
    def run(device, gemm, micros):
        built = TraceBuilder(device={"name": device})
        built.launch(gemm, micros)
        return load(built)

    result = tracegraph.diff(
        run("NVIDIA H100", "nvjet_tst", 100), run("AMD Instinct MI300X", "Cijk_Alik", 130)
    )
    assert [(row.name, row.change_ns) for row in result.families] == [("gemm", 30_000)]


def test_an_older_baseline_says_that_it_has_no_phases():
    old = tracegraph.load_baseline(FIXTURES / "baselines/format1_server.json")
    result = tracegraph.check(tracegraph.load(FIXTURES / "synthetic/server.json.gz"), baseline=old)
    assert verdicts(result) == [(None, None, "unchanged")]
    assert any("does not know its steps' phases" in note for note in result.notes)


@pytest.mark.parametrize(
    ("old", "new"),
    [('"batch_sizes": [512,', '"batch_sizes": ['), ('"batch_sizes": [512', '"batch_sizes": ["x"')],
)
def test_damaged_phases(base, old, new):
    with pytest.raises(tracegraph.TracegraphError, match="damaged"):
        loads(dumps(base).replace(old, new))
