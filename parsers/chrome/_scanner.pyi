"""The C extension that is built from `scanner/`. Only `native.py` calls it."""

from typing import Final, NewType, TypeAlias

_Handle = NewType("_Handle", object)

# A handle for `gather`, the bytes used, whether the array closed there, and the distinct
# signatures and layouts. Each of those is the text of a JSON array: of an event's ph, cat, name,
# pid and tid, or of the keys of its args.
Scan: TypeAlias = tuple[_Handle, int, bool, list[bytes], list[bytes]]
# Rows and data as int64, the distinct values, and the layout of the first row. The values are the
# text of a JSON array, which the data index. Without them, the data are the values themselves.
Column: TypeAlias = tuple[bytearray, bytearray, bytes | None, int]

KEEP_NOTHING: Final[int]
KEEP_ROW: Final[int]
KEEP_ID: Final[int]
KEEP_WHOLE_ARGS: Final[int]
FIRST_ARG_COLUMN: Final[int]

def scan(data: bytes, lines: bool, /) -> Scan | None:
    """None unless `data` is whole, valid and ordinary events, up to its end or the array's."""

def gather(
    handle: _Handle, keeps: bytes, picks: bytes, column_count: int, /
) -> tuple[bytearray, bytearray, bytearray, list[Column | None]]:
    """Every event's signature as int32; each row's start and duration as int64; and the columns.

    `keeps` has a KEEP_ value for each signature. `picks` has three int32 for each wanted arg, in
    order of layout: the layout, the key's position in it, and the column. The columns before
    FIRST_ARG_COLUMN hold starts and durations left for Python to convert, ids, and whole args.
    """
