"""Figures by name and sample. Only the pairs that occur are held, however many names there are."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tracegraph.core.base.arrays import Floats, Ints, factorize, no_rows, places_of, ranges, sum_by

# The fields of each table. "host" holds what the host did while it held the step up.
FIELDS = {
    "kernel": ("time", "count"),
    "op": ("self_host", "host", "self_device", "device", "count"),
    "span": ("host", "device", "count"),
    "host": ("time",),
}
# For each name, facts that do not vary by sample, as a kernel's "kind" and "family".
Labels = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True, eq=False, kw_only=True)
class NameTable:
    """An entry for each name in each sample that has it, in order of name and then of sample."""

    size: int  # how many samples it covers
    names: tuple[str, ...]
    name: Ints  # into `names`
    sample: Ints
    fields: dict[str, Ints]
    labels: Labels = field(default_factory=dict)

    @classmethod
    def summed(
        cls, size: int, names: Sequence[str], name: Ints, sample: Ints, fields: Mapping[str, Ints]
    ) -> "NameTable":
        """Add up the rows of each name and sample. `names` may repeat. Sample -1 is left out."""
        kept = np.flatnonzero(sample >= 0)
        used = np.flatnonzero(np.bincount(name[kept], minlength=len(names))).tolist()
        place = {text: i for i, text in enumerate(sorted({names[index] for index in used}))}
        number = np.zeros(len(names), np.int64)
        number[used] = [place[names[index]] for index in used]
        name, sample = number[name[kept]], sample[kept]
        entry, first = factorize(name, sample)
        return cls(
            size=size,
            names=tuple(place),
            name=name[first],
            sample=sample[first],
            fields={key: sum_by(entry, values[kept], len(first)) for key, values in fields.items()},
        )

    @classmethod
    def empty(cls, size: int, keys: Iterable[str]) -> "NameTable":
        return cls.summed(size, [], no_rows(), no_rows(), dict.fromkeys(keys, no_rows()))

    def totals(self, key: str, names: Iterable[int]) -> Floats:
        """For each sample, the sum over these positions in `names`."""
        chosen = np.isin(self.name, list(names))
        return sum_by(self.sample[chosen], self.fields[key][chosen], self.size).astype(np.float64)

    def means(self, key: str) -> dict[str, float]:
        totals = sum_by(self.name, self.fields[key], len(self.names))
        return dict(zip(self.names, (totals / max(self.size, 1)).tolist(), strict=True))

    def entries(self) -> Iterator[tuple[str, slice]]:
        """Each name, with where its entries lie."""
        bounds = np.searchsorted(self.name, np.arange(len(self.names) + 1)).tolist()
        return zip(self.names, map(slice, bounds, bounds[1:]), strict=True)

    def at(self, samples: Ints) -> "NameTable":
        """These samples, which must not fall and may repeat. Every name stays, since it did occur."""
        first, stop = (np.searchsorted(samples, self.sample, side) for side in ("left", "right"))
        entry, sample = ranges(first, stop - first)
        return replace(
            self,
            size=len(samples),
            name=self.name[entry],
            sample=sample,
            fields={key: values[entry] for key, values in self.fields.items()},
        )

    def largest(self, key: str, count: int) -> "NameTable":
        """The names with the largest totals of a field."""
        totals = sum_by(self.name, self.fields[key], len(self.names))
        kept = np.isin(self.name, np.argsort(-totals, kind="stable")[:count])
        sample = np.where(kept, self.sample, -1)
        return self.summed(self.size, self.names, self.name, sample, self.fields)


def mean_over_ranks(tables: Sequence[NameTable], places: Sequence[Ints]) -> NameTable:
    """`places` says where each rank has the job's samples."""
    size = len(places[0])
    names: list[str] = []
    name, sample = [no_rows()], [no_rows()]
    labels: dict[str, Mapping[str, str]] = {}
    for table, at in zip(tables, places, strict=True):
        name.append(table.name + len(names))
        sample.append(places_of(at, table.size)[table.sample])
        names += table.names
        labels |= table.labels
    fields = {key: np.concatenate([t.fields[key] for t in tables]) for key in tables[0].fields}
    total = NameTable.summed(size, names, np.concatenate(name), np.concatenate(sample), fields)
    means = {key: divide_up(values, len(tables)) for key, values in total.fields.items()}
    return replace(total, fields=means, labels=labels)


def divide_up(totals: Ints, count: int) -> Ints:
    """A mean over ranks that is rounded up, so that what only one rank does is not lost."""
    return -(-totals // count)
