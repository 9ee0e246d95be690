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


# Spellings at the edges of what one decoder or another takes, as JSON text.
ODD_NUMBERS = """0 -0 -0.0 7 -7 7.0 0.5 1.25 1.0005 1.0015 2.00049999 1e3 1E+2 15e-1 1e99 1e308 1e400
    999999999999999999 -999999999999999999 9223372036854775807 9223372036854775808
    -9223372036854775808 -9223372036854775809 18446744073709551615 18446744073709551616
    8796093022207.999 8796093022208 8796093022208.001 4458676907523.0155 2999999999999999.999
    3000000000000000.001 3999999999999999.999 4000000000000000 1730156791096500.5004
    17301567910965e2 -1730156791096500.501 2592000000000.001""".split()
ODD_TEXTS = [
    *r'"" "X" "7" "007" "1." "1.5" "-2" "1e3" "0x1f" "nan" "1730156791096500.123" "3e19"'.split(),
    *r'"\u0058" "\"" "\\" "\/\b\f\n\r\t" "\u0000" "\ud83d\udd25" "\uD7FF\uE000"'.split(),
    '" 1"',
    '"\x7f \x80 \u07ff \u0800 \uffff \U00010000 \U0010ffff"',
]
# Each is invalid as a value.
BAD_VALUES = [
    *rb"""01 -01 1. .5 +1 - 1e 1e+ 1.e2 0x1 nan NaN -Infinity tru nul True [1,] [,1] {"a":1,} {"a"}
    {1:2} [1} 'a' "\q" "\u12" "\u12g4" "\ud83d" "\udd25" "\ud83d\u0041" "\ud83d\n" 1_0""".split(),
    *(b'"%b"' % text for text in (b"\t", b"\n", b"\0", b"\x1f", b"\x80", b"\xc3", b"\xc0\x80")),
    *(b'"%b"' % text for text in (b"\xe0\x9f\xbf", b"\xed\xa0\x80", b"\xf0\x8f\xbf\xbf")),
    *(b'"%b"' % text for text in (b"\xf4\x90\x80\x80", b"\xf8\x88\x80\x80\x80", b"\xe2\x82")),
]
ARG_KEYS = [
    *"a A a_ rank Rank bytes Bytes step counter_values input0 input12 ts name".split(),
    *("Input Dims", "input dims", "Sequence number", "", "\\u0061", "模型", 'q\\"'),
]


def _digits(random, most):
    return str(random.randrange(10 ** random.randint(1, most)))


def odd_value(random, depth=0):
    """Valid JSON text."""
    kind = random.randrange(9 if depth < 3 else 7)
    if kind == 7:
        return f"[{', '.join(odd_value(random, depth + 1) for _ in range(random.randrange(4)))}]"
    if kind == 8:
        return _odd_object(random, depth + 1)
    if kind == 0:
        return random.choice(ODD_NUMBERS)
    if kind == 1:
        return random.choice(ODD_TEXTS)
    if kind == 2:
        return json.dumps(random.choice(NAMES), ensure_ascii=random.random() < 0.5)
    if kind == 3:
        return random.choice(["null", "true", "false"])
    return _odd_time(random) if kind == 4 else _digits(random, 20 if kind == 5 else 2)


def _odd_time(random):
    fraction = "".join(random.choices("0123456789", k=random.choice([0, 1, 2, 3, 3, 3, 4, 7])))
    text = f"{_digits(random, 17)}.{fraction}".removesuffix(".")
    return f'"{text}"' if random.random() < 0.1 else text


def _members(random, pairs):
    space = random.choice(["", " ", " ", "\n    ", "\t\r\n"])
    members = (f'"{key}"{random.choice(["", space])}:{space}{value}' for key, value in pairs)
    return f"{{{space}{f',{space}'.join(members)}{space}}}"


def _odd_object(random, depth):
    keys = random.choices(ARG_KEYS, k=random.randrange(5))
    return _members(random, [(key, odd_value(random, depth)) for key in keys])


def _odd_event(random, oddity):
    usual = {
        "ph": f'"{random.choice("XXXXBEMCsfbi")}"',
        "cat": random.choice(['"kernel"', '"ac2g"']),
        "name": f'"{"op" * random.randrange(12)}{_digits(random, 2)}"',
        "pid": _digits(random, 1),
        "tid": _digits(random, 1),
        "ts": _odd_time(random),
        "dur": _odd_time(random),
        "args": _odd_object(random, 2),
        random.choice(["id", "id2", "bp"]): odd_value(random, 2),
    }
    pairs = [
        (key, odd_value(random) if random.random() < oddity else value)
        for key, value in usual.items()
        if random.random() >= oddity
    ]
    if random.random() < oddity:
        pairs.append((random.choice([*usual, "id", "id2", "\\u0070h", "é"]), odd_value(random)))
        random.shuffle(pairs)
    if random.random() < oddity / 8:
        levels = random.choice([60, 63, 64, 65, 300])
        pairs.append(("deep", "[" * levels + "]" * levels))
    text = _members(random, pairs).encode()
    if random.random() < oddity / 4:
        return b'%b,"%b":%b}' % (text[:-1], random.choice([b"x", b"ts"]), random.choice(BAD_VALUES))
    return text


def odd_batch(random, lines):
    """A run of events, mostly valid, with every value spelled in every way."""
    oddity = random.choice([0, 0.02, 0.1, 0.4])
    count = 150 if random.random() < 0.01 else random.choice([1, 1, 2, 3, 8])
    events = [_odd_event(random, oddity) for _ in range(count)]
    separator = random.choice([b"\n", b" ", b",\n"] if lines else [b",", b",\n  ", b"\n  ,"])
    end = random.choice([b"", b"", b"\n", b",", b"]", b', ], "traceName": "t"}'])
    return random.choice([b"", b",", b" , "]) + separator.join(events) + end
