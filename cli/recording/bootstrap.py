"""Copied onto the program's PYTHONPATH as `sitecustomize`, which Python imports as it starts.

Every Python under the program runs this file, so its syntax suits any version.
"""

import os
import sys


def _run_shadowed_sitecustomize():
    # type: () -> None
    """Import the `sitecustomize` that Python would have found without this one."""
    here = os.path.dirname(os.path.abspath(__file__))
    ours = [(place, path) for place, path in enumerate(sys.path) if os.path.abspath(path) == here]
    for _, path in ours:
        sys.path.remove(path)
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        # The import that is running this file expects to find a module of that name.
        sys.modules.setdefault("sitecustomize", this)
        for place, path in ours:
            sys.path.insert(place, path)


if __name__ == "sitecustomize":
    try:
        if sys.version_info >= (3, 8):  # noqa: UP036
            __import__("_tracegraph_agent.startup").startup.install()
    finally:
        _run_shadowed_sitecustomize()
