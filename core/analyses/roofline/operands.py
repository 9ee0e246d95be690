"""An op's recorded inputs, checked as they are read, and what a formula makes of them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, TypeVar

from tracegraph.core.base.arrays import INT_MAX
from tracegraph.core.semantics.dtypes import DType, dtype_of
from tracegraph.core.semantics.serving import Batch

Dims = tuple[int, ...]
T = TypeVar("T")

MAX_RANK = 64
# Stands in for a type that the trace does not give. Its size keeps it out of every sum.
UNTYPED = DType("", 0)
_LITERALS = {"True": 1, "False": 0, "true": 1, "false": 0}
_INTEGER = re.compile(r"(-?[0-9]{1,19})(\.0*)?")


class MalformedError(Exception):
    """The recorded inputs cannot be those of this op."""


class UnrecordedError(Exception):
    """The trace lacks something that the formula needs."""


def require(condition: object) -> None:
    if not condition:
        raise MalformedError


def recorded(value: T | None) -> T:
    if value is None:
        raise UnrecordedError
    return value


class Tensor(NamedTuple):
    dims: Dims
    dtype: DType
    stored: int  # fewer than `elements` where the tensor is an expanded view

    @property
    def elements(self) -> int:
        return prod(self.dims)

    @property
    def bytes(self) -> int:
        return self.stored * self.dtype.size_bytes

    def bytes_of(self, elements: int) -> int:
        """The size of a result of this tensor's type."""
        return elements * self.dtype.size_bytes


@dataclass(frozen=True)
class Cost:
    """One call's arithmetic, and the least traffic it needs: each input and output once."""

    flops: int
    bytes: int
    operands: Sequence[Tensor]  # those that describe the call. The first gives its precision.
    approximate: bool = False
    list_elements: int = 0  # moved from tensor lists, whose element type is never recorded


def total_bytes(*tensors: Tensor | None) -> int:
    return sum(tensor.bytes for tensor in tensors if tensor is not None)


def broadcast(shapes: Iterable[Dims]) -> Dims:
    result: list[int] = []
    for dims in shapes:
        result += [1] * (len(dims) - len(result))
        for axis, size in enumerate(reversed(dims)):
            require(size == 1 or result[axis] in (1, size))
            result[axis] = result[axis] if size == 1 else size
    return tuple(reversed(result))


def _dims(value: Any) -> Dims:
    require(isinstance(value, list) and len(value) <= MAX_RANK)
    require(all(type(size) is int and size >= 0 for size in value) and prod(value) <= INT_MAX)
    return tuple(value)


def _integer(value: Any) -> int | None:
    text = str(value).strip()
    return int(match[1]) if (match := _INTEGER.fullmatch(text)) else _LITERALS.get(text)


def _at(values: Any, index: int | None) -> Any:
    known = isinstance(values, list) and index is not None and index < len(values)
    return values[index] if known else None


class Around(NamedTuple):
    """What a server's op needs beside its own inputs. None where it is not known."""

    batch: Batch | None = None
    cache_size_bytes: int | None = None  # of one element of the key-value cache
    top_k: int | None = None  # experts for each token
    weight_bits: int | None = None
    expert_width: int | None = None


NOTHING_AROUND = Around()


@dataclass(frozen=True)
class Inputs:
    """The four shape args of one op, each a list with an entry per argument of its schema."""

    name: str
    dims: Any
    types: Any = None
    strides: Any = None
    values: Any = None
    around: Around = NOTHING_AROUND

    def __len__(self) -> int:
        return len(self.dims)

    def optional(self, index: int | None) -> Tensor | None:
        """The tensor at this position, if there is one."""
        dims, dtype = _at(self.dims, index), dtype_of(_at(self.types, index))
        if dims is None or (not dims and dtype is None) or _at(self.types, index) == "TensorList":
            return None
        dims, strides = _dims(dims), _at(self.strides, index)
        stored = prod(dims)
        if stored and isinstance(strides, list) and len(strides) == len(dims):
            stored = prod(size for size, stride in zip(dims, strides, strict=True) if stride != 0)
        return Tensor(dims, dtype or UNTYPED, stored)

    def tensor(self, index: int) -> Tensor:
        require(index < len(self))
        return recorded(self.optional(index))

    def tensors(self, stop: int | None = None) -> list[Tensor]:
        """The tensors among the first `stop` arguments: at least one."""
        tensors = [t for i in range(len(self))[:stop] if (t := self.optional(i)) is not None]
        if not tensors:
            raise UnrecordedError
        return tensors

    def tensor_list(self, index: int) -> list[Tensor]:
        """Empty for another kind of argument, and for a list too long for the profiler."""
        listed = _at(self.dims, index)
        if _at(self.types, index) != "TensorList" or not listed:
            return []
        require(isinstance(listed, list))
        return [Tensor(dims, UNTYPED, prod(dims)) for dims in map(_dims, listed)]

    def integer(self, index: int | None) -> int | None:
        """A whole number or a flag. None where it was not recorded, or is something else."""
        return _integer(_at(self.values, index))

    def integers(self, index: int | None) -> Dims | None:
        """A list such as "[2, 2]" or "[True, False]". The text is split, never evaluated."""
        value = _at(self.values, index)
        if value is None or value == "":
            return None
        parts = value if isinstance(value, list) else str(value).strip("[]() ").split(",")
        numbers = [_integer(part) for part in parts if part != ""]
        require(None not in numbers and len(numbers) <= MAX_RANK)
        return tuple(number for number in numbers if number is not None)

    def per_axis(self, index: int | None, axes: int, default: int | None = None) -> Dims:
        """A stride, padding or the like, where one number may stand for all axes."""
        numbers = (default,) if index is None and default is not None else self.integers(index)
        if not numbers:
            raise UnrecordedError
        require(len(numbers) in (1, axes) and min(numbers) >= 0)
        return numbers * (axes // len(numbers))
