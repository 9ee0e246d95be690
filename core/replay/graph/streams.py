"""A trace's work by stream, for the question: what had been given to a stream by then?"""

import numpy as np

from tracegraph.core.base.arrays import INT_MAX, INT_MIN, Ints, groups, last_true, take
from tracegraph.core.model.clocks import Times
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.roles import Role


class Stream:
    def __init__(self, trace: Trace, rows: Ints, end_ns: Ints) -> None:
        self.rows = rows  # in order of start
        self.device = trace.lanes[trace.lane_id[rows[0]]].device
        launch, end = trace.launch[rows], end_ns[rows]
        # Work without a launch was queued before the recording, or along with the work before it.
        self.given_ns = np.maximum.accumulate(take(trace.start_ns, launch, INT_MIN))
        # Kernels of one stream can overlap, so the last to start is not always the last to end.
        is_latest = end == np.maximum.accumulate(end)
        self.latest = rows[last_true(is_latest)]

    def last_given(self, times: Ints) -> Ints:
        """Of the work launched up to each time, the row that ends last; or -1."""
        return take(self.latest, np.searchsorted(self.given_ns, times, "right") - 1)

    def next_given(self, times: Ints) -> Ints:
        """The first work launched from each time on, or -1."""
        at = np.searchsorted(self.given_ns, times, "left")
        return take(self.rows, np.where(at < len(self.rows), at, -1))


class Streams:
    """`start_ns` and `end_ns` are the times of all rows, on the host's clock."""

    def __init__(self, trace: Trace, times: Times) -> None:
        self.trace, (self.start_ns, self.end_ns) = trace, times
        work = trace.rows(Role.WORK)
        self.work = work = work[trace.on_trace_clock[work]]
        self.by_lane = {
            lane: Stream(trace, work[at], times.end_ns) for lane, at in groups(trace.lane_id[work])
        }
        self.launched = work[trace.launch[work] >= 0]

    def ending_by(self, work: Ints, latest_ns: Ints) -> "Streams":
        """With each of `work`, and so all before it on its stream, ending by its time at the latest."""
        late = self.end_ns[work] > latest_ns
        if not late.any():
            return self
        limit = np.full(len(self.trace), INT_MAX)
        np.minimum.at(limit, work[late], latest_ns[late])
        start, end = self.start_ns.copy(), self.end_ns.copy()
        for stream in self.by_lane.values():
            rows = stream.rows
            end[rows] = np.minimum(end[rows], np.minimum.accumulate(limit[rows][::-1])[::-1])
            # Work of no length would come after the call that waits for it.
            shortened = rows[end[rows] < self.end_ns[rows]]
            start[shortened] = np.minimum(start[shortened], np.maximum(end[shortened] - 1, 0))
        return Streams(self.trace, Times(start, end))

    def ask(self, question: str, lanes: Ints, times: Ints) -> Ints:
        """`last_given` or `next_given`, each time on its own lane; -1 for a lane without work."""
        answers = np.full(len(lanes), -1, np.int64)
        for lane, at in groups(lanes):
            if lane in self.by_lane:
                answers[at] = getattr(self.by_lane[lane], question)(times[at])
        return answers

    def around_call(self, calls: Ints) -> tuple[Ints, Ints]:
        """The work that each call's thread launched last before it, and first after it."""
        launch = self.trace.launch[self.launched]
        order = np.argsort(launch, kind="stable")  # host rows are in order of thread and time
        launch, work = launch[order], self.launched[order]
        after = np.searchsorted(launch, calls)
        neighbours = []
        for at in (after - 1, np.where(after < len(launch), after, -1)):
            own = take(self.trace.lane_id, take(launch, at)) == self.trace.lane_id[calls]
            neighbours.append(np.where(own, take(work, at), -1))
        return neighbours[0], neighbours[1]
