"""SGLang's merged files: the ranks' events in one list, with pids such as `[TP00-PP01] 123`."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tracegraph.core.model.args import as_int
from tracegraph.parsers.build.values import mapping, non_negative
from tracegraph.parsers.chrome.events import Events

_DIMENSION = r"(TP|PP|DP|EP)([0-9]{1,6})"
_LABEL = re.compile(rf"\[{_DIMENSION}(?:-{_DIMENSION})*\] ?")
# Labels that would give a higher rank than this are numbered in order instead.
MAX_RANK = 1 << 20


class Position(NamedTuple):
    """A rank's index in each kind of parallelism, from the one that varies fastest."""

    tp: int = 0
    pp: int = 0
    dp: int = 0
    ep: int = 0


def split_pid(pid: str) -> tuple[Position | None, str]:
    """The position that a pid is labelled with, and the pid as it was recorded."""
    label = _LABEL.match(pid)
    if label is None:
        return None, pid
    indices = {name.lower(): int(index) for name, index in re.findall(_DIMENSION, label[0])}
    return Position(**indices), pid[label.end() :]


def rank_numbers(positions: Collection[Position]) -> dict[Position, int]:
    """SGLang's own rank is PP * tp_size + TP.

    Attention DP and EP subdivide the TP group, so they count only where they tell ranks apart,
    as DP does for whole replicas.
    """
    ranks, stride = dict.fromkeys(positions, 0), 1
    for axis, name in enumerate(Position._fields):
        extended = {position: rank + stride * position[axis] for position, rank in ranks.items()}
        if name in ("tp", "pp") or len(set(extended.values())) > len(set(ranks.values())):
            ranks = extended
            stride *= 1 + max(position[axis] for position in positions)
    if max(ranks.values()) > MAX_RANK:
        ranks = {position: n for n, position in enumerate(sorted(ranks, key=ranks.__getitem__))}
    return ranks


def split_ranks(events: Events, positions: Collection[Position]) -> Iterator[Events]:
    """Each rank's events as they were before the merge. Those without a label go to every rank."""
    ranks = rank_numbers(positions)
    pids = {pid: split_pid(pid) for pid in {signature.pid for signature in events.signatures}}
    devices = _device_lists(events.metadata.get("deviceProperties"), len(positions))
    in_merge_order = sorted(positions, key=lambda p: (p.dp, p.ep, p.pp, p.tp))
    devices_of = dict(zip(in_merge_order, devices, strict=True))
    for position in sorted(positions, key=ranks.__getitem__):
        info = _distributed_info(events.metadata, ranks[position], max(ranks.values()))
        metadata = events.metadata | {"distributedInfo": info | {"sglang": position._asdict()}}
        if devices_of[position]:
            metadata["deviceProperties"] = devices_of[position]
        own = {pid: plain for pid, (at, plain) in pids.items() if at in (position, None)}
        yield events.of_processes(own, metadata)


def _distributed_info(metadata: Mapping[str, Any], rank: int, last_rank: int) -> dict[str, Any]:
    """The merge keeps only the first rank's, whose groups need not be another rank's."""
    info = {**mapping(metadata.get("distributedInfo")), "rank": rank}
    if world_size := non_negative(info.get("world_size")):
        info["world_size"] = max(world_size, last_rank + 1)
    if isinstance(groups := info.get("pg_config"), list):
        info["pg_config"] = [group for group in groups if _may_include(group, rank)]
    return info


def _may_include(group: Any, rank: int) -> bool:
    members = mapping(group).get("ranks")
    return not (members and isinstance(members, list)) or rank in members


def _device_lists(listed: Any, rank_count: int) -> Sequence[list[Any]]:
    """The merge joins the ranks' lists, so a new one begins where an id comes again."""
    lists: list[dict[int | None, Any]] = []
    first_of_id: dict[int | None, Any] = {}
    for entry in listed if isinstance(listed, list) else []:
        id_ = as_int(mapping(entry).get("id"))
        if not lists or id_ in lists[-1]:
            lists.append({})
        lists[-1][id_] = entry
        first_of_id.setdefault(id_, entry)
    if len(lists) == rank_count:
        return [list(by_id.values()) for by_id in lists]
    return [list(first_of_id.values())] * rank_count
