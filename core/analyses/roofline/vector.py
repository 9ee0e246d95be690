"""Formulas for the ops that are not matrix products.

Their FLOPs are nominal (an exp counts as one). Their bytes decide how fast they can be.
"""

from math import prod

from tracegraph.core.analyses.roofline.operands import (
    Cost,
    Inputs,
    Tensor,
    UnrecordedError,
    broadcast,
    recorded,
    require,
    total_bytes,
)
from tracegraph.core.semantics.kernels import fused_op_count

INDEX_BYTES = 8


def _promoted(tensors: list[Tensor]) -> Tensor:
    """The operand whose type the result takes. A tensor without axes does not widen it."""
    return max(tensors, key=lambda t: ("f" in t.dtype.precision, bool(t.dims), t.dtype.size_bytes))


def elementwise(
    inputs: Inputs, arity: int, flops: int = 1, out_size: int | None = None, mask: int = 0
) -> Cost:
    """Tensors after the first `arity` arguments are `out=`. `mask` is a second output's size."""
    tensors = inputs.tensors(arity)
    out = prod(broadcast(tensor.dims for tensor in tensors))
    in_place = inputs.name.endswith("_") and not inputs.name.endswith("__")
    typed = tensors[0] if in_place else _promoted(tensors)
    written = out * out_size if out_size and not in_place else typed.bytes_of(out)
    shown = [typed, *(tensor for tensor in tensors if tensor is not typed and tensor.dims)]
    return Cost(flops * out, total_bytes(*tensors) + written + mask * out, shown)


def copy(inputs: Inputs) -> Cost:
    target = inputs.tensor(0)
    return Cost(0, total_bytes(target, inputs.optional(1)), (target,))


def fill(inputs: Inputs) -> Cost:
    return Cost(0, inputs.tensor(0).bytes, (inputs.tensor(0),))


def passes(inputs: Inputs, flops: int, times: int, data: int = 0) -> Cost:
    """An op that does `flops` per element, and reads or writes its input's like `times` times."""
    tensor = inputs.tensor(data)
    return Cost(flops * tensor.elements, times * tensor.bytes_of(tensor.elements), (tensor,))


def softmax(inputs: Inputs) -> Cost:
    """Maximum, subtract, exp, sum and divide. With half_to_float the output is fp32."""
    data = inputs.tensor(0)
    widened = inputs.name.startswith("aten::_") and inputs.integer(2) == 1
    written = 4 * data.elements if widened else data.bytes_of(data.elements)
    return Cost(5 * data.elements, data.bytes + written, (data,))


def norm(inputs: Inputs, flops: int, times: int, training: int | None = None) -> Cost:
    """`times` tensors of the input's size, and the smaller ones: weights and statistics."""
    data = inputs.tensor(0)
    small = [tensor for tensor in inputs.tensors() if tensor.elements < data.elements]
    if inputs.integer(training) == 0:
        flops = 2  # stored statistics leave a scale and a shift
    moved = times * data.bytes_of(data.elements) + total_bytes(*small)
    return Cost(flops * data.elements, moved, (data,))


def reduction(inputs: Inputs, axes: int | None = 1, flops: int = 1) -> Cost:
    data = inputs.tensor(0)
    if inputs.name in ("aten::max", "aten::min") and len(inputs) == 2 and inputs.optional(1):
        return elementwise(inputs, 2)
    rank = len(data.dims)
    # One schema has a dtype where another has the axes, so the count of arguments tells.
    named = inputs.integers(axes) if len(inputs) > 2 and rank else None
    require(all(-rank <= axis < rank for axis in named or ()))
    reduced = {axis % rank for axis in named} if named else range(rank)
    out = prod(size for axis, size in enumerate(data.dims) if axis not in reduced)
    return Cost(flops * data.elements, data.bytes + data.bytes_of(out), (data,))


def loss(inputs: Inputs, flops: int) -> Cost:
    data, target = inputs.tensor(0), inputs.tensor(1)
    return Cost(flops * data.elements, total_bytes(data, target), (data,))


def pool(inputs: Inputs, axes: int, dilation: int | None, ceil: int, indices: bool) -> Cost:
    data, kernel = inputs.tensor(0), inputs.per_axis(1, axes)
    stride = inputs.per_axis(2, axes) if inputs.integers(2) else kernel
    steps = (kernel, stride, inputs.per_axis(3, axes), inputs.per_axis(dilation, axes, default=1))
    require(len(data.dims) > axes and min(stride) > 0)
    sizes = [
        (n + 2 * p - d * (k - 1) - 1 + (s - 1 if inputs.integer(ceil) else 0)) // s + 1
        for n, k, s, p, d in zip(data.dims[-axes:], *steps, strict=True)
    ]
    require(min(sizes) > 0)
    out = prod(data.dims[:-axes]) * prod(sizes)
    written = data.bytes_of(out) + (INDEX_BYTES * out if indices else 0)
    return Cost(out * prod(kernel), data.bytes + written, (data,))


def pool_backward(inputs: Inputs) -> Cost:
    """The input gives only the gradient's size: it is written, not read."""
    return Cost(inputs.tensor(0).elements, total_bytes(*inputs.tensors()), (inputs.tensor(1),))


def _looked_up(table: Tensor, index: Tensor, out: int) -> Cost:
    """Only the entries that are asked for are read."""
    return Cost(0, index.bytes + table.bytes_of(min(out, table.stored) + out), (table, index))


def embedding(inputs: Inputs) -> Cost:
    table, index = inputs.tensor(0), inputs.tensor(1)
    return _looked_up(table, index, index.elements * prod(table.dims[1:]))


def embedding_bag(inputs: Inputs) -> Cost:
    table, index, offsets = (inputs.tensor(position) for position in range(3))
    width = prod(table.dims[1:])
    rows = min(index.elements * width, table.stored) + offsets.elements * width
    moved = total_bytes(index, offsets) + table.bytes_of(rows)
    return Cost(index.elements * width, moved, (table, index))


def embedding_backward(inputs: Inputs) -> Cost:
    gradient, index, rows = inputs.tensor(0), inputs.tensor(1), recorded(inputs.integer(2))
    require(gradient.dims and rows >= 0)
    moved = total_bytes(gradient, index) + gradient.bytes_of(rows * gradient.dims[-1])
    return Cost(gradient.elements, moved, (gradient,))


def index_select(inputs: Inputs) -> Cost:
    table, index, axis = inputs.tensor(0), inputs.tensor(2), recorded(inputs.integer(1))
    dims = table.dims or (1,)
    require(-len(dims) <= axis < len(dims))
    return _looked_up(table, index, index.elements * table.elements // max(dims[axis], 1))


def gather(inputs: Inputs) -> Cost:
    return _looked_up(inputs.tensor(0), inputs.tensor(2), inputs.tensor(2).elements)


def scatter(inputs: Inputs, flops: int) -> Cost:
    """The source is read and its places written. An accumulation reads those places too."""
    target, index, source = inputs.tensor(0), inputs.tensor(2), inputs.optional(3)
    count = source.elements if source and "index" in inputs.name else index.elements
    moved = index.bytes + target.bytes_of(count + (1 + flops) * min(count, target.elements))
    copied = 0 if inputs.name.endswith("_") else 2 * target.bytes
    return Cost(flops * count, moved + copied, (target, index))


def listed(inputs: Inputs, flops: int, times: int | None = None, writes: int = 1) -> Cost:
    """An op over tensor lists. By default it reads each list and writes one."""
    first = inputs.tensor_list(0)
    if not first:
        raise UnrecordedError
    elements = sum(tensor.elements for tensor in first)
    if times is None:
        times = sum(bool(inputs.tensor_list(index)) for index in range(len(inputs))) + writes
    return Cost(flops * elements, 0, first, list_elements=times * elements)


def fused(inputs: Inputs) -> Cost:
    """An Inductor kernel: each tensor argument once, and a FLOP per op in its name."""
    tensors = sorted(inputs.tensors(), key=lambda tensor: -tensor.elements)
    flops = fused_op_count(inputs.name) * tensors[0].elements
    return Cost(flops, total_bytes(*tensors), tensors[:1], True)
