"""Formulas for fused attention: its matrix products, without the softmax between them."""

from math import prod
from typing import NamedTuple

from tracegraph.core.analyses.roofline.operands import (
    Cost,
    Inputs,
    Tensor,
    UnrecordedError,
    broadcast,
    require,
    total_bytes,
)

# The value of the efficient kernels' custom_mask_type that aligns the mask to the last key.
_FROM_BOTTOM_RIGHT = 2


class Layout(NamedTuple):
    """Where an op's schema has each argument. Query, key and value come first, or after dO."""

    causal: int
    bias: int | None = None
    backward: bool = False
    heads_first: bool = True  # [batch, heads, tokens, width], else [batch, tokens, heads, width]
    bottom_right: bool = False  # where the causal diagonal ends, with more keys than queries
    offsets: int | None = None  # of sequences packed into one
    window: int | None = None
    pages: int | None = None


def _axes(tensor: Tensor, at: Layout) -> tuple[tuple[int, ...], int, int, int]:
    """The batch axes, heads, tokens and width."""
    require(len(tensor.dims) >= 2)
    *batch, first, second, width = (1, *tensor.dims)
    is_packed = at.offsets is not None and len(tensor.dims) == 3
    heads, tokens = (first, second) if at.heads_first and not is_packed else (second, first)
    return tuple(batch), heads, tokens, width


def _twice_causal_pairs(queries: int, keys: int, bottom_right: bool, window: int | None) -> int:
    """Twice the area under the mask's diagonal, so that a square mask counts as exactly half."""

    def below(shift: int) -> int:
        """Twice the area where key < query + shift."""
        corners = (
            (queries + shift, 1),
            (shift, -1),
            (queries + shift - keys, -1),
            (shift - keys, 1),
        )
        return sum(sign * max(side, 0) ** 2 for side, sign in corners)

    shift = keys - queries if bottom_right else 0
    return below(shift) - (below(shift - window) if window is not None and window > 0 else 0)


def attention(inputs: Inputs, at: Layout) -> Cost:
    query, key, value = (inputs.tensor(at.backward + index) for index in range(3))
    if inputs.optional(at.pages):
        raise UnrecordedError  # the key is a whole cache, of which an unknown part is read
    batch, heads, queries, width = _axes(query, at)
    key_batch, key_heads, keys, key_width = _axes(key, at)
    _, _, values, value_width = _axes(value, at)
    require(width == key_width and keys == values and key_heads and heads % key_heads == 0)
    rows = prod(broadcast([batch, key_batch])) * heads
    out = query.bytes_of(rows * queries * value_width)

    # The lengths of packed sequences are data, so they are taken to be equal.
    offsets = inputs.optional(at.offsets)
    sequences = max(offsets.elements - 1, 1) if offsets else 1
    rows, queries, keys = rows * sequences, queries // sequences, keys // sequences
    causal = inputs.integer(at.causal)
    window = inputs.integer(at.window)
    twice_pairs = 2 * queries * keys
    if causal:
        bottom_right = at.bottom_right or causal == _FROM_BOTTOM_RIGHT
        twice_pairs = _twice_causal_pairs(queries, keys, bottom_right, window)
    unsure = causal is None or sequences > 1 or (not causal and (window or 0) > 0)

    read, bias = total_bytes(query, key, value), total_bytes(inputs.optional(at.bias))
    if at.backward:
        # The scores again, then the gradients of the probabilities, value, query and key.
        widths, moved = 3 * width + 2 * value_width, 2 * (read + out) + bias
    else:
        widths, moved = width + value_width, read + out + bias
    return Cost(rows * twice_pairs * widths, moved, (query, key), unsure)
