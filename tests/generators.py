"""Seeded random traces, ways to write them, and ways to damage them."""

import json
import re
from decimal import Decimal

NAMES = [
    "aten::mm",
    'a},{"ph":"X","name":"b"},{"ph":',
    "}\n  ,\n  {",
    "]}",
    "ends in a backslash\\",
    '"traceEvents": [',
    '"ts": 1700000000000001.234',
    "nan inf N/A 0x1f ,, : ,}",
    "模型.forward \U0001f525",
    "tab\there",
]
ARGS = [
    {},
    {"Input Dims": [[2, 3], []], "Input type": ["float", "Scalar"]},
    {
        "nested": [
            {"ph": "X", "ts": 1, "dur": 2},
            {"ph": "X", "name": "inner", "ts": 3},
            {"name": 1},
        ]
    },
    {"ts": 5, "Comms Id": 2**64 - 1, "huge": 2**70, "ratio": 0.25, "flag": True, "none": None},
    {"text": '},{"ph": "X"', "Sequence number": 7},
]


def random_events(random, count, origin_us=None):
    """Times are Decimals with three places, at a size where floats are, or are not, exact."""
    if origin_us is None:
        origin_us = random.choice([1000, 4_458_676_522_690, 1_700_000_000_000_000])
    events = []
    for index in range(count):
        kernel = random.random() < 0.4
        events.append(
            {
                "ph": "X",
                "cat": "kernel" if kernel else "cpu_op",
                "name": random.choice(NAMES),
                "pid": 0 if kernel else 9,
                "tid": random.choice([7, 8]),
                "ts": origin_us + 20 * index + Decimal(random.randrange(1000)) / 1000,
                "dur": Decimal(random.randrange(1, 19000)) / 1000,
                "args": dict(random.choice(ARGS)),
            }
        )
    return events


def dumps(value, spell=str, **options):
    """JSON with each Decimal as `spell` writes it."""
    text = json.dumps(value, default=lambda number: f"@@{spell(number)}@@", **options)
    return re.sub(r'"@@(.*?)@@"', lambda found: found[1].replace("'", '"'), text)


def document(events):
    return {"schemaVersion": 1, "traceEvents": events, "traceName": "t"}


def reserialise(random, events):
    """The same events as some other tool might save them."""
    spell = random.choice([str, lambda n: f"'{n}'", lambda n: f"{n:e}", lambda n: f"{n}000"])
    events = [dict(random.sample(sorted(e.items()), len(e))) for e in events]
    options = {"ensure_ascii": random.random() < 0.5, "spell": spell}
    layout = random.choice(["compact", "indented", "array", "lines", "array of lines"])
    if layout == "lines":
        text = "".join(dumps(e, **options) + "\n" for e in events)
    elif layout == "array of lines":
        text = "[\n" + "".join(dumps(e, **options) + ",\n" for e in events) + "]"
    elif layout == "array":
        text = dumps(events, **options)
    else:
        top = dict(random.sample(sorted(document(events).items()), 3))
        style = (
            {"separators": (",", ":")}
            if layout == "compact"
            else {"indent": random.choice([1, 4, "\t"])}
        )
        text = dumps(top, **options, **style)
    if random.random() < 0.3:
        text = text.replace("\n", "\r\n")
    return text.encode(random.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-le"]))


FRAGMENTS = [
    b'"',
    b"\\",
    b",",
    b"{",
    b"}",
    b"[",
    b"]",
    b":",
    b"\0",
    b"\xff",
    b"\n",
    b"nan",
    b"-",
    b"e9",
    b"9" * 30,
]


def damage(random, data, times):
    data = bytearray(data)
    for _ in range(times):
        at, length = random.randrange(len(data) + 1), random.choice([1, 1, 2, 8, 60])
        other = random.randrange(len(data) + 1)
        data[at : at + random.choice([0, length])] = random.choice(
            [b"", random.choice(FRAGMENTS), random.randbytes(length), data[other : other + length]]
        )
    return bytes(data)
