"""The NVTX ranges of an Nsight Systems export, PyTorch's `emit_nvtx` ops among them."""

from collections.abc import Callable, Mapping

import numpy as np

from tracegraph.core.model.recording import Lane
from tracegraph.core.semantics.roles import Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.ranges import read_labels
from tracegraph.parsers.build.tables import UNNAMED, add_slices, lane_ids, where
from tracegraph.parsers.io.sqlite import ABSENT, Database
from tracegraph.parsers.producers.nsight.nccl import add_payloads

TABLE = "NVTX_EVENTS"
# Values of eventType. The others name threads, categories and domains.
MARKS, PUSHED, STARTED = (34, 65), (59, 70), (60, 71)


def add_ranges(
    database: Database, draft: Draft, strings: Mapping[int, str], host_lane: Callable[[int], Lane]
) -> None:
    ranges = database.ints(TABLE, "start! end eventType globalTid endGlobalTid")
    ranges["name"] = draft.names.ids(
        strings.get(id_, UNNAMED) if text is None else str(text)
        for text, id_ in database.rows(TABLE, "text textId")
    )
    is_kept = np.isin(ranges["eventType"], (*MARKS, *PUSHED, *STARTED, ABSENT))
    ranges = where(ranges, is_kept)
    start, thread = ranges["start"], ranges["globalTid"]
    is_mark = np.isin(ranges["eventType"], MARKS)
    is_instant = is_mark | (ranges["end"] == ABSENT)
    draft.diagnostics.add("unfinished_slice", int(np.count_nonzero(is_instant & ~is_mark)))

    def lane_of(global_tid: int, crosses: bool) -> Lane:
        lane = host_lane(global_tid)
        # A range that ends on another thread is no part of either one's call stack.
        return Lane(lane.process, "ranges", "ranges across threads") if crosses else lane

    crosses = (ranges["endGlobalTid"] > 0) & (ranges["endGlobalTid"] != thread)
    role = np.where(is_instant, Role.INSTANT, Role.ANNOTATION)
    lane = lane_ids(draft, lane_of, thread, crosses.astype(np.int64))
    end = np.where(is_instant, start, ranges["end"])
    rows = add_slices(draft, TABLE, start, end, ranges["name"], lane, role)
    read_labels(draft, rows)
    row_of = np.full(len(is_kept), -1)
    row_of[is_kept] = rows
    add_payloads(database, TABLE, draft, row_of)
