"""One dialect per producer of Chrome-format JSON. A producer's quirks end here."""

from tracegraph.parsers.dialects.ascend import Ascend
from tracegraph.parsers.dialects.chrome import Chrome
from tracegraph.parsers.dialects.kineto import Kineto
from tracegraph.parsers.dialects.minor import (
    Clang,
    LegacyAutograd,
    OnnxRuntime,
    Paddle,
    Proton,
    VizTracer,
)
from tracegraph.parsers.dialects.rocprof import Rocprof
from tracegraph.parsers.dialects.tensorflow import TensorFlow
from tracegraph.parsers.dialects.xla import Xla
from tracegraph.parsers.events import Events

# The first match wins. Several producers borrow Kineto's categories, so it comes late.
DIALECTS: tuple[type[Chrome], ...] = (
    TensorFlow,
    Ascend,
    Rocprof,
    Paddle,
    OnnxRuntime,
    LegacyAutograd,
    Proton,
    Kineto,
    Xla,
    VizTracer,
    Clang,
    Chrome,
)

# The producer is known only once the whole file is read, so every dialect's args are loaded.
DIALECT_ARGS = frozenset[str]().union(*(dialect.args for dialect in DIALECTS))


def dialect_of(events: Events) -> Chrome:
    return next(dialect for dialect in DIALECTS if dialect.matches(events))(events)
