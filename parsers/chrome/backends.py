"""The JSON backends. Each turns a batch of text into columns, and all give the same ones."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import orjson

from tracegraph.core.model.args import ArgRequest
from tracegraph.parsers.chrome.decoding import Decoded, TextBatch, decode_batch
from tracegraph.parsers.chrome.libraries import with_ijson
from tracegraph.parsers.io.extension import available_backends


class Backend(NamedTuple):
    decode: Callable[[TextBatch], Decoded]  # picklable, since workers run it
    runs_in_threads: bool = False  # it releases the interpreter lock


def backend_named(name: str, request: ArgRequest) -> Backend:
    """The name is "auto", or one of `available_backends()`."""
    name = available_backends()[0] if name == "auto" else name
    if name == "native":
        from tracegraph.parsers.chrome import native

        return Backend(partial(native.decode_batch, request=request), runs_in_threads=True)
    parse = with_ijson if name == "ijson" else orjson.loads
    return Backend(partial(decode_batch, parse, request=request))
