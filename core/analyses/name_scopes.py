"""Name scopes as spans. A compiler leaves no host slice for one, only its name on the work."""

from collections.abc import Sequence

import numpy as np

from tracegraph.core.base.arrays import Ints, factorize, lookup, take
from tracegraph.core.base.symbols import Symbols
from tracegraph.core.model.trace import Trace


class ScopedPaths:
    """The chains of annotations, continued by the name scopes of the work that they launch."""

    def __init__(
        self,
        trace: Trace,
        paths: Sequence[tuple[int, int]],
        names: Sequence[str],
        owner_path: Ints,
    ) -> None:
        """A path is its parent and its name's number. `owner_path` is that of each scoped row."""
        self._scope = scope = trace.arg("name_scope")
        all_paths, all_names = Symbols(paths), Symbols(names)
        group, first = factorize(owner_path, scope.data)
        leaves = []
        for node, code in zip(owner_path[first].tolist(), scope.data[first].tolist(), strict=True):
            for name in filter(None, str(scope.decode(code)).split("/")):
                node = all_paths.id((node, all_names.id(name)))
            leaves.append(node)
        self.paths, self.names = all_paths.values, all_names.values
        self._leaf = np.array(leaves, np.int64)[group]

    def of_work(self, work: Ints, owner_path: Ints) -> Ints:
        leaf = take(self._leaf, lookup(self._scope.rows, work))
        return np.where(leaf >= 0, leaf, owner_path)
