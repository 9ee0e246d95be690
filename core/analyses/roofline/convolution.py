"""Formulas for convolutions, counted as the direct algorithm would do them."""

from math import prod
from typing import NamedTuple

from tracegraph.core.analyses.roofline.operands import Cost, Inputs, Tensor, require, total_bytes


class Layout(NamedTuple):
    """Where an op's schema has each argument. The input and the weight come first."""

    bias: int | None
    stride: int
    padding: int
    dilation: int | None
    output_padding: int | None = None
    transposed: int | None = None  # without this flag, an output padding means transposed


def _multiply_adds(sliding: int, weight: Tensor) -> int:
    """`sliding` counts the elements on the side whose channels are the weight's first axis.

    The second axis is already divided by the groups.
    """
    return 2 * sliding * prod(weight.dims[1:])


def forward(inputs: Inputs, at: Layout) -> Cost:
    data, weight, bias = inputs.tensor(0), inputs.tensor(1), inputs.optional(at.bias)
    axes = len(weight.dims) - 2
    require(axes > 0 and len(data.dims) - axes in (1, 2) and min(weight.dims) > 0)
    batch, channels = prod(data.dims[: -axes - 1]), data.dims[-axes - 1]
    stride, padding = inputs.per_axis(at.stride, axes), inputs.per_axis(at.padding, axes)
    dilation = inputs.per_axis(at.dilation, axes, default=1)
    require(min(stride + dilation) > 0)
    reach = [d * (k - 1) + 1 for d, k in zip(dilation, weight.dims[2:], strict=True)]
    geometry = list(zip(data.dims[-axes:], stride, padding, reach, strict=True))
    transposed = at.output_padding if at.transposed is None else inputs.integer(at.transposed)
    if transposed:
        require(channels == weight.dims[0])
        extra = inputs.per_axis(at.output_padding, axes)
        sizes = [
            (n - 1) * s - 2 * p + r + e for (n, s, p, r), e in zip(geometry, extra, strict=True)
        ]
        # Every schema has the groups right after the dilation or the output padding.
        groups = inputs.integer(max(at.output_padding or 0, at.dilation or 0) + 1) or 1
        require(groups > 0)
        out = batch * weight.dims[1] * groups * prod(sizes)
    else:
        require(channels % weight.dims[1] == 0)
        sizes = [(n + 2 * p - r) // s + 1 for n, s, p, r in geometry]
        out = batch * weight.dims[0] * prod(sizes)
    require(min(sizes) > 0)
    flops = _multiply_adds(data.elements if transposed else out, weight) + (out if bias else 0)
    return Cost(flops, total_bytes(data, weight, bias) + data.bytes_of(out), (data, weight))


def backward(inputs: Inputs, gradient: int, data: int, mask: int, transposed: int | None) -> Cost:
    """Each of the input and weight gradients that `output_mask` asks for costs one forward."""
    upstream, source, weight = inputs.tensor(gradient), inputs.tensor(data), inputs.tensor(2)
    require(len(upstream.dims) == len(source.dims) == len(weight.dims) > 2)
    flag = inputs.integer(transposed)
    is_transposed = upstream.dims[1] != weight.dims[0] if flag is None else flag
    sliding = source if is_transposed else upstream
    require(sliding.dims[1] == weight.dims[0])
    asked = inputs.integers(mask)
    for_input, for_weight, for_bias, *_ = (*map(bool, asked or (1, 1)), False, False)
    flops = (for_input + for_weight) * _multiply_adds(sliding.elements, weight)
    # Either gradient reads one of the input and the weight, and writes the other's like.
    moved = upstream.bytes + (for_input + for_weight) * total_bytes(source, weight)
    if for_bias:
        flops, moved = flops + upstream.elements, moved + weight.bytes_of(upstream.dims[1])
    return Cost(flops, moved, (source, weight), not asked)
