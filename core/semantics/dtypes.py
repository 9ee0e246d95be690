"""Element types, under the names that PyTorch, NCCL, HCCL and others give them."""

import re
from functools import lru_cache
from typing import Any, NamedTuple


class DType(NamedTuple):
    precision: str
    size_bytes: int
    packing: int = 1  # the values in one element. Shapes count elements.


# Names are matched in lower case, without a namespace, spaces or underscores.
_NAMES = {
    DType("fp64", 8): "double float64 fp64 f64",
    DType("fp32", 4): "float float32 fp32 f32",
    DType("fp16", 2): "half float16 fp16 f16",
    DType("bf16", 2): "bfloat16 bf16 bfp16",
    DType("fp8", 1): "fp8 f8 f8e4m3 f8e5m2",
    # Plain "float4" is CUDA's vector of four floats.
    DType("fp4", 1, 2): "fp4 fp4x2 nvfp4 mxfp4",
    DType("int64", 8): "long longint longlong int64 uint64 i64 u64 longunsignedint unsignedlong",
    DType("int32", 4): "int int32 uint32 i32 u32 unsignedint qint32",
    DType("int16", 2): "short shortint int16 uint16 i16 u16 shortunsignedint unsignedshort",
    DType("int8", 1): "char signedchar unsignedchar byte int8 uint8 i8 u8 qint8 quint8",
    DType("bool", 1): "bool",
    DType("complex64", 8): "complex<float> complexfloat complex64",
    DType("complex128", 16): "complex<double> complexdouble complex128",
}
_BY_NAME = {name: dtype for dtype, names in _NAMES.items() for name in names.split()}
# Types whose names go on to spell out their bits, as in "Float8_e4m3fn" and "Float4_e2m1fn_x2".
_FAMILIES = {"fp8": re.compile(r"float8"), "fp4": re.compile(r"((float|(nv)?fp|f)4(x2)?)?e2m1")}


def dtype_of(name: Any) -> DType | None:
    """None for what is not an element type, such as "Scalar" or "TensorList"."""
    return _dtype_named(name) if isinstance(name, str) else None


@lru_cache
def _dtype_named(name: str) -> DType | None:
    plain = re.sub(r"^(c10::|at::|torch\.|dt_)|[ _]", "", name.lower())
    family = next((key for key, pattern in _FAMILIES.items() if pattern.match(plain)), plain)
    return _BY_NAME.get(family)
