"""Formulas for an inference server's ops: paged attention, experts and quantised products."""

from math import prod
from typing import NamedTuple

from tracegraph.core.analyses.roofline.operands import (
    Cost,
    Inputs,
    Tensor,
    UnrecordedError,
    recorded,
    require,
    total_bytes,
)
from tracegraph.core.semantics.dtypes import DType

BF16, FP8, FP4 = DType("bf16", 2), DType("fp8", 1), DType("fp4", 1)
# Block formats of 4 bits keep a scale byte for so many values.
VALUES_PER_SCALE = 32


class Paged(NamedTuple):
    """Where an op has its operands."""

    query: int = 0
    key: int = 1
    value: int | None = 2
    head_axis: int = -2  # of the key
    key_is_cache: bool = True  # else it holds the new tokens alone, and hides the cache's type
    window: int | None = None
    tells_window: bool = True  # else its layers may have a window that it does not record


def paged_attention(inputs: Inputs, at: Paged) -> Cost:
    """The cache's size says nothing. How much of it is read comes from the step's name."""
    query, key, around = inputs.tensor(at.query), inputs.tensor(at.key), inputs.around
    require(len(query.dims) == 3 and len(key.dims) >= 3)
    batch = recorded(around.batch)
    context, generation = recorded(batch.lengths)
    _, heads, width = query.dims
    key_heads = key.dims[at.head_axis]
    value = inputs.optional(at.value)
    widths = width + (value.dims[-1] if value and value.dims else width)
    require(key_heads and heads % key_heads == 0)
    twice_pairs = 2 * context.q_k - context.q_q + 2 * generation.q_k
    keys, tokens = context.k + generation.k, context.q + generation.q
    window = max(inputs.integer(at.window) or 0, 0)
    if window and batch.request_count:
        keys = min(keys, context.q + batch.request_count * window)
        twice_pairs = min(twice_pairs, 2 * tokens * window)
    cache_size = key.dtype.size_bytes if at.key_is_cache else around.cache_size_bytes
    moved = tokens * heads * widths * query.dtype.size_bytes
    moved += keys * key_heads * widths * (cache_size or key.dtype.size_bytes)
    shown = key._replace(dims=(keys, key_heads, width))
    unsure = bool(window) or not at.tells_window or not cache_size
    return Cost(heads * widths * twice_pairs, moved, (query, shown), unsure)


def _experts(
    data: Tensor,
    experts: int,
    chosen: int,
    widths: tuple[int, int],
    weights: list[tuple[int, int]],
    weight_size: float,
    dtype: DType | None = None,
) -> Cost:
    """Routing is taken to be uniform.

    `widths` are the model's and an expert's. `weights` has each product's input and output width.
    """
    tokens = data.dims[0]
    require(0 < chosen <= experts)
    read = experts * (1 - (1 - chosen / experts) ** tokens)
    values = sum(inner * outer for inner, outer in weights)
    size = data.dtype.size_bytes
    # Each product has the model's rows on one side, and a row for each chosen expert on the other.
    activations = len(weights) * tokens * (widths[0] + chosen * widths[1]) * size
    shown = Tensor((experts, *weights[0]), data.dtype, 0)
    return Cost(
        2 * tokens * chosen * values,
        round(read * values * weight_size) + activations,
        (data._replace(dtype=dtype or data.dtype), shown),
        approximate=True,
    )


def _products(data: Tensor, up: Tensor, down: Tensor, chosen: int | None, stages: slice) -> Cost:
    """`stages` picks from an expert's two products: the one with `up`, and the one with `down`."""
    require(len(up.dims) == len(down.dims) == 3)
    (experts, up_width, packed), (_, hidden, down_width) = up.dims, down.dims
    require(packed and hidden and hidden % packed == 0)
    packing = hidden // packed  # the values in one element of a weight
    width, size = down_width * packing, up.dtype.size_bytes / packing
    weights = [(hidden, up_width), (width, hidden)][stages]
    # With FP8 weights the activations are quantised too. Other weights are widened.
    dtype = FP8 if up.dtype.precision == "fp8" else data.dtype
    return _experts(data, experts, recorded(chosen), (hidden, width), weights, size, dtype)


def fused_experts(inputs: Inputs, data: int = 0, top_k: int | None = None) -> Cost:
    """The two weights follow the data. Then come the routing weights, unless `top_k` is a scalar."""
    tokens, up, down = (inputs.tensor(data + offset) for offset in range(3))
    require(len(tokens.dims) == 2 and (top_k or data + 3 < len(inputs)))
    chosen = inputs.integer(top_k)
    if not top_k and (routing := inputs.optional(data + 3)):
        chosen = routing.dims[-1] if routing.dims else 0
    return _products(tokens, up, down, chosen, slice(0, 2))


def expert_stage(inputs: Inputs, is_up: bool) -> Cost:
    """One of the two products. Their intermediate is [tokens, experts a token, width]."""
    data, up, down = (inputs.tensor(index) for index in range(3))
    middle = inputs.tensor(6) if is_up else data
    require(len(middle.dims) == 3 and data.dims)
    return _products(data, up, down, middle.dims[1], slice(0, 1) if is_up else slice(1, 2))


def expert_layer(inputs: Inputs) -> Cost:
    """vLLM's op records no weights, so the width comes from the user and the type from a kernel."""
    data, logits, around = inputs.tensor(0), inputs.tensor(1), inputs.around
    require(len(data.dims) == len(logits.dims) == 2)
    hidden, width = data.dims[1], recorded(around.expert_width)
    weights = [(hidden, 2 * width), (width, hidden)]
    size = (around.weight_bits or 8 * data.dtype.size_bytes) / 8
    return _experts(data, logits.dims[1], recorded(around.top_k), (hidden, width), weights, size)


def _scalars(inputs: Inputs, *indices: int) -> list[int]:
    values = [recorded(inputs.integer(index)) for index in indices]
    require(min(values) > 0)
    return values


def marlin_experts(inputs: Inputs) -> Cost:
    data, weight = inputs.tensor(0), inputs.tensor(2)
    chosen, m, n, k = _scalars(inputs, 14, 17, 18, 19)
    # These positions move between versions, so they must fit the tensors.
    require(data.dims == (m, k) and weight.dims and weight.dims[0])
    size = weight.bytes / (weight.dims[0] * n * k)
    return _experts(data, weight.dims[0], chosen, (k, n), [(k, n)], size)


def marlin(inputs: Inputs) -> Cost:
    """Only the weights are quantised, so it multiplies in the activations' type."""
    data, weight = inputs.tensor(0), inputs.tensor(2)
    m, n, k = _scalars(inputs, 10, 11, 12)
    require(data.elements == m * k)
    scales = [t for i in range(3, 10) if (t := inputs.optional(i)) and "f" in t.dtype.precision]
    moved = total_bytes(data, weight, *scales) + data.bytes_of(m * n)
    return Cost(2 * m * n * k, moved, (data, weight._replace(dims=(k, n))))


def scaled_into(inputs: Inputs, packing: int = 1) -> Cost:
    """The output comes first, then the operands, their scales and a bias."""
    out, left, right = (inputs.tensor(index) for index in range(3))
    require(len(out.dims) == len(left.dims) == 2 and out.dims[0] == left.dims[0])
    require(right.elements == left.dims[1] * out.dims[1])
    moved = total_bytes(*inputs.tensors(6))
    left = left._replace(dtype=FP4) if packing > 1 else left
    return Cost(2 * out.elements * left.dims[1] * packing, moved, (left, right))


def quantised(
    inputs: Inputs, left_packing: int = 1, right_packing: int = 1, scales: int = 2
) -> Cost:
    """[..., M, K] by [..., N, K] or its transpose, followed by the scales. It writes 16 bits."""
    left, right = inputs.tensor(0), inputs.tensor(1)
    require(len(left.dims) >= 2 and len(right.dims) >= 2)
    k = left.dims[-1] * left_packing
    n, inner = right.dims[-2:] if right.dims[-1] * right_packing == k else right.dims[:-3:-1]
    require(inner * right_packing == k)
    out = prod(left.dims[:-1]) * n
    scale_bytes = total_bytes(*(inputs.optional(2 + index) for index in range(scales)))
    if right_packing > 1 and not scales:
        left_values = 2 * left.elements if left_packing > 1 else 0
        scale_bytes = (right.elements * right_packing + left_values) // VALUES_PER_SCALE
    typed = left._replace(dtype=FP4) if left_packing > 1 else left
    return Cost(
        2 * out * k, total_bytes(left, right) + scale_bytes + out * BF16.size_bytes, (typed, right)
    )


def each_operand(
    inputs: Inputs, read: tuple[int, ...], rewritten: tuple[int, ...] = (), flops: int = 1
) -> Cost:
    """The `read` operands move once and the `rewritten` ones twice. Tables and caches are left out."""
    once, twice = ([t for i in at if (t := inputs.optional(i))] for at in (read, rewritten))
    if not once and not twice:
        raise UnrecordedError
    first = max([*twice, *once], key=lambda tensor: tensor.bytes)
    return Cost(flops * first.elements, total_bytes(*once, *twice, *twice), (first,))


def cache_write(inputs: Inputs) -> Cost:
    """The new keys and values are read, and written in the cache's type."""
    key, value, cache = (inputs.tensor(index) for index in range(3))
    moved = total_bytes(key, value) + cache.bytes_of(key.elements + value.elements)
    return Cost(0, moved, (key,))
