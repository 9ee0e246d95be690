"""Ascend's step_trace.db: the iterations of each model, in ticks of the device's counter."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tracegraph.core.semantics.roles import Role
from tracegraph.parsers.build.draft import Draft, Header
from tracegraph.parsers.build.reader import TraceFile
from tracegraph.parsers.build.rows import Row, append_rows
from tracegraph.parsers.build.times import MAX_NS, NO_TIME
from tracegraph.parsers.io.sqlite import Database
from tracegraph.parsers.producers.ascend import rules
from tracegraph.parsers.producers.ascend.clock import Clock, read_clock

MARKS, GRAPH_RUNS, FRAMEWORK_STEPS = "StepTrace", "step_trace_data", "StepTime"

MODEL_START, MODEL_END, FORWARD_START, BACKWARD_END, ITERATION_END = range(5)
STEP_START, STEP_END = 60000, 60001
# Within these ranges an even tag opens an activity, and the next tag closes it.
ACTIVITIES = {"Reduce": range(10000, 20000), "GetNext": range(20000, 30000)}


class Mark(NamedTuple):
    tick: int
    tag: int


class Execution(NamedTuple):
    number: int
    model: int
    start: int
    end: int


def matches(database: Database) -> bool:
    return any(map(database.has, (MARKS, GRAPH_RUNS, FRAMEWORK_STEPS)))


def header(database: Database, file: TraceFile) -> Header:
    base = read_clock(file.source).first_tick_unix_ns
    return Header("ascend-step-trace", base_unix_ns=base, vendor=rules.VENDOR)


def _table(database: Database, draft: Draft, table: str, names: str) -> list[list[int]]:
    rows: list[list[int]] = np.column_stack([*database.ints(table, names).values()]).tolist()
    if rows:
        draft.event_counts[table] = len(rows)
    return rows


def _from_marks(model: int, marks: list[Mark]) -> Iterator[Execution]:
    """Iterations as msprof derives them, for a file in which it has not yet done so."""
    opened, count, chained = None, 0, False
    for tick, tag in marks:
        # A model that ends after its last iteration leaves a remainder, not another iteration.
        closes = tag in (ITERATION_END, STEP_END) or (tag == MODEL_END and not chained)
        if closes and opened is not None:
            count += 1
            yield Execution(count, model, opened, tick)
        if tag in (MODEL_START, STEP_START, ITERATION_END):
            opened, chained = tick, tag == ITERATION_END
        elif tag in (MODEL_END, STEP_END):
            opened = None
        elif tag == FORWARD_START:
            chained = False


def _slice(clock: Clock, model: int, name: str, start: int, end: int) -> Row:
    start_ns, end_ns = clock.ns(start), clock.ns(end)
    if min(start, end) < 0 or max(abs(start_ns), abs(end_ns)) >= MAX_NS:
        start_ns = end_ns = NO_TIME
    lane = rules.model_lane(clock.device, str(model))
    return Row(Role.DEVICE_ANNOTATION, lane, "step trace", name, start_ns, end_ns - start_ns)


def _iteration(clock: Clock, run: Execution, marks: list[Mark]) -> Iterator[Row]:
    marker = _slice(clock, run.model, f"Iteration {run.number}", run.start, run.end)
    marker.args = {"step": run.number, "step_model": str(run.model)}
    yield marker
    low = bisect_left(marks, run.start, key=lambda mark: mark.tick)
    inside = marks[low : bisect_right(marks, run.end, key=lambda mark: mark.tick)]
    # A mark on the boundary of two iterations belongs to the one that it does not cut to nothing.
    forward = [tick for tick, tag in inside if tag == FORWARD_START and tick < run.end]
    backward = [tick for tick, tag in inside if tag == BACKWARD_END and tick > run.start]
    phases = []
    if forward and backward and forward[0] <= backward[-1]:
        phases.append(("step_forward_backward_ns", "FP_BP Time", forward[0], backward[-1]))
    if backward:
        phases.append(("step_refresh_ns", "Iteration Refresh", backward[-1], run.end))
    for arg, name, start, end in phases:
        phase = _slice(clock, run.model, f"{name} {run.number}", start, end)
        marker.args[arg] = phase.duration_ns
        yield phase


def _activities(clock: Clock, model: int, marks: list[Mark]) -> Iterator[Row]:
    opened: dict[int, int] = {}
    for tick, tag in marks:
        for name, tags in ACTIVITIES.items():
            if tag in tags and tag % 2 == 0:
                opened[tag] = tick
            elif tag in tags and tag - 1 in opened:
                yield _slice(clock, model, name, opened.pop(tag - 1), tick)


def read(database: Database, file: TraceFile, draft: Draft) -> None:
    clock = read_clock(file.source)
    marks: dict[int, list[Mark]] = defaultdict(list)
    for model, tick, tag in _table(database, draft, MARKS, "model_id! timestamp! tag_id!"):
        marks[model].append(Mark(tick, tag))
    for of_model in marks.values():
        of_model.sort(key=lambda mark: mark.tick)
    columns = "index_id! model_id! step_start! step_end!"
    graphs, steps = (
        [Execution(*row) for row in _table(database, draft, table, columns)]
        for table in (GRAPH_RUNS, FRAMEWORK_STEPS)
    )
    stepped = {run.model for run in steps}
    runs = steps + [run for run in graphs if run.model not in stepped]
    runs = runs or [run for model in marks for run in _from_marks(model, marks[model])]
    rows = [row for run in runs for row in _iteration(clock, run, marks.get(run.model, []))]
    rows += [row for model in marks for row in _activities(clock, model, marks[model])]
    append_rows(draft, rows)
