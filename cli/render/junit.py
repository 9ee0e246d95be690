"""A gate's result as JUnit XML: one test case per rule."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from tracegraph.cli import streams
from tracegraph.cli.render import terminal
from tracegraph.cli.views.compare import explanation, rule_name, rule_sentence
from tracegraph.core.base.errors import TracegraphError
from tracegraph.core.base.text import printable
from tracegraph.core.compare.check import Check
from tracegraph.core.compare.statistics import INCONCLUSIVE
from tracegraph.parsers.io.files import descriptor_link

WIDTH = 120
UNFINISHED = "the check did not finish. See its log."
_DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>\n'
_OPENING = f'{_DECLARATION}<testsuites name="tracegraph"'.encode()
Element = ElementTree.Element


def _suite(**counts: int) -> tuple[Element, Element]:
    attributes = {"name": "tracegraph"} | {name: str(count) for name, count in counts.items()}
    root = Element("testsuites", attributes)
    return root, ElementTree.SubElement(root, "testsuite", attributes)


def _case(suite: Element, name: str) -> Element:
    return ElementTree.SubElement(
        suite, "testcase", classname="tracegraph.check", name=printable(name)
    )


def _text(root: Element) -> str:
    ElementTree.indent(root)
    return _DECLARATION + ElementTree.tostring(root, "unicode") + "\n"


def junit_text(result: Check) -> str:
    failed = sum(not rule.passed for rule in result.rules)
    root, suite = _suite(tests=len(result.rules), failures=failed, errors=0)
    for rule in result.rules:
        case, sentence = _case(suite, rule_name(rule)), printable(rule_sentence(rule))
        details = terminal.render(explanation(rule, None), WIDTH)
        if rule.passed:
            is_unsure = rule.verdict == INCONCLUSIVE
            ElementTree.SubElement(case, "system-out").text = details if is_unsure else sentence
        else:
            failure = ElementTree.SubElement(case, "failure", type=rule.verdict, message=sentence)
            failure.text = details
    if result.notes:
        ElementTree.SubElement(suite, "system-out").text = "\n".join(map(printable, result.notes))
    return _text(root)


def _is_replaceable(target: Path) -> bool:
    """A check can end before its inputs are known, so only an earlier report is written over."""
    if descriptor_link(target):  # as /dev/stdout, which is appended to
        return True
    if not target.is_file():
        return not target.exists()
    with target.open("rb") as file:
        return _OPENING.startswith(file.read(len(_OPENING)))


def _report_error(target: Path, kind: str, message: str) -> None:
    root, suite = _suite(tests=1, failures=0, errors=1)
    ElementTree.SubElement(_case(suite, "check"), "error", type=kind, message=message)
    # The first error is the one to show.
    with contextlib.suppress(OSError, TracegraphError):
        if _is_replaceable(target):
            streams.write(_text(root), target)


def withdraw_report(target: Path) -> None:
    """Replace an earlier report at once, since a check that is killed can write nothing."""
    with contextlib.suppress(OSError):
        if target.is_file() and not descriptor_link(target):
            _report_error(target, "unfinished", UNFINISHED)


@contextlib.contextmanager
def refusal_reported(target: Path | None) -> Iterator[None]:
    """If the gate gives no verdict, report why."""
    try:
        yield
    except Exception as error:
        if target is not None:
            is_known = isinstance(error, TracegraphError)
            _report_error(target, "refused", printable(str(error)) if is_known else UNFINISHED)
        raise
