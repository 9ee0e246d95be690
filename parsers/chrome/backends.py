"""The JSON backends. Each turns a batch of text into columns, and all give the same ones."""

from functools import partial
from typing import NamedTuple, Protocol

from tracegraph.core.model.args import ArgRequest
from tracegraph.parsers.chrome.decoding import Decoded, TextBatch, decode_batch
from tracegraph.parsers.chrome.libraries import with_ijson, with_orjson
from tracegraph.parsers.io.extension import available_backends


class Decode(Protocol):
    """It must be picklable, since workers run it."""

    def __call__(self, batch: TextBatch, request: ArgRequest) -> Decoded: ...


class Backend(NamedTuple):
    decode: Decode
    runs_in_threads: bool = False  # it releases the interpreter lock


def backend_named(name: str) -> Backend:
    """The name is "auto", or one of `available_backends()`."""
    name = available_backends()[0] if name == "auto" else name
    if name == "native":
        from tracegraph.parsers.chrome import native

        return Backend(native.decode_batch, runs_in_threads=True)
    return Backend(partial(decode_batch, with_ijson if name == "ijson" else with_orjson))
