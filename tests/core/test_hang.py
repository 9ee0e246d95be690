"""Hangs: real dumps, and made-up ones for what gloo on one machine cannot show."""

import json

import pytest

from tests.postmortem_support import HANGS, parsed, read_here
from tests.support import shared
from tracegraph.core.analyses.hang.analysis import hang
from tracegraph.parsers.sidecars.flight import rank_of, read_dump

WORLD = [0, 1, 2, 3]


def of_folder(folder, without=(), **options):
    dumps = {rank_of(str(path)): read_here(path, read_dump) for path in folder.iterdir()}
    return hang({rank: dump for rank, dump in dumps.items() if rank not in without}, **options)


def entry(number, name="all_reduce", *, group="0", done=False, size=8, dtype="Float", **more):
    is_transfer = name.startswith(("send", "recv"))
    return {
        "process_group": (group, "default_pg" if group == "0" else "undefined"),
        "pg_id": int(group),
        "collective_seq_id": 0 if is_transfer else number,
        "p2p_seq_id": number if is_transfer else 0,
        "is_p2p": is_transfer,
        "profiling_name": f"nccl:{name}",
        "input_sizes": [[size]],
        "output_sizes": [[size]],
        "input_dtypes": [dtype],
        "state": "completed" if done else "scheduled",
        "retired": done,
    } | more


def job(*ranks, groups=None, lost=0, status=None):
    """Each rank's entries. `status` has, by rank and group, the last enqueued and completed."""
    groups = {"0": list(range(len(ranks)))} | (groups or {})
    keys = ("last_enqueued_collective", "last_completed_collective")
    dumps = {}
    for rank, entries in enumerate(ranks):
        counters = (status or {}).get(rank, {})
        dump = {
            "version": "2.10",
            "pg_config": {
                name: {"name": name, "desc": "", "ranks": str(members)}
                for name, members in groups.items()
                if rank in members
            },
            "pg_status": {g: dict(zip(keys, pair, strict=True)) for g, pair in counters.items()},
            "entries": [e | {"record_id": lost + index} for index, e in enumerate(entries)],
        }
        dumps[rank] = parsed(dump, read_dump)
    return hang(dumps)


def blame(result):
    return result.verdict, list(result.culprit_ranks), list(result.suspect_ranks)


@pytest.mark.parametrize(
    "name", ["gloo_hang_4rank", "gloo_hang_4rank_json", "gloo_healthy_4rank", "nccl_hang_16rank"]
)
def test_every_figure_of_the_public_dumps(name):
    expected = json.loads(shared("native/expected.json").read_text())[f"flight_recorder/{name}"]
    result = of_folder(shared(f"native/flight_recorder/{name}"))
    keys = ("group", "description", "collective_seq_id", "name", "waiting_ranks", "absent_ranks")
    waits = [{k: getattr(w, k) for k in keys} for w in result.waits if w.kind == "collective"]
    found = {
        "version": result.versions[0],
        "ranks": [state.rank for state in result.ranks],
        "entry_counts": [state.entry_count for state in result.ranks],
        "unfinished_counts": [state.unfinished_count for state in result.ranks],
        "first_unfinished_by_group": waits,
        "culprit_ranks": result.culprit_ranks,
    }
    assert json.loads(json.dumps(found)) == expected
    assert result.mismatches == ()


@pytest.mark.parametrize(
    ("name", "verdict", "culprits"),
    [
        ("healthy", "healthy", []),
        ("absent", "never_arrived", [1]),
        ("absent_json", "never_arrived", [1]),
        ("timed_out", "never_arrived", [1]),
        ("chain", "never_arrived", [3]),
        ("size_mismatch", "size_mismatch", [3]),
        ("silent_size_mismatch", "size_mismatch", [2]),
        ("operation_mismatch", "operation_mismatch", [3]),
    ],
)
def test_the_recorded_jobs(name, verdict, culprits):
    assert blame(of_folder(HANGS / name)) == (verdict, culprits, [])


def test_the_chain_and_the_stack():
    result = of_folder(HANGS / "chain")
    assert {link.ranks: link.waits_for for link in result.chain} == {(0, 1): (2, 3), (2,): (3,)}
    assert (result.stuck_in.description, result.stuck_in.collective_seq_id) == ("pair", 6)
    assert result.stuck_in.owner.endswith(":chain")
    assert result.ranks[3].last_seq_id == 5


def test_a_rank_without_a_dump_is_blamed_only_if_nobody_else_is():
    assert blame(of_folder(HANGS / "absent", without=[1])) == ("no_dump", [1], [])
    assert blame(of_folder(HANGS / "absent", without=[2])) == ("never_arrived", [1], [2])
    assert blame(of_folder(HANGS / "absent", without=[0, 1, 2])) == ("unknown", [], [0, 1, 2])
    assert blame(of_folder(HANGS / "healthy", without=[1])) == ("unknown", [], [1])
    assert of_folder(HANGS / "healthy", world_size=6).no_dump_ranks == (4, 5)


def test_mismatches_of_type_and_without_a_majority():
    same = [entry(1)]
    assert blame(job(same, [entry(1, dtype="Half")], same)) == ("dtype_mismatch", [1], [])
    assert blame(job(same, [entry(1, size=9)])) == ("size_mismatch", [], [0, 1])


def test_what_may_differ_between_ranks():
    uneven = [[entry(1, "all_to_all", size=size, done=True)] for size in (1, 2, 3)]
    reshaped = [[entry(1, done=True, input_sizes=[shape])] for shape in ([8], [2, 4])]
    assert job(*uneven).verdict == job(*reshaped).verdict == "healthy"


def test_when_all_have_arrived_nobody_is_blamed():
    assert blame(job([entry(1)], [entry(1)])) == ("all_arrived", [], [])
    assert blame(job([entry(1, state="started")], [entry(1)])) == ("all_arrived", [], [1])


def test_a_deadlock_across_groups():
    groups = {"1": WORLD}
    result = job(*[[entry(1)]] * 3, [entry(1, group="1")], groups=groups)
    assert blame(result) == ("deadlock", [3], [])
    # Hosts run ahead, so both may be enqueued everywhere, in different orders.
    both = [entry(1), entry(1, group="1")]
    assert blame(job(both, both, both, both[::-1], groups=groups)) == ("deadlock", [3], [])
    assert job(both, both, both, both, groups=groups).verdict == "all_arrived"


def test_waiting_at_second_hand_through_a_receive():
    groups = {"1": [0, 1], "2": [1, 3]}
    pair = entry(1, group="1")
    result = job([pair], [entry(1, "recv 0<-1", group="2"), pair], [], [], groups=groups)
    assert blame(result) == ("never_arrived", [3], [])
    assert [(link.ranks, link.waits_for, link.depth) for link in result.chain] == [
        ((1,), (3,), 1),
        ((0,), (1,), 2),
    ]


def test_the_entries_of_a_batch_end_with_it():
    def batch(rank, done):
        transfers = [entry(1, f"send {rank}->{1 - rank}"), entry(1, f"recv {rank}<-{1 - rank}")]
        return [*transfers, entry(0, "coalesced", done=done)]

    assert job(batch(0, True), batch(1, True)).verdict == "healthy"
    assert job(batch(0, False), batch(1, False)).verdict == "all_arrived"
    assert blame(job(batch(0, False), [])) == ("never_arrived", [1], [])


def test_a_wrapped_ring():
    ranks, groups = ([entry(7)], [entry(7)], [entry(900, group="1", done=True)]), {"1": [2]}

    def verdict(status):
        return blame(job(*ranks, groups=groups, lost=50, status=status))

    assert verdict(None) == ("wrapped", [], [2])
    assert verdict({2: {"0": (7, 6), "1": (900, 900)}}) == ("wrapped", [], [2])
    assert verdict({2: {"0": (6, 6), "1": (900, 900)}}) == ("never_arrived", [2], [])
    # Every rank ran so far ahead that the first unfinished collective is gone.
    ahead = job([entry(9)], [entry(9)], lost=8, status={0: {"0": (9, 3)}, 1: {"0": (9, 3)}})
    assert blame(ahead) == ("wrapped", [], [])


def test_groups_that_share_a_name_are_kept_apart():
    def dump(members, entries):
        config = {"5": {"name": "5", "desc": "", "ranks": str(members)}}
        return parsed({"version": "2.10", "pg_config": config, "entries": entries}, read_dump)

    done, other = entry(1, group="5", done=True), entry(1, group="5", done=True, size=3)
    dumps = [dump([0, 1], [done])] * 2 + [dump([2, 3], [other])] * 2
    assert hang(dict(enumerate(dumps))).verdict == "healthy"


def test_a_group_that_was_made_again():
    before = [entry(number, done=True, size=3) for number in (1, 2, 3)]
    assert blame(job([*before, entry(1)], [*before, entry(1)])) == ("all_arrived", [], [])


def test_empty_dumps_are_not_healthy():
    assert job([], []).verdict == "unknown"
    assert job([], [], status={0: {"0": (4, 4)}, 1: {"0": (4, 4)}}).verdict == "healthy"
