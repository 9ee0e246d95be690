"""The folders are layers: each imports only from those before it, and no import is circular."""

import ast
from graphlib import TopologicalSorter

import pytest

from tests.support import ROOT

ANALYSING = tuple(
    f"core.{n}" for n in "derived job replay analyses diagnosis compare tables".split()
)
LAYERS = [
    *(f"core.{name}" for name in "base semantics model".split()),
    *ANALYSING,
    *(f"parsers.{name}" for name in "io build chrome producers sidecars run".split()),
    "cli",
]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for top in ("core", "parsers", "cli")
    for path in (ROOT / top).rglob("*.py")
}


def imports(module):
    """Wherever they stand: inside functions and under TYPE_CHECKING too."""
    found = set()
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("tracegraph."):
            package = node.module.removeprefix("tracegraph.")
            named = (f"{package}.{alias.name}" for alias in node.names)
            found |= {name if name in SOURCES else package for name in named}
    return found


def layer(module):
    (index,) = (i for i, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}."))
    return index


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_imports_only_from_those_before_it(name):
    own = [m for m in SOURCES.keys() - {"core", "parsers"} if LAYERS[layer(m)] == name]
    assert own
    assert [(m, other) for m in own for other in imports(m) if layer(other) > layer(m)] == []


def test_no_import_is_circular():
    order = TopologicalSorter({module: imports(module) for module in SOURCES}).static_order()
    assert set(order) == set(SOURCES)


# These match what a user types, which is no name from a trace.
OPTION_PARSERS = (
    "selection",
    "compare.metrics",
    "compare.rules",
    "roofline.roofs",
    "roofline.operands",
)


def holds_a_pattern(call):
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)):
        return False
    if ast.unparse(call.func.value) == "re":
        return call.func.attr != "escape"
    is_text = call.args and isinstance(call.args[0], ast.Constant)
    return call.func.attr in ("named", "select") and is_text


def test_patterns_on_names_stand_in_semantics():
    assert [
        (module, call.lineno)
        for module, path in SOURCES.items()
        if module.startswith(ANALYSING) and not module.endswith(OPTION_PARSERS)
        for call in ast.walk(ast.parse(path.read_text()))
        if holds_a_pattern(call)
    ] == []
