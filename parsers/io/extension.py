"""Whether the optional C extension was built. This loads neither numpy nor a parser."""

import importlib
from functools import cache

MODULE = "tracegraph.parsers.chrome._scanner"


@cache
def extension_file() -> str | None:
    """None if it is absent, or was built for another machine."""
    try:
        return importlib.import_module(MODULE).__file__
    except ImportError:
        return None


def available_backends() -> tuple[str, ...]:
    """The JSON backends of this installation, fastest first."""
    return ("native", "orjson", "ijson") if extension_file() else ("orjson", "ijson")
