"""The dtypes in which tensors are stored."""

FP8 = "float8_e4m3fn"
ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int32": 4, "int16": 2, FP8: 1}
