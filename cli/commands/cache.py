"""cache."""

from typing import Annotated, Literal

from tracegraph.cli.options import Output, argument, refuse

Action = Literal["info", "clear"]


def cache(action: Annotated[Action, argument("info|clear")], output: Output) -> None:
    """Show or empty the cache of parsed traces.

    Example: tracegraph cache clear
    """
    from tracegraph.cli import printing, streams
    from tracegraph.cli.render.document import Facts
    from tracegraph.core.base.units import format_bytes
    from tracegraph.parsers.io import cache as store

    refuse("cache", output, "top")
    streams.check_targets([output.output])
    before = store.clear() if action == "clear" else None
    now = store.info()
    facts = [
        ("Directory", now.directory),
        ("Entries", f"{now.entry_count:,}"),
        ("Size", f"{format_bytes(now.size_bytes)} of at most {format_bytes(now.max_bytes)}"),
    ]
    if before:
        facts.append(("Removed", f"{before.entry_count:,} ({format_bytes(before.size_bytes)})"))
    count = before.entry_count if before else 0
    blocks = [Facts(facts)]
    printing.answer("cache", now, output, lambda: blocks, lambda row: [row], removed_count=count)
