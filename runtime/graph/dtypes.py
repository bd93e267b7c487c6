"""The dtypes in which tensors are stored, by torch's names for them."""

from typing import NamedTuple


class Dtype(NamedTuple):
    item_bytes: int
    safetensors_name: str
    triton_name: str


FP8 = "float8_e4m3fn"
STORED_DTYPES = {
    "float64": Dtype(8, "F64", "fp64"),
    "float32": Dtype(4, "F32", "fp32"),
    "float16": Dtype(2, "F16", "fp16"),
    "bfloat16": Dtype(2, "BF16", "bf16"),
    FP8: Dtype(1, "F8_E4M3", "fp8e4nv"),
    "int32": Dtype(4, "I32", "i32"),
    "int16": Dtype(2, "I16", "i16"),
    "uint8": Dtype(1, "U8", "u8"),
}
ITEM_BYTES = {name: dtype.item_bytes for name, dtype in STORED_DTYPES.items()}
