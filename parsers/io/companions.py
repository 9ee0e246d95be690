"""Files that belong together: the outputs of one recording, and the hosts of one job."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tracegraph.core.base.text import natural_key
from tracegraph.parsers.io.sources import STDIN, Source

_PACKED = r"(\.(gz|zst|zstd|bz2|xz))?"
# rocprofv3's CSV files, the one that names the set first.
_TABLES = """kernel_trace memory_copy_trace hip_api_trace hsa_api_trace marker_api_trace
    rccl_api_trace rocdecode_api_trace rocjpeg_api_trace memory_allocation_trace
    scratch_memory_trace agent_info""".split()
_CSV = rf"(?P<stem>.*?)_?(?P<table>{'|'.join(_TABLES)})\.csv{_PACKED}"
_XPLANE = rf"(?P<stem>.*)\.xplane\.pb{_PACKED}"
# For each profiler, the files in which it writes one recording, the fullest first.
_OUTPUTS = (
    (_XPLANE, rf"(?P<stem>.*)\.trace\.json{_PACKED}"),
    (
        rf"(?P<stem>.*)_results\.db{_PACKED}",
        rf"(?P<stem>.*)_results\.json{_PACKED}",
        _CSV,
        rf"(?P<stem>.*)_results\.pftrace{_PACKED}",
    ),
    (
        rf"(?P<stem>.*)\.sqlite{_PACKED}",
        rf"(?P<stem>.*)\.(nsys-rep|qdrep){_PACKED}",
    ),
)
# JAX's copy of one host's JSON export.
_PERFETTO_COPY = rf"perfetto_trace\.json{_PACKED}"


def is_csv_of_a_set(name: str) -> bool:
    return ".csv" in name and re.fullmatch(_CSV, name) is not None


def grouped(sources: list[Source]) -> list[Source]:
    """One source for each recording, and a rank for each host of a job."""
    if len(sources) == 1 and not is_csv_of_a_set(sources[0].name):
        return sources  # the usual case, which need not pay for compiling the patterns
    return _number_hosts(_without_copies(_join_csv_sets(sources)))


def _beside(source: Source) -> Iterator[Source]:
    if source.member or source.discovered or source.file == STDIN:
        return
    try:
        names = sorted(os.listdir(source.folder))
    except OSError:
        return
    for name in filter(is_csv_of_a_set, names):
        if os.path.isfile(path := os.path.join(os.path.dirname(source.path), name)):
            yield Source.of_file(path)


def _join_csv_sets(sources: list[Source]) -> list[Source]:
    """Naming one file of a set gives them all."""
    together: dict[object, list[Source]] = defaultdict(list)
    for index, source in enumerate(sources):
        match = re.fullmatch(_CSV, source.name)
        together[(source.folder, match["stem"]) if match else index].append(source)
    joined = []
    for key, parts in together.items():
        if isinstance(key, tuple):
            tables: dict[str, Source] = {}
            for part in (*parts, *_beside(parts[0])):
                if (match := re.fullmatch(_CSV, part.name)) and match["stem"] == key[1]:
                    tables.setdefault(match["table"], part)
            parts = [tables[table] for table in _TABLES if table in tables]
            parts[0] = replace(parts[0], rest=tuple(parts[1:]))
        joined.append(parts[0])
    return joined


def _output(source: Source) -> tuple[object, int]:
    """The recording that a file's name assigns it to, and its place among that one's outputs."""
    for profiler, patterns in enumerate(_OUTPUTS):
        for place, pattern in enumerate(patterns):
            if match := re.fullmatch(pattern, source.name):
                return (source.folder, profiler, match["stem"]), place
    return None, 0


def _without_copies(sources: list[Source]) -> list[Source]:
    """A file that the user named is always read."""
    outputs = [_output(source) for source in sources]
    best: dict[object, int] = {}
    for recording, place in outputs:
        best[recording] = min(place, best.get(recording, place))
    profiles = {source.folder for source in sources if re.fullmatch(_XPLANE, source.name)}
    return [
        source
        for source, (recording, place) in zip(sources, outputs, strict=True)
        if not source.discovered
        or not (
            place > best[recording]
            or (source.folder in profiles and re.fullmatch(_PERFETTO_COPY, source.name))
        )
    ]


def _number_hosts(sources: list[Source]) -> list[Source]:
    """XLA writes a file per host into the run's folder, and states no rank."""
    hosts: dict[str, list[int]] = defaultdict(list)
    for index, source in enumerate(sources):
        if re.fullmatch(_XPLANE, source.name):
            hosts[source.folder].append(index)
    numbered = list(sources)
    for job in (job for job in hosts.values() if len(job) > 1):
        for rank, index in enumerate(sorted(job, key=lambda i: natural_key(sources[i].name))):
            numbered[index] = replace(sources[index], host_index=rank)
    return numbered
