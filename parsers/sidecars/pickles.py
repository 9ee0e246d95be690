"""Load an untrusted pickle as plain data. No class or function is ever looked up.

That stops code from running, but five bytes can still ask the unpickler for gigabytes, and a
tuple as a key can keep it hashing for years. `parsers.run.isolation` caps both.
"""

import contextlib
import io
import pickle
import pickletools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from tracegraph.core.base.errors import LimitError, NotATraceError, ReadError
from tracegraph.core.base.units import format_bytes
from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.parsers.io import sniff
from tracegraph.parsers.io.sources import Source
from tracegraph.parsers.io.stream import ByteStream

MAX_BYTES = 2 << 30
MAX_NESTING = 32
_READ_BYTES = 64 << 10
# torch.save's older format opens with a pickle of this number.
_CHECKPOINT_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_CHECKPOINT_MODULES = ("torch", "collections", "numpy")
_NEVER_LOADED = "Only plain data is read from a pickle, and nothing in it was run."
CHECKPOINT = "this pickle is a checkpoint, not a memory snapshot or a flight-recorder dump."
DAMAGED = "this pickle is cut or damaged, so none of it can be read. Write or copy it again."


class Input(io.RawIOBase):
    """A source's unpacked bytes as a file. `on_read` hears of each block before it is used."""

    def __init__(self, source: Source, limit: int, on_read: Callable[[int], None]) -> None:
        self.diagnostics, self.size_bytes = Diagnostics(), 0
        self._stream = ByteStream(self._counted(source.blocks(self.diagnostics, limit), on_read))
        self.head = self._stream.peek(sniff.HEAD_BYTES)

    def _counted(self, blocks: Iterator[bytes], on_read: Callable[[int], None]) -> Iterator[bytes]:
        for block in blocks:
            self.size_bytes += len(block)
            if self.size_bytes > MAX_BYTES:
                raise LimitError(
                    f"it unpacks to more than {format_bytes(MAX_BYTES)}, the limit for this "
                    "format. Record fewer entries."
                )
            on_read(len(block))
            yield block

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), _READ_BYTES))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._stream.read(MAX_BYTES + 1)


def _names_code(module: str, name: str) -> NotATraceError:
    named = f"{module[:60]}.{name[:60]}"
    if module.partition(".")[0] in _CHECKPOINT_MODULES:
        return NotATraceError(f"{CHECKPOINT} It names {named}. {_NEVER_LOADED}")
    return NotATraceError(f"this pickle names the class or function {named}. {_NEVER_LOADED}")


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _names_code(module, name)

    def persistent_load(self, _: object) -> NoReturn:
        raise ReadError(DAMAGED)


def foreign(head: bytes, wanted: str) -> ReadError:
    """The error for a pickle that lacks the keys of what is `wanted`, from its opcodes alone."""
    if _CHECKPOINT_MAGIC in head[:32]:
        return NotATraceError(f"{CHECKPOINT} {_NEVER_LOADED}")
    texts = ["", ""]
    try:
        for opcode, argument, _ in pickletools.genops(head):
            if opcode.name in ("GLOBAL", "INST"):
                return _names_code(*str(argument).partition(" ")[::2])
            if opcode.name == "STACK_GLOBAL":
                return _names_code(*texts[-2:])
            if isinstance(argument, str):
                texts.append(argument)
    except (ValueError, OverflowError, MemoryError):
        if len(head) < 1 << 10:
            return ReadError(DAMAGED)
    return NotATraceError(f"this pickle is not {wanted}: it lacks the keys of one.")


def load(file: Input) -> Any:
    reader = io.BufferedReader(file, _READ_BYTES)
    try:
        value = _PlainUnpickler(reader).load()
    except (ReadError, MemoryError):
        raise
    except Exception:  # the unpickler raises a dozen unrelated types for damage
        raise ReadError(DAMAGED) from None
    # Read to the end, where a packed file has its checksum.
    if sum(len(rest.strip(b"\0\r\n")) for rest in iter(lambda: reader.read(_READ_BYTES), b"")):
        file.diagnostics.add("trailing_garbage")
    if any(warning.data_lost for warning in file.diagnostics.warnings()):
        raise ReadError(DAMAGED)
    return value


def require_shallow(value: object) -> None:
    """For the parts of a file whose shape no reader checks."""
    level = [value]
    for _ in range(MAX_NESTING):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}
        if not containers:
            return
        level = [
            child
            for item in containers.values()
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise LimitError(f"its data holds itself, or is nested more than {MAX_NESTING} deep.")


def require_distinct(record_count: int, file: Input) -> None:
    """A pickle can repeat a list by reference, and so claim far more records than it stores."""
    if record_count > file.size_bytes:
        raise LimitError(f"it claims {record_count:,} records, which is more than it has bytes.")


@contextlib.contextmanager
def expecting(what: str) -> Iterator[None]:
    """Readers take a file's shape on trust, for speed. Any other shape ends here."""
    try:
        yield
    except KeyError as error:
        raise ReadError(f"this {what} is damaged: a record lacks the key {error}.") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError):
        raise ReadError(f"this {what} is damaged: a value has the wrong type or range.") from None
