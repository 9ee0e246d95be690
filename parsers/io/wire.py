"""Protobuf's framing, for cutting a file into pieces that are parsed one batch at a time."""

Buffer = bytes | bytearray | memoryview

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
# A field's tag and its length are a varint each.
MAX_HEAD_BYTES = 20


class FramingError(Exception):
    """These bytes are not a field."""


class CutError(FramingError):
    """The field goes on past the end of the bytes."""


def varint(data: Buffer, at: int) -> tuple[int, int]:
    """The value, and the position after it. Writers may pad a varint with zeros."""
    value = 0
    try:
        for shift in range(0, 70, 7):
            byte = data[at]
            at += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value, at
    except IndexError:
        raise CutError from None
    raise FramingError


def field_at(data: Buffer, at: int) -> tuple[int, int, int, int]:
    """A field's number and wire type, and where its value starts and ends, maybe past `data`."""
    tag, start = varint(data, at)
    number, wire_type = tag >> 3, tag & 7
    if wire_type == DELIMITED:
        size, start = varint(data, start)
    elif wire_type == VARINT:
        size = varint(data, start)[1] - start
    elif wire_type in (FIXED64, FIXED32):
        size = 8 if wire_type == FIXED64 else 4
    else:
        raise FramingError
    if not number:
        raise FramingError
    return number, wire_type, start, start + size
