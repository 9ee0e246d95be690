"""What files say of themselves ahead of their events, at once whatever their size."""

from collections.abc import Collection

from tracegraph.core.analyses.info import Info, declared_devices
from tracegraph.core.base.errors import TracegraphError
from tracegraph.core.semantics.accelerators import infer_from
from tracegraph.parsers.io.options import ReadOptions
from tracegraph.parsers.io.sources import Source
from tracegraph.parsers.run.inputs import InputFiles
from tracegraph.parsers.run.parsing import read_header
from tracegraph.parsers.run.reading import rank_of
from tracegraph.parsers.run.results import Entry, Results


def _one(source: Source, options: ReadOptions, ranks: Collection[int] | None) -> Results[Info]:
    try:
        header, warnings = read_header(source, options)
    except TracegraphError as error:
        return Results.of_error(source, error)
    rank, listed = rank_of(source, header.rank), header.device_properties
    if ranks is not None and rank not in ranks:
        return Results(other_ranks=[rank])
    accelerator = infer_from(header.vendor, header.backend, listed[0] if listed else None)
    info = Info(
        format=header.format,
        world_size=header.world_size,
        backend=header.backend,
        accelerator=accelerator,
        declared_devices=declared_devices(listed),
        header_only=True,
    )
    return Results([Entry(source.path, rank, warnings, info)])


def read_headers(
    inputs: InputFiles, options: ReadOptions, ranks: Collection[int] | None
) -> Results[Info]:
    return Results.join(inputs, (_one(source, options, ranks) for source in inputs.sources))
