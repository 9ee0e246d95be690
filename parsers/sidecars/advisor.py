"""Intel Advisor's survey and roofs reports, as exported or as a spreadsheet saved them again."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tracegraph.core.analyses.roofline.results import ComputeRoof, MemoryRoof, Roofs
from tracegraph.core.analyses.roofline.roofs import precision_named
from tracegraph.core.analyses.roofline.survey import Loop, MachineRoofs, with_parts
from tracegraph.core.base.errors import LimitError, ReadError
from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.parsers.io.sources import Source

MAX_BYTES = 256 << 20
HEAD_BYTES = 64 << 10
DELIMITERS = ",;\t|"
# Rows before the header: a banner, a version, an MPI rank, or a title that someone typed.
MAX_PREAMBLE_ROWS = 200

# Each field's headings, the preferred first, in lower case and without spaces or punctuation.
SURVEY_COLUMNS = {
    "name": ("functioncallsitesandloops",),
    "id": ("id",),
    "self_seconds": ("selftime",),
    "elapsed_seconds": ("selfelapsedtime", "elapsedtime"),
    "gflop": ("selfgflop", "gflop"),
    "gflops": ("selfgflops", "gflops"),
    "intensity": ("selfai", "selfarithmeticintensity", "ai"),
    "memory_gb": ("selfmemorygb", "selfl1gb", "l1gb"),
    "dram_gb": ("selfdramgb",),
    "types": ("datatypes",),
}
ROOF_COLUMNS = {"name": ("name",), "rate": ("bandwidth",), "kind": ("type",)}

# In a spreadsheet's own code page, a µ, a dash or a space that groups digits reads as U+FFFD.
_SECONDS = {"": 1, "s": 1, "sec": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "\ufffds": 1e-6}
_PLAIN = {"": 1.0}
_SURVEY_UNITS: dict[str, Mapping[str, float]] = {
    "self_seconds": _SECONDS,
    "elapsed_seconds": _SECONDS,
    "gflop": _PLAIN,
    "gflops": _PLAIN,
    "intensity": _PLAIN,
    "memory_gb": _PLAIN | {"gb": 1},
    "dram_gb": _PLAIN | {"gb": 1},
}
_RATE_UNITS = _PLAIN | {
    prefix + unit: 1000.0**power
    for power, prefix in enumerate(("", "k", "m", "g", "t", "p"))
    for unit in ("b/s", "b/sec", "flop/s", "flops", "op/s", "ops", "intops")
}
# No roof is this low in bytes or FLOPs per second, so such a number lacks its unit.
_LEAST_RATE = 1e6
_LEAST, _MOST = 1e-30, 1e30

_ABSENT = frozenset(["", "-", "--", *"\u2013\u2014\ufffd", *"n/a #n/a na nan null none".split()])
_NUMBER = re.compile(r"(<)?\+?([0-9.,]*[0-9][.,]?)(e[-+]?[0-9]{1,3})?([a-zµ\ufffd/]*)")
_SPACING = re.compile(r"[\s'\u2019_\u200b]|(?<=[0-9])\ufffd(?=[0-9]{3})")
# The ways to write a number with each decimal mark.
_STYLES = {
    ".": re.compile(r"([1-9][0-9]{0,2}(,[0-9]{2,3})*,[0-9]{3}|[0-9]*)(\.[0-9]*)?"),
    ",": re.compile(r"([1-9][0-9]{0,2}(\.[0-9]{3})+|[0-9]*)(,[0-9]*)?"),
}
_TOTAL = re.compile(r"(?i)(grand |sub)?totals?:?|sum")
CHILD = "[child]"
_SINGLE_THREAD = re.compile(r"(?i)single.thread")
_SURVEY_SIGN = re.compile(rb"(?i)function\W?.?call\W?.?sites.{0,3}and.{0,3}loops|\bself time\b")
_ROOFS_SIGN = re.compile(rb"(?im)(^|\r)\W*name\W+bandwidth\b")

NOT_A_SURVEY = (
    "the survey's header needs the columns 'Function Call Sites and Loops' and 'Self Time'. "
    "Export it with `advisor --report=survey --format=csv --show-all-columns`."
)
NOT_ROOFS = (
    "this is not a roofs file: no row has the headings Name and Bandwidth. "
    "Export one with `advisor --report=roofs --format=csv`."
)
ROOFS_AS_TRACE = "this is a roofs file. Give it with --roofs, beside a trace or a survey."


class _Row(NamedTuple):
    line: int
    cells: dict[str, str]


def _heading(cell: str) -> str:
    """Without a unit that only repeats Advisor's own."""
    return re.sub(r"\((s|sec|seconds)\)|[^a-z0-9%]", "", cell.lower())


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.replace("\0", "").strip() for cell in cells]
    except csv.Error as error:
        raise ReadError(f"line {reader.line_num} is not CSV: {error}.") from None


def _find(cells: list[str], columns: Mapping[str, tuple[str, ...]]) -> dict[str, int]:
    headings = [_heading(cell) for cell in cells]
    return {
        field: headings.index(heading)
        for field, names in columns.items()
        if (heading := next((name for name in names if name in headings), None))
    }


def _rows(
    text: str, columns: Mapping[str, tuple[str, ...]], needed: set[str], otherwise: str
) -> list[_Row]:
    """The rows below the header. The delimiter is whichever one makes a header appear."""
    for delimiter in DELIMITERS:
        records = _records(text, delimiter)
        for _, (_, header) in zip(range(MAX_PREAMBLE_ROWS), records, strict=False):
            if needed <= _find(header, columns).keys():
                rows = list(_body(records, header, columns))
                _check_end(text, delimiter, rows, len(header))
                return rows
    raise ReadError(otherwise)


def _body(
    records: Iterable[tuple[int, list[str]]],
    header: list[str],
    columns: Mapping[str, tuple[str, ...]],
) -> Iterator[_Row]:
    at = _find(header, columns)
    for line, cells in records:
        if cells == header or not any(cells) or cells[0].startswith("#"):
            continue
        # Advisor 2023 adds the device to each roof without a heading for it.
        if any(cells[len(header) + (columns is ROOF_COLUMNS and "kind" in at) :]):
            raise ReadError(
                f"line {line} has more cells than the header. Quote cells that hold the delimiter."
            )
        yield _Row(line, {field: cells[i] if i < len(cells) else "" for field, i in at.items()})


def _check_end(text: str, delimiter: str, rows: list[_Row], width: int) -> None:
    """A last line that is both unfinished and short has lost cells, and maybe digits."""
    if rows and not text.endswith(("\n", "\r")):
        (_, before), (line, last) = list(_records(text, delimiter))[-2:]
        if line == rows[-1].line and 1 < len(last) < min(width, len(before)):
            raise ReadError(f"the file is cut short in line {line}. Export it again.")


@dataclass(frozen=True)
class _Numbers:
    """Reads cells with the one decimal mark that fits every number in the file."""

    mark: str

    @staticmethod
    def _split(cell: str) -> re.Match[str] | None:
        return _NUMBER.fullmatch(_SPACING.sub("", cell.lower())) if len(cell) < 80 else None

    @classmethod
    def of(cls, rows: list[_Row], fields: Iterable[str]) -> "_Numbers":
        marks, doubtful = set(_STYLES), None
        for field in fields:
            for row in rows:
                if match := cls._split(cell := row.cells.get(field, "")):
                    marks &= {mark for mark, style in _STYLES.items() if style.fullmatch(match[2])}
                    if not marks:
                        raise ReadError(
                            f"line {row.line}: {cell!r} does not use the decimal mark of the "
                            "other numbers. Write all with a decimal point."
                        )
                    doubtful = doubtful or ("," in match[2] and f"line {row.line}: {cell!r}")
        if len(marks) > 1 and doubtful:
            raise ReadError(
                f"{doubtful} could hold a decimal comma or a thousands separator. "
                "Write the numbers with a decimal point."
            )
        return cls("." if "." in marks else ",")

    def read(self, row: _Row, field: str, units: Mapping[str, float]) -> float | None:
        """What Advisor shows as "< 0.001" is too small to use, and reads as 0."""
        cell = row.cells.get(field, "")
        if cell.lower() in _ABSENT:
            return None
        if (match := self._split(cell)) and match[4] in units:
            digits = match[2].replace("," if self.mark == "." else ".", "").replace(",", ".")
            value = 0.0 if match[1] else float(digits + (match[3] or "")) * units[match[4]]
            if value == 0 or _LEAST < value < _MOST:
                return value
        raise ReadError(f"line {row.line}: {cell!r} is not an amount that this column can hold.")


def _loop_precision(types: str) -> str | None:
    """Advisor puts the main type in bold. Of several, the one with the highest roof counts."""
    for text in (" ".join(re.findall(r"(?i)<b>([^<]*)", types)), types):
        named = {precision_named(word) for word in re.findall(r"\w+", text)}
        if highest := next((n for n in ("bf16", "fp16", "fp32", "fp64") if n in named), None):
            return highest
    return None


def _is_loop(row: _Row) -> bool:
    """A total that someone added repeats the time of the loops."""
    name, number = row.cells["name"], row.cells.get("id", "")
    return bool(name) and not (_TOTAL.fullmatch(name) and not number.isdigit())


def _loop(row: _Row, numbers: _Numbers) -> Loop:
    values = {field: numbers.read(row, field, units) for field, units in _SURVEY_UNITS.items()}
    return Loop(
        name=" ".join(row.cells["name"].split()),
        self_seconds=values.pop("self_seconds") or 0.0,
        precision=_loop_precision(row.cells.get("types", "")),
        **values,
    )


def parse_survey(text: str) -> list[Loop]:
    rows = _rows(text, SURVEY_COLUMNS, {"name", "self_seconds"}, NOT_A_SURVEY)
    rows = list(filter(_is_loop, rows))
    numbers = _Numbers.of(rows, _SURVEY_UNITS)
    loops: list[Loop] = []
    children: list[tuple[int, Loop]] = []
    for loop in (_loop(row, numbers) for row in rows):
        if loop.name.startswith(CHILD):
            children.append((len(loops) - 1, loop))
        else:
            loops.append(loop)
    if not loops:
        raise ReadError("the survey has a header but no loops.")
    # A child follows its loop, unless a spreadsheet has sorted the rows.
    by_name, parts = {loop.name: at for at, loop in enumerate(loops)}, defaultdict(list)
    for before, child in children:
        name = child.name.removeprefix(CHILD).lstrip("- ")
        follows = before >= 0 and loops[before].name == name
        parts[before if follows else by_name.get(name, before)].append(child)
    return [with_parts(loop, parts[at]) if at in parts else loop for at, loop in enumerate(loops)]


def parse_roofs(text: str, source: str, single_thread: bool | None = None) -> Roofs:
    """Those of one thread or of the machine. By default the machine's, with the others attached."""
    rows = _rows(text, ROOF_COLUMNS, {"name", "rate"}, NOT_ROOFS)
    # A row with nothing but a name is someone's remark.
    rows = [row for row in rows if row.cells["rate"] or row.cells.get("kind")]
    rows = [row for row in rows if row.cells["name"] and not _TOTAL.fullmatch(row.cells["name"])]
    numbers = _Numbers.of(rows, ["rate"])
    of_one = [row for row in rows if _SINGLE_THREAD.search(row.cells["name"])]
    of_all = [row for row in rows if not _SINGLE_THREAD.search(row.cells["name"])]
    if single_thread and not of_one:
        raise ReadError("it has no single-threaded roofs. Divide its roofs with --scale instead.")
    machine = _roofs(of_all or of_one, numbers, source)
    if single_thread is False or not (of_one and of_all):
        return machine
    one = _completed(_roofs(of_one, numbers, source), machine)
    return one if single_thread else MachineRoofs(**vars(machine), single_thread=one)


def _completed(one: Roofs, machine: Roofs) -> Roofs:
    """Where a precision or a level has no roof for one thread, the machine's still bounds it."""
    precisions = {roof.precision for roof in one.compute}
    levels = {roof.name.split()[0] for roof in one.memory}
    return replace(
        one,
        compute=(*one.compute, *(r for r in machine.compute if r.precision not in precisions)),
        memory=(*one.memory, *(r for r in machine.memory if r.name.split()[0] not in levels)),
    )


def _roofs(rows: list[_Row], numbers: _Numbers, source: str) -> Roofs:
    compute, memory = [], []
    for row in rows:
        name, kind = " ".join(row.cells["name"].split()), row.cells.get("kind", "").lower()
        if kind not in ("", "memory", "compute"):
            raise ReadError(f"line {row.line}: the type is {kind!r}, not memory or compute.")
        rate = numbers.read(row, "rate", _RATE_UNITS)
        if rate is None:
            raise ReadError(
                f"line {row.line}: the roof {name!r} has no rate. Add it, or drop the row."
            )
        if not rate:  # a unit that this processor lacks
            continue
        if rate < _LEAST_RATE:
            raise ReadError(
                f"line {row.line}: {row.cells['rate']!r} is too low for bytes/s or FLOP/s. "
                "Add its unit, as in '3350 GB/s' or '989 TFLOP/s'."
            )
        if kind == "memory" or (not kind and re.search(r"(?i)bandwidth", name)):
            memory.append(MemoryRoof(name=name, bandwidth_gbs=rate / 1e9))
        else:
            named = filter(None, map(precision_named, re.findall(r"[A-Za-z0-9]+", name)[:3]))
            compute.append(
                ComputeRoof(name=name, precision=next(named, None), peak_tflops=rate / 1e12)
            )
    if not compute and not memory:
        raise ReadError("the file has a header but no roofs.")
    return Roofs(compute=tuple(compute), memory=tuple(memory), sources=(source,))


def _text(source: Source) -> str:
    diagnostics = Diagnostics()
    try:
        data = b"".join(source.blocks(diagnostics, MAX_BYTES))
    except LimitError:
        raise ReadError("it is too large to be an Advisor report.") from None
    if any(warning.data_lost for warning in diagnostics.warnings()):
        raise ReadError("the compressed file is damaged or cut short.")
    return data.decode("utf-8", "replace").rstrip("\x1a\0")


def is_report(head: bytes) -> bool:
    """Whether a file that starts so is a survey or roofs, and so no trace."""
    is_json = re.match(rb"\s*[\[{]", head)
    return not is_json and bool(_SURVEY_SIGN.search(head) or _ROOFS_SIGN.search(head))


def read_survey(source: Source, diagnostics: Diagnostics) -> list[Loop]:
    text = _text(source)
    if not _SURVEY_SIGN.search(text[:HEAD_BYTES].encode()):
        raise ReadError(ROOFS_AS_TRACE)
    loops = parse_survey(text)
    garbled = sum("\ufffd" in loop.name for loop in loops)
    diagnostics.add("invalid_utf8", garbled, detail="save the file as CSV UTF-8")
    return loops


def read_roofs(source: Source, single_thread: bool | None = None) -> Roofs:
    return parse_roofs(_text(source), source.name, single_thread)
