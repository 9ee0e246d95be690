"""Findings, each with the ways to its cause."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

from tracegraph.cli.render.document import Facts, Heading, Text
from tracegraph.cli.report.model import Address, Card, Item, Links, View
from tracegraph.cli.views import overview
from tracegraph.core.diagnosis.analyze import Analysis
from tracegraph.core.diagnosis.registry import Finding
from tracegraph.core.semantics.names import shorten

LINKED_STEPS, LINKED_KERNELS = 4, 3
# The view that shows what a command would print, and the words that lead there.
VIEW_OF_COMMAND = {
    "idle": ("idle", "Idle time by cause"),
    "launches": ("launches", "Launches"),
    "kernels": ("kernels", "Kernels"),
    "ops": ("ops", "Ops"),
    "spans": ("spans", "Spans"),
    "layers": ("layers", "Layers"),
    "roofline": ("roofline", "Roofline"),
    "memory": ("memory", "Memory"),
    "collectives": ("collectives", "Collectives"),
    "critical-path": ("path", "Critical path"),
}


def timeline_links(finding: Finding) -> Iterator[tuple[str, Address]]:
    for index in (finding.iterations or ())[:LINKED_STEPS]:
        yield f"Step {index} on the timeline", {"view": "timeline", "step": index}
    if not finding.iterations:
        yield "See it on the timeline", {"view": "timeline", "step": finding.phase or "typical"}


def view_links(finding: Finding, view_ids: Sequence[str]) -> Iterator[tuple[str, Address]]:
    view, label = VIEW_OF_COMMAND.get(shlex.split(finding.next_command)[1], ("", ""))
    if view in view_ids:
        yield label, {"view": view}


def _blamed_kernels(finding: Finding, kernel_ids: Mapping[str, int]) -> list[str]:
    """Those that its next command would list."""
    words = shlex.split(finding.next_command)
    if words[1] != "kernels" or "--match" not in words[3:-1]:
        return []
    search = re.compile(words[words.index("--match", 3) + 1]).search
    return [name for name in kernel_ids if search(name)][:LINKED_KERNELS]


def card(number: int, finding: Finding, links: Sequence[tuple[str, Address]]) -> Card:
    _, *details = overview.finding_blocks([finding], 0, with_evidence=True)
    return Card([Heading(f"{number}. {finding.code}"), *details, *[Links(links)] * bool(links)])


def findings_view(
    analysis: Analysis, kernel_ids: Mapping[str, int], view_ids: Sequence[str]
) -> View:
    """`kernel_ids` has the page's number for each kernel, the one with the most time first."""
    blocks: list[Item] = [Facts(overview.overview_facts(analysis)), *overview.split(analysis)]
    for number, finding in enumerate(analysis.findings, 1):
        blamed = _blamed_kernels(finding, kernel_ids)
        marked: Address = {"mark": kernel_ids[blamed[0]]} if blamed else {}
        links: list[tuple[str, Address]] = [
            *((label, {**link, **marked}) for label, link in timeline_links(finding)),
            *view_links(finding, view_ids),
        ]
        for name in blamed:
            links.append((shorten(name, 40), {"view": "kernel", "name": kernel_ids[name]}))
        blocks.append(card(number, finding, links))
    if not analysis.findings:
        blocks.append(Heading("No findings: nothing in this trace passes a threshold"))
    if analysis.outlook:
        command = Text(analysis.outlook.next_command, "faint", is_command=True)
        blocks += [Text(analysis.outlook.message), command]
    if analysis.cautions:
        blocks.append(Heading("About the recording"))
    for caution in analysis.cautions:
        blocks += [Text(caution.message), Text(caution.remedy, "faint")]
    return View("findings", "Findings", blocks)
