"""Wait until the program imports PyTorch. Importing it earlier would precede the program's setup."""

from __future__ import annotations

import os
import sys

from . import flags, places
from .responder import RESPONDER

TYPE_CHECKING = False  # as typing's, which takes milliseconds to import
if TYPE_CHECKING:
    from typing import Any


class TorchFinder:
    """Lets the other finders find `torch`, and attaches the recorder once it has loaded."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec: Any = None if name in sys.modules else find_spec(name)
        finally:
            self._searching = False
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return None
        execute = spec.loader.exec_module

        def execute_and_attach(module: Any) -> None:
            execute(module)
            if module.__name__ == "torch" and self in sys.meta_path:  # a loader may be shared
                sys.meta_path.remove(self)
                _attach(module)

        spec.loader.exec_module = execute_and_attach
        return spec


def _attach(torch: Any) -> None:
    try:
        from .hooks import attach
        from .protocol import Settings

        settings = Settings.load(flags.CONTROL)
    except (ImportError, OSError):
        return  # the program has outlived tracegraph, which removed the control directory
    flags.set_flag(flags.TORCH_IMPORTED)
    RESPONDER.watch()
    attach(torch, settings)


def install() -> None:
    flags.set_flag(flags.PYTHON_STARTED)
    for place in places.in_environment():
        places.announce(place, os.getpid())
    if not flags.is_set(flags.KEEP_RUNNING):
        RESPONDER.install()
    if "torch" in sys.modules:  # a .pth file imported it
        _attach(sys.modules["torch"])
    else:
        sys.meta_path.insert(0, TorchFinder())
