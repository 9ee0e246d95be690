"""Read a PyTorch execution trace, in schema 1.0.1 or a Chakra schema, one node at a time."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from math import prod
from typing import Any

from tracegraph.core.analyses.memory.execution import ExecutionNode, ExecutionTrace, TensorValue
from tracegraph.core.base.errors import LimitError, ReadError
from tracegraph.core.model.args import as_int
from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.parsers.chrome import repair
from tracegraph.parsers.io.limits import MAX_EVENT_BYTES, MAX_UNPACKED_BYTES
from tracegraph.parsers.io.sources import Source, errors_of

RECORD = "Record one with torch.profiler.ExecutionTraceObserver."
NOT_ONE = f"this is not a PyTorch execution trace, which is JSON with a list of `nodes`. {RECORD}"
A_TIMELINE = "this is a timeline, not an execution trace. Are the two files the wrong way round?"
CUT_SHORT = (
    "the file is cut short. Call unregister_callback() on the observer before the program ends."
)
# No storage is this large, and sums of such sizes would overflow.
MAX_TENSOR_BYTES = 1 << 50

_SEPARATORS = re.compile(r"[\s,:]*")
# What follows a string decides where it ends, so that must be in view too.
_LOOKAHEAD = 256


class _Text:
    """A window that moves over the file's text."""

    def __init__(self, blocks: Iterator[bytes], diagnostics: Diagnostics) -> None:
        self._blocks, self._diagnostics = blocks, diagnostics
        self._decode = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode
        self._text, self._at = "", 0

    def _grow(self) -> bool:
        block = next(self._blocks, None)
        if block is not None:
            self._text, self._at = self._text[self._at :] + self._decode(block), 0
        return block is not None

    def peek(self) -> str:
        """The next character that is no separator. Empty at the end."""
        while True:
            if skipped := _SEPARATORS.match(self._text, self._at):
                self._at = skipped.end()
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def take(self, char: str) -> bool:
        is_next = self.peek() == char
        self._at += is_next
        return is_next

    def key(self) -> str:
        while len(self._text) - self._at < _LOOKAHEAD and self._grow():
            pass
        match = re.compile(r'"([^"]*)"\s*:').match(self._text, self._at)
        if match is None:
            raise ReadError(NOT_ONE if ":" in self._text[self._at :] else CUT_SHORT)
        self._at = match.end()
        return match[1]

    def value(self) -> Any:
        while self.peek():
            try:
                value, end, repairs = repair.read_value(self._text, self._at, False)
            except repair.IncompleteError:
                if len(self._text) - self._at > MAX_EVENT_BYTES:
                    raise LimitError("one of its values never ends: it is damaged.") from None
                if not self._grow():
                    break
            except repair.BeyondRepairError:
                raise ReadError("its JSON is damaged beyond repair. Record it again.") from None
            else:
                if len(self._text) - end > _LOOKAHEAD or not self._grow():
                    self._at = end
                    for code, _ in repairs:
                        self._diagnostics.add(code)
                    return value
        raise ReadError(CUT_SHORT)


@lru_cache(maxsize=4096)
def _written_arguments(schema: str) -> frozenset[int]:
    """The positions of the arguments that a schema marks as changed in place: Tensor(a!)."""
    arguments = re.sub(
        r"\([^()]*!\S*[^()]*?\)", "!", schema.partition("(")[2].rpartition(") ->")[0]
    )
    arguments = re.sub(r'\([^()]*\)|\[[^\[\]]*\]|"[^"]*"', "", arguments)
    listed = [argument for argument in arguments.split(",") if argument.strip() != "*"]
    return frozenset(index for index, argument in enumerate(listed) if "!" in argument)


def _integers(value: Any) -> list[int] | None:
    numbers = [as_int(item) for item in value] if isinstance(value, list) else [None]
    return None if None in numbers else [number or 0 for number in numbers]


def _is_tensor(value: Any) -> bool:
    """[tensor id, storage id, offset, element count, element size, device]"""
    return (
        isinstance(value, list)
        and len(value) == 6
        and isinstance(value[5], str)
        and as_int(value[5]) is None
        and not isinstance(value[0], list)
    )


def _item(values: Any, index: int) -> Any:
    return values[index] if isinstance(values, list) and index < len(values) else None


def _tensors(value: Any, kind: Any, shape: Any, stride: Any, written: bool) -> list[TensorValue]:
    """The tensors in one argument, which may be a list of them."""
    if not isinstance(value, list) or (isinstance(kind, str) and "Tensor" not in kind):
        return []
    if not _is_tensor(value):
        return [
            tensor
            for index, item in enumerate(value)
            if _is_tensor(item)
            for tensor in _tensors(item, None, _item(shape, index), _item(stride, index), written)
        ]
    numbers = _integers(value[:5])
    if numbers is None:
        raise ValueError("a tensor has a field that is not a whole number")
    _, storage, offset, count, item_bytes = numbers
    sizes, steps = _integers(shape), _integers(stride)
    # An expanded view has more elements than its storage, and a sliced one fewer.
    if count and sizes and steps and len(sizes) == len(steps) and prod(sizes) == count:
        count = 1 + sum((size - 1) * abs(step) for size, step in zip(sizes, steps, strict=True))
    size = (offset + count) * item_bytes
    if not 0 <= size <= MAX_TENSOR_BYTES:
        raise ValueError(f"a tensor has {size} bytes")
    return [TensorValue(storage, size, value[5], written)] if storage and count else []


def _arguments(record: dict[str, Any], side: str) -> list[tuple[Any, Any, Any, Any]]:
    """The value, type, shape and strides of each input or output."""
    values = record.get(f"{side}s")
    if isinstance(values, dict):
        values, *rest = (values.get(key) for key in ("values", "types", "shapes", "strides"))
    else:
        rest = [record.get(f"{side}_{key}") for key in ("types", "shapes", "strides")]
    if not isinstance(values, list):
        raise ValueError(f"it has no {side}s")
    kinds, shapes, strides = rest
    return [(v, _item(kinds, i), _item(shapes, i), _item(strides, i)) for i, v in enumerate(values)]


def _node(record: Any) -> ExecutionNode | None:
    """None for the nodes that stand for the process and its threads."""
    if not isinstance(record, dict) or not isinstance(record.get("name"), str):
        raise ValueError("it has no name")
    attributes = record.get("attrs")
    fields = record | {
        str(entry.get("name")): entry.get("value")
        for entry in (attributes if isinstance(attributes, list) else ())
        if isinstance(entry, dict)
    }
    record_id = as_int(fields.get("rf_id"))
    if record_id is None:
        raise ValueError("it has no rf_id, which joins it to the timeline")
    if record_id <= 0:
        return None
    written = _written_arguments(str(fields.get("op_schema") or ""))
    inputs, outputs = _arguments(record, "input"), _arguments(record, "output")
    shape = _integers(inputs[0][2]) if inputs and _is_tensor(inputs[0][0]) else None
    return ExecutionNode(
        record_id,
        record["name"],
        tuple(t for i, each in enumerate(inputs) for t in _tensors(*each, i in written)),
        tuple(t for each in outputs for t in _tensors(*each, False)),
        None if shape is None else tuple(shape),
    )


def _nodes(text: _Text) -> list[ExecutionNode]:
    # A node that is left out would be an access that the plan does not know of.
    nodes, position = [], 0
    while not text.take("]"):
        position += 1
        try:
            node = _node(text.value())
        except ValueError as error:
            raise ReadError(f"node {position:,} is damaged: {error}. {RECORD}") from None
        if node is not None:
            nodes.append(node)
    return nodes


def _document(text: _Text) -> tuple[int | None, list[ExecutionNode]]:
    if not text.take("{"):
        raise ReadError(NOT_ONE if text.peek() else f"the file is empty. {RECORD}")
    pid, nodes = None, None
    while not text.take("}"):
        key = text.key()
        if key == "traceEvents":
            raise ReadError(A_TIMELINE)
        if key == "nodes" and text.take("["):
            nodes = _nodes(text)
        elif key == "pid":
            pid = as_int(text.value())
        else:
            text.value()
    if nodes is None:
        raise ReadError(NOT_ONE)
    if not nodes:
        raise ReadError("it holds no ops. Was the observer started?")
    if text.peek() == "{":
        raise ReadError("it holds several execution traces. Give one.")
    return pid, nodes


def load_execution_trace(
    path: str | os.PathLike[str], *, max_unpacked_bytes: int = MAX_UNPACKED_BYTES
) -> ExecutionTrace:
    """The execution trace at `path`, packed or not, for `memory(execution_trace=...)`."""
    name, diagnostics = os.fspath(path), Diagnostics()
    with (
        errors_of(name),
        closing(Source.of_file(name).blocks(diagnostics, max_unpacked_bytes)) as blocks,
    ):
        text = _Text(blocks, diagnostics)
        pid, nodes = _document(text)
        diagnostics.add("trailing_garbage", bool(text.peek()))
    return ExecutionTrace(name, pid, tuple(nodes), diagnostics.warnings())
