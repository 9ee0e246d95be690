"""XLA's profiler, as JAX and TensorFlow 2 export it to *.trace.json.gz."""

from dataclasses import replace

from tracegraph.core.semantics.frameworks import XLA
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import Draft, Header
from tracegraph.parsers.build.values import mapping
from tracegraph.parsers.chrome.columns import Signature
from tracegraph.parsers.chrome.dialect import Chrome, Placement
from tracegraph.parsers.chrome.events import Events
from tracegraph.parsers.producers.xla import rules

# The exporter keeps this many events unless told otherwise, and a raised cap is a multiple.
EVENT_CAP = 1_000_000


class Xla(Chrome):
    format = "xla"
    framework = XLA
    args = Chrome.args | rules.ARGS

    def __init__(self, events: Events) -> None:
        super().__init__(events)
        used = {(s.pid, s.tid) for s in events.signatures if s.phase == "X"}
        threads = [(key[0], name) for key, name in events.thread_names.items() if key in used]
        self._devices = {
            pid: device
            for pid, process in events.process_names.items()
            if (device := rules.Device.of(process, [name for at, name in threads if at == pid]))
        }

    @classmethod
    def matches(cls, events: Events) -> bool:
        names = events.process_names.values()
        if names:
            return any(name.endswith("/host:CPU") or rules.DEVICE.fullmatch(name) for name in names)
        # Only the header has been read. Chrome's own traces have the first key too.
        ticks = "highres-ticks" in mapping(events.metadata.get("metadata"))
        return ticks and events.metadata.get("displayTimeUnit") == "ns"

    def header(self) -> Header:
        vendor = rules.vendor_of(self._devices.values(), self.events.arg("kernel_details"))
        return replace(super().header(), vendor=vendor, work_nests=vendor == "TPU")

    def place(self, event: Signature) -> Placement:
        if event.pid not in self._devices:
            role = Role.PYTHON if rules.is_python_frame(event.name) else Role.OP
            return Placement(role, self.host_lane(event), event.name)
        thread = self.events.thread_names.get((event.pid, event.tid)) or event.tid
        role, lane = self._devices[event.pid].place(thread)
        return Placement(role, lane, event.name, Kind.COMPUTE if role == Role.WORK else Kind.NONE)

    def refine(self, draft: Draft) -> None:
        rules.refine(draft)
        draft.diagnostics.add("event_cap", _is_capped(draft.event_counts))


def _is_capped(counts: dict[str, int]) -> bool:
    """Whether the events stop at a round million, with or without the lanes' names."""
    total = sum(counts.values()) + 1  # the empty event that closes the list
    cap = total // EVENT_CAP * EVENT_CAP
    return cap > 0 and total - counts.get("M", 0) <= cap + EVENT_CAP // 1000
