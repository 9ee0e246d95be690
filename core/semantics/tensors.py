"""What the names of ops and allocators show about tensors and their storage."""

import re

# A dispatcher operator, as against the autograd and compiler ranges that wrap several.
DISPATCHER_OP = re.compile(r"^(?!(torch::)?autograd::)\w+::\w+")
# An output in an input's storage overwrites it, unless the op only gives it another shape.
VIEW_OP = re.compile(
    r"(?i)identityn?|reshape|(un)?squeeze|expand_?dims|stopgradient|bitcast|switch|merge|enter"
    r"|exit|t|transpose|permute|narrow|view|contiguous|broadcast_(as|left)|flatten\w*|detach"
)
# TensorFlow's ops whose output is an array of the caller's.
FEED_OP = re.compile(r"^(_Arg|_Recv|Placeholder\w*)$")
# TensorFlow's ops whose output outlives the step, whatever uses it.
# Ops that hand over a buffer which the session or the caller goes on holding.
PERSISTENT_OP = re.compile(r"Variable|VarHandle|^(Host)?Const$|^_Arg$|^Placeholder")
# The counter of a device's used, reserved and total bytes.
DEVICE_MEMORY = "device_memory"
# The instant that records a failed allocation.
OUT_OF_MEMORY = "[OutOfMemory]"


def is_host_allocator(allocator: str) -> bool:
    return re.search(r"(?i)cpu|host|pinned", allocator) is not None


def device_of_allocator(allocator: str) -> str | None:
    """The device's number, as in "cuda:1", "GPU_1_bfc" and "Place(gpu:1)"."""
    match = None if is_host_allocator(allocator) else re.search(r"[0-9]+", allocator)
    return match[0] if match else None
