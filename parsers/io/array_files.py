"""Named one-dimensional arrays in a file, under one checksum that covers every byte.

The file is a line for each array with its name, dtype and length; an empty line; the arrays'
bytes, each aligned; and a CRC-32. It loads with one read and no copy.
"""

import os
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

_ALIGN_BYTES = 16
_CHECKSUM_BYTES = 4


def _crc32() -> Callable[[Any, int], int]:
    try:
        from isal.isal_zlib import crc32  # ten times as fast
    except ImportError:
        import zlib

        return zlib.crc32
    return crc32


def _padding(size: int) -> int:
    return -size % _ALIGN_BYTES


def write_arrays(file: BinaryIO, arrays: Mapping[str, NDArray[Any]]) -> None:
    """A name must hold no white space."""
    lines = (f"{name} {array.dtype.str!r} {len(array)}\n" for name, array in arrays.items())
    index = np.frombuffer(f"{''.join(lines)}\n".encode(), np.uint8)
    crc32, checksum = _crc32(), 0
    for array in (index, *arrays.values()):
        for data in (np.ascontiguousarray(array).data, bytes(_padding(array.nbytes))):
            file.write(data)
            checksum = crc32(data, checksum)
    file.write(checksum.to_bytes(_CHECKSUM_BYTES))


def read_arrays(file: BinaryIO) -> dict[str, NDArray[Any]]:
    """Raises ValueError if any byte has changed."""
    content = np.fromfile(file, np.uint8, os.fstat(file.fileno()).st_size)
    body, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:].tobytes()
    if _crc32()(body.data, 0).to_bytes(_CHECKSUM_BYTES) != checksum:
        raise ValueError("the checksum is wrong")
    file.seek(0)
    index = [line.decode().split() for line in takewhile(bytes.strip, file)]
    arrays, offset = {}, file.tell()
    for name, dtype, length in index:
        offset += _padding(offset)
        arrays[name] = np.frombuffer(body, dtype.strip("'"), int(length), offset)
        offset += arrays[name].nbytes
    return arrays
