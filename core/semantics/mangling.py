"""Readable forms of the C++ names that a profiler left mangled.

Profilers demangle what they can. What is left uses types or expressions that the system's
demangler rejects, such as `DF16b`, so this reads only the identifiers and integers of a name.
"""

import re

_IDENTIFIER = re.compile(r"[1-9][0-9]{0,3}")
# Of the Itanium ABI: a literal, then the codes whose digits are no identifier's length.
_LITERAL = re.compile(r"L([a-z]|DF16[b_])(n?)([0-9]+)E")
_OTHER_CODE = re.compile(
    r"DF[0-9]+[b_x]|Dv[0-9]+_|[STA][0-9A-Z]*_|L(?=[NS])[^E]*?_E?n?[0-9]+E|.", re.DOTALL
)
_TYPES = {"DF16b": "bf16", "DF16_": "fp16"}
_ANONYMOUS = "_GLOBAL__N"


def _identifier(text: str, at: int) -> tuple[str, int] | None:
    """The identifier at this place, and where it ends."""
    if (length := _IDENTIFIER.match(text, at)) is None:
        return None
    end = length.end() + int(length[0])
    return (text[length.end() : end], end) if end <= len(text) else None


def _template_arguments(text: str, at: int) -> list[str]:
    """Flattened, up to the function's return type, which is void for a kernel."""
    arguments: list[str] = []
    while at < len(text) and not text.startswith("EEv", at):
        if named := _identifier(text, at):
            arguments.append(named[0])
            at = named[1]
        elif literal := _LITERAL.match(text, at):
            number = "-" * len(literal[2]) + literal[3]
            arguments.append(str(number != "0").lower() if literal[1] == "b" else number)
            at = literal.end()
        else:
            code = _OTHER_CODE.match(text, at)
            assert code is not None
            arguments += [_TYPES[code[0]]] if code[0] in _TYPES else []
            at = code.end()
    return arguments


def demangled(name: str) -> str:
    """As "aiter::rmsnorm_kernel<bf16, 256>". Any other name is returned as it is."""
    start = re.match(r"_Z(N[KVL]?|L)?(?=[1-9])", name)
    if start is None:
        return name
    parts, at = [], start.end()
    while named := _identifier(name, at):
        parts.append(named[0])
        at = named[1]
        if not (start[1] or "").startswith("N"):
            break
        at += bool(re.match(r"L[1-9]", name[at : at + 2]))  # marks internal linkage
    if not parts:
        return name
    qualified = "::".join(part for part in parts if not part.startswith(_ANONYMOUS))
    arguments = _template_arguments(name, at) if name.startswith("I", at) else []
    return f"{qualified}<{', '.join(arguments)}>" if arguments else qualified
