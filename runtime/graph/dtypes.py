"""The dtypes in which tensors are stored."""

FP8, FP8_MAX = "float8_e4m3fn", 448.0
WORDS = "int16"  # the dtype that holds weights of 12 bits
ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int32": 4, WORDS: 2, FP8: 1}
