"""Rule out, without parsing its events, that a file holds a rank that was asked for."""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing

from tracegraph.core.base.errors import TracegraphError
from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.parsers.io import sniff
from tracegraph.parsers.io.options import ReadOptions
from tracegraph.parsers.io.sources import Source
from tracegraph.parsers.producers.registry import JSON, SQLITE
from tracegraph.parsers.run.reading import rank_in_name, rank_of

# In JSON a rank is stated by this key, in the metadata or in args, or by SGLang's label on a pid.
_RANK_KEY = b'"rank"'
_RANK = re.compile(_RANK_KEY + rb"(?:\s{0,16}:\s{0,16}([0-9]{1,9})[\s,}])?")
_SGLANG_LABEL = re.compile(rb"\[[TPDE]P[0-9]")
_EVENT_KEY = b'"ph"'
# More than the longest match, so that one across two blocks is seen whole.
_OVERLAP_BYTES = 64
# After the first event, this much shows whether events carry ranks of their own.
_FIRST_EVENTS_BYTES = 16 << 10


class RankFilter:
    """The ranks that were asked for, among some sources."""

    def __init__(self, wanted: Collection[int], sources: Sequence[Source]) -> None:
        self.wanted = wanted
        self.has_choice = len(sources) > 1  # a lone file is read in any case
        # Whether each wanted rank has a file that is named for it.
        self.all_are_named = {rank_in_name(source.path) for source in sources}.issuperset(wanted)

    def other_ranks(self, source: Source, options: ReadOptions) -> list[int]:
        """The source's ranks if none of them is wanted. Empty if it has to be read."""
        if not self.has_choice or not source.size_bytes:
            return []
        try:
            hint = rank_of(source, None)
            if hint in self.wanted:
                return []
            stated = self._stated_ranks(source, options, hint)
        except TracegraphError:
            return []  # reading it reports the error
        if stated is None or any(rank in self.wanted for rank in stated):
            return []
        return sorted(stated) or ([] if hint is None else [hint])

    def _stated_ranks(
        self, source: Source, options: ReadOptions, hint: int | None
    ) -> set[int] | None:
        """Every rank that the content states, or None if only reading it can tell."""
        head = source.head(sniff.HEAD_BYTES)
        if re.match(SQLITE, head):
            return _ranks_of_database(source, options, hint)
        if not re.match(JSON, head):
            return None
        if self.all_are_named and hint is not None and _opens_as_rank(head, hint):
            return {hint}
        diagnostics = Diagnostics()
        with closing(source.blocks(diagnostics, options.max_unpacked_bytes)) as blocks:
            stated = _search(blocks, self.wanted)
        return None if diagnostics.warnings() else stated


def _ranks_of_database(source: Source, options: ReadOptions, hint: int | None) -> set[int] | None:
    from tracegraph.parsers.run.parsing import read_header

    header, _ = read_header(source, options)
    if header.rank is not None:
        return {header.rank}
    # Without a rank in the file's name, its processes may yet be numbered from 0.
    return set(header.process_ranks) if hint is not None else None


def _opens_as_rank(head: bytes, rank: int) -> bool:
    """Whether the metadata states this rank, and the first events state none."""
    events = head.find(_EVENT_KEY)
    if not 0 <= events <= len(head) - _FIRST_EVENTS_BYTES or _SGLANG_LABEL.search(head):
        return False
    return _RANK.findall(head, 0, events) == [b"%d" % rank] and _RANK_KEY not in head[events:]


def _search(blocks: Iterable[bytes], wanted: Collection[int]) -> set[int] | None:
    """The values of all `rank` keys, up to the first wanted one. None if one is not plain."""
    stated: set[int] = set()
    rest = b""
    for block in blocks:
        text = rest + block
        settled = max(len(text) - _OVERLAP_BYTES, 0)
        if not _add_ranks(text, settled, stated):
            return None
        if any(rank in wanted for rank in stated):
            return stated
        rest = text[settled:]
    return stated if _add_ranks(rest, len(rest), stated) else None


def _add_ranks(text: bytes, stop: int, stated: set[int]) -> bool:
    """Add the ranks whose key starts before `stop`. False if the text needs parsing."""
    at = text.find(_RANK_KEY)
    while 0 <= at < stop:
        match = _RANK.match(text, at)
        if match is None or match[1] is None:
            return False
        stated.add(int(match[1]))
        at = text.find(_RANK_KEY, match.end())
    return not _SGLANG_LABEL.search(text)
