"""Why an allocation failed, as far as the allocator's state at that moment shows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tracegraph.core.analyses.memory.results import Failure, Leak
from tracegraph.core.base.units import format_bytes, plural

FULL, FRAGMENTED, OTHER_PROCESS = "full", "fragmented", "other_process"
GROWTH, OVERSIZED, UNKNOWN = "growth", "oversized_request", "unknown"

MIB, GIB = 1 << 20, 1 << 30
# No allocator packs perfectly, so free pieces are to blame only from this share of what is reserved.
FRAGMENTED_SHARE = 0.02
GROWN_SHARE = 0.01
# A process's own context and libraries take up to this much of a device, or this share of a large one.
CONTEXT_BYTES, CONTEXT_SHARE = 2 * GIB, 0.1
# The driver cannot hand out the very last of what it reports as free.
DRIVER_SLACK_BYTES = 64 * MIB
SMALLEST_DEVICE_BYTES, ABSURD_REQUEST_BYTES = GIB, 1 << 40

_SHRINK = (
    "Hold less at once: a smaller batch, activation checkpointing, lower precision or sharding."
)
_FIND_PROCESS = (
    "Look for other processes on the device (nvidia-smi), such as ranks that all use device 0."
)


@dataclass(frozen=True, kw_only=True)
class Moment:
    """What is known of an allocator when it failed. None is unknown."""

    requested_bytes: int
    allocated_bytes: int | None
    reserved_bytes: int | None
    capacity_bytes: int | None
    device_free_bytes: int | None = None
    most_reached_bytes: int = 0  # that the allocator had, or could have had, at another time
    largest_free_bytes: int | None = None
    other_stream_bytes: int = 0
    private_pool_bytes: int = 0
    is_expandable: bool | None = None
    leak: Leak | None = None
    leaked_bytes: int = 0  # held by whatever grows

    @property
    def cached_bytes(self) -> int | None:
        if self.reserved_bytes is None or self.allocated_bytes is None:
            return None
        return max(self.reserved_bytes - self.allocated_bytes, 0)

    @property
    def segment_bytes(self) -> int:
        """What the caching allocator asks of the driver for this request."""
        size = self.requested_bytes
        return 2 * MIB if size <= MIB else 20 * MIB if size < 10 * MIB else size + -size % (2 * MIB)

    @property
    def reachable_bytes(self) -> int | None:
        """All that this allocator could have had."""
        if self.reserved_bytes is None or self.device_free_bytes is None:
            return None
        return self.reserved_bytes + self.device_free_bytes

    @property
    def outside_bytes(self) -> int | None:
        if self.capacity_bytes is None or self.reachable_bytes is None:
            return None
        return max(self.capacity_bytes - self.reachable_bytes, 0)

    @property
    def missing_bytes(self) -> int:
        """How much more the driver would have needed, at most."""
        return max(self.segment_bytes - (self.device_free_bytes or 0), 1)


class FailureCause(NamedTuple):
    code: str
    explanation: str
    remedy: str


def _context_bytes(capacity_bytes: int) -> int:
    return max(min(CONTEXT_BYTES, capacity_bytes // 4), int(CONTEXT_SHARE * capacity_bytes))


def _oversized(at: Moment) -> FailureCause | None:
    if at.requested_bytes <= (at.capacity_bytes or ABSURD_REQUEST_BYTES):
        return None
    bound = f"the device's {format_bytes(at.capacity_bytes)}" if at.capacity_bytes else "1 TiB"
    return FailureCause(
        OVERSIZED,
        f"The request alone is larger than {bound}.",
        "Check the shapes at this call for an unintended broadcast, or compute it in chunks.",
    )


def _driver_had_room(at: Moment) -> FailureCause | None:
    if (at.device_free_bytes or 0) < at.segment_bytes + DRIVER_SLACK_BYTES:
        return None
    return FailureCause(
        UNKNOWN,
        f"The device was not full: it had {format_bytes(at.device_free_bytes or 0)} free. Either "
        "this process has a cap, or another one freed memory just after the failure.",
        "Look for set_per_process_memory_fraction(), or a limit set by MPS or the container.",
    )


def _held_outside(at: Moment) -> FailureCause | None:
    reachable, capacity, evidence = at.reachable_bytes, at.capacity_bytes, None
    if reachable is not None and capacity is not None:
        if capacity - reachable - _context_bytes(capacity) >= at.missing_bytes:
            evidence = f"{format_bytes(capacity - reachable)} of {format_bytes(capacity)} was held"
    elif reachable is not None:
        most = at.most_reached_bytes
        if most - reachable >= max(at.missing_bytes, _context_bytes(most)):
            evidence = (
                f"The allocator could get only {format_bytes(reachable)}, against "
                f"{format_bytes(most)} at another time. The rest was held"
            )
        elif reachable < at.requested_bytes < SMALLEST_DEVICE_BYTES - reachable:
            evidence = (
                f"The allocator could get only {format_bytes(reachable)}, and no device is that "
                "small. The rest was held"
            )
    if evidence is None:
        return None
    return FailureCause(
        OTHER_PROCESS,
        f"{evidence} outside PyTorch's allocator: by another process, or by a library in this one.",
        _FIND_PROCESS,
    )


def _should_have_fitted(at: Moment) -> FailureCause | None:
    """A trace does not say what the driver had free, so a cap looks like another process."""
    capacity, reserved = at.capacity_bytes, at.reserved_bytes
    if at.device_free_bytes is not None or capacity is None or reserved is None:
        return None
    if capacity - reserved - _context_bytes(capacity) < at.segment_bytes:
        return None
    return FailureCause(
        OTHER_PROCESS,
        f"PyTorch had reserved only {format_bytes(reserved)} of {format_bytes(capacity)}. Unless "
        "this process has a cap, another process or a library held the rest.",
        f"{_FIND_PROCESS} Look for set_per_process_memory_fraction() too.",
    )


def _grown(at: Moment) -> FailureCause | None:
    least = max(at.missing_bytes, GROWN_SHARE * (at.allocated_bytes or 0))
    if at.leak is None or at.leaked_bytes < least:
        return None
    owner = f", most of all at {at.leak.holders[0].name}" if at.leak.holders else ""
    return FailureCause(
        GROWTH,
        f"Memory grew by {format_bytes(at.leak.per_iteration_bytes)} a step over "
        f"{plural(at.leak.iteration_count, 'step')}{owner}. What grows held "
        f"{format_bytes(at.leaked_bytes)}, and without it the request would have fitted.",
        "Look for tensors kept from step to step, such as losses in a list without .item().",
    )


def _defragment(at: Moment, cached: int) -> str:
    if 2 * at.private_pool_bytes > cached:
        return (
            f"{format_bytes(at.private_pool_bytes)} of it lies in private pools, which no setting "
            "opens. Let CUDA graphs share one pool, or capture fewer."
        )
    if not at.is_expandable:
        unless = "" if at.is_expandable is False else ", unless it is set already"
        return (
            f"Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True{unless} (on an NPU, "
            "PYTORCH_NPU_ALLOC_CONF)."
        )
    if 2 * at.other_stream_bytes > cached:
        return (
            f"Segments are expandable already, and {format_bytes(at.other_stream_bytes)} of it "
            "belongs to other streams. Allocate on fewer streams."
        )
    return "Segments are expandable already. Allocate long-lived tensors first, or pad to fewer shapes."


def _fragmented(at: Moment) -> FailureCause | None:
    cached = at.cached_bytes
    if not cached or cached < FRAGMENTED_SHARE * (at.reserved_bytes or 0):
        return None
    if cached + (at.device_free_bytes or 0) < at.requested_bytes:
        return None
    largest = at.largest_free_bytes
    if largest is None:
        pieces = "in pieces that could not serve it"
    elif largest < at.requested_bytes:
        pieces = f"in pieces of at most {format_bytes(largest)}"
    else:
        pieces = "in blocks of another stream, pool or size class"
    return FailureCause(
        FRAGMENTED,
        f"There was room in all, but the {format_bytes(cached)} that was reserved and unused lay "
        f"{pieces}.",
        _defragment(at, cached),
    )


def _full(at: Moment) -> FailureCause | None:
    room, allocated = at.reachable_bytes, at.allocated_bytes
    if allocated is None:
        return None
    held = f"Tensors held {format_bytes(allocated)} of the"
    if at.capacity_bytes is not None:
        usable = at.capacity_bytes - _context_bytes(at.capacity_bytes)
        if allocated + at.segment_bytes <= usable * (1 - FRAGMENTED_SHARE):
            return None
        return FailureCause(FULL, f"{held} device's {format_bytes(at.capacity_bytes)}.", _SHRINK)
    if room is None:
        return None
    if at.requested_bytes > room:
        return FailureCause(
            UNKNOWN,
            f"The request alone is more than the {format_bytes(room)} that the allocator could "
            "get. Either it is too large for the device, or another process held the memory.",
            "A snapshot does not state the device's size. Give it with --capacity.",
        )
    return FailureCause(
        FULL,
        f"{held} {format_bytes(room)} that the allocator could get. If the device is much larger "
        "than that, another process held the rest: --capacity tells.",
        _SHRINK,
    )


# The first that applies is the verdict.
_TESTS = (
    *(_oversized, _driver_had_room, _held_outside, _should_have_fitted),
    *(_grown, _fragmented, _full),
)


def judge(at: Moment) -> FailureCause:
    return next(filter(None, (test(at) for test in _TESTS)), None) or FailureCause(
        UNKNOWN,
        "The file does not show how much memory was left, or who held it.",
        "Compare the request with what the machine had free at the time.",
    )


def failure_at(at: Moment, cause: FailureCause, **context: Any) -> Failure:
    """`context` has the fields of a `Failure` that say when and where it happened."""
    return Failure(
        requested_bytes=at.requested_bytes,
        verdict=cause.code,
        explanation=cause.explanation,
        remedy=cause.remedy,
        allocated_bytes=at.allocated_bytes,
        reserved_bytes=at.reserved_bytes,
        cached_bytes=at.cached_bytes,
        largest_free_block_bytes=at.largest_free_bytes,
        device_free_bytes=at.device_free_bytes,
        outside_bytes=at.outside_bytes,
        **context,
    )
