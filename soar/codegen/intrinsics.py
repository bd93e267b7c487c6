"""What emitted kernels need from a real GPU. `soar.runtime.backends.interpreter` has a twin for each."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, libdevice

wait_for_previous = gdc_wait  # until it returns, a kernel may read only what no running kernel writes
release_next = gdc_launch_dependents  # the next kernel starts once every program has called this, or ended
tanh = libdevice.tanh
expm1 = libdevice.expm1
log1p = libdevice.log1p
count_bits = libdevice.popc

# Each register holds two words. 0xEA is (a & b) | c.
_LAST_QUARTER = tl.constexpr("""{ .reg .b32 moved, code;
    shr.u32 moved, $1, 11; and.b32 code, moved, 0x000F000F;
    shr.u32 moved, $2, 7; lop3.b32 code, moved, 0x00F000F0, code, 0xEA;
    shr.u32 moved, $3, 3; lop3.b32 code, moved, 0x07000700, code, 0xEA;
    shl.b32 moved, $3, 1; lop3.b32 $0, moved, 0x80008000, code, 0xEA; }""")
# Cards before sm_90 have no multiply for bfloat16. Adding -0 changes nothing, not even the sign of a zero.
_SCALE = "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, %s, $2, zero; }"
_MULTIPLY_BFLOAT16 = tl.constexpr(_SCALE % "$1")
_DECODE_WORD = tl.constexpr("{ .reg .b32 code; and.b32 code, $1, 0x87FF87FF; " + _SCALE % "code" + " }")
_FOUR_WORDS, _FOUR_FLOATS = tl.constexpr([tl.int16] * 4), tl.constexpr([tl.bfloat16] * 4)
_NIBBLES = tl.constexpr("""{ .reg .b32 high; shr.u32 high, $4, 8;
    lop3.b32 $0, $4, 0x000F000F, $5, 0xEA; lop3.b32 $1, $4, 0x00F000F0, $5, 0xEA;
    lop3.b32 $2, high, 0x000F000F, $5, 0xEA; lop3.b32 $3, high, 0x00F000F0, $5, 0xEA; }""")
_E2M1 = tl.constexpr("""{ .reg .b32 moved, code; and.b32 $0, $4, 0x81C081C0;
    shl.b32 moved, $4, 3; and.b32 $1, moved, 0x81C081C0;
    shl.b32 moved, $4, 6; and.b32 $2, moved, 0x81C081C0;
    shl.b32 moved, $4, 1; and.b32 code, moved, 0x80008000;
    shr.u32 moved, $4, 3; lop3.b32 code, moved, 0x01800180, code, 0xEA;
    shr.u32 moved, $4, 7; lop3.b32 $3, moved, 0x00400040, code, 0xEA; }""")
# Widens four bytes with their signs, and leaves each as the sign and the lowest exponents of a float.
_E4M3 = """{{ .reg .b32 wide; prmt.b32 wide, $2, 0, 0x9180; shl.b32 wide, wide, {0}; and.b32 $0, wide, {1};
    prmt.b32 wide, $2, 0, 0xB3A2; shl.b32 wide, wide, {0}; and.b32 $1, wide, {1}; }}"""
_E4M3_IN_FLOAT16 = tl.constexpr(_E4M3.format(7, "0xBF80BF80"))
_E4M3_IN_BFLOAT16 = tl.constexpr(_E4M3.format(4, "0x87F087F0"))
_UNENTERED_LOOP = tl.constexpr("""{ .reg .pred enters;
    again: setp.eq.s32 enters, $1, -1; @enters nanosleep.u32 1; @enters bra.uni again; }""")
# Given two casts, the compiler does the arithmetic around them in 16 bits, and may fuse the rounding away.
_ROUND = "{ .reg .b16 narrow; cvt.rn.TYPE.f32 narrow, $1; cvt.f32.TYPE $0, narrow; }"
_ROUND_TO_FLOAT16 = tl.constexpr(_ROUND.replace("TYPE", "f16"))
_ROUND_TO_BFLOAT16 = tl.constexpr(_ROUND.replace("TYPE", "bf16"))


@triton.jit
def round_to_float16(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(_ROUND_TO_FLOAT16, "=r,r", [x], tl.float32, True, 1)


@triton.jit
def round_to_bfloat16(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(_ROUND_TO_BFLOAT16, "=r,r", [x], tl.float32, True, 1)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Takes a third of the instructions of Triton's own, by flushing a result below 2 ** -126 to zero."""
    below = 1 + tl.exp2(x * -1.4426950408889634)
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [below], tl.float32, True, 1)


@triton.jit
def unpack(first: tl.tensor, second: tl.tensor, third: tl.tensor, scale: tl.tensor) -> tuple:
    """Decodes four weights from each three words, as does `soar.formats.exact12_codec.quarters`."""
    last = tl.inline_asm_elementwise(_LAST_QUARTER, "=r,r,r,r", [first, second, third], tl.int16, True, 2)
    return (
        tl.inline_asm_elementwise(_DECODE_WORD, "=r,r,r", [first, scale], tl.bfloat16, True, 2),
        tl.inline_asm_elementwise(_DECODE_WORD, "=r,r,r", [second, scale], tl.bfloat16, True, 2),
        tl.inline_asm_elementwise(_DECODE_WORD, "=r,r,r", [third, scale], tl.bfloat16, True, 2),
        tl.inline_asm_elementwise(_MULTIPLY_BFLOAT16, "=r,r,r", [last, scale], tl.bfloat16, True, 2),
    )


@triton.jit
def int4_quarters(words: tl.tensor, offset: tl.constexpr, dtype: tl.constexpr) -> list:
    """Returns each word's four nibbles, the lowest first, each in its place in the low byte of a float `offset`."""
    operands = [words, tl.cast(offset, tl.int16)]
    quarters = tl.inline_asm_elementwise(_NIBBLES, "=r,=r,=r,=r,r,r", operands, _FOUR_WORDS, True, 2)
    return [each.to(dtype, bitcast=True) for each in quarters]


@triton.jit
def e2m1_quarters(words: tl.tensor) -> tuple:
    """Returns the values of each word's four codes, times 2 ** -126. `soar.formats.fp4` has the bits."""
    return tl.inline_asm_elementwise(_E2M1, "=r,=r,=r,=r,r", [words], _FOUR_FLOATS, True, 2)


@triton.jit
def multiply_pairs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiplies floats of 16 bits, two in an instruction, and keeps subnormals."""
    code: tl.constexpr = _MULTIPLY_BFLOAT16 if a.dtype == tl.bfloat16 else "mul.rn.f16x2 $0, $1, $2;"
    return tl.inline_asm_elementwise(code, "=r,r,r", [a, tl.cast(b, a.dtype)], a.dtype, True, 2)


@triton.jit
def multiply_add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    code: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if a.dtype == tl.bfloat16 else "fma.rn.f16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, tl.cast(b, a.dtype), tl.cast(c, a.dtype)], a.dtype, True, 2)


@triton.jit
def e4m3_to_float16(codes: tl.tensor) -> tl.tensor:
    """Converts bytes, on a card that has no instruction for it."""
    return multiply_pairs(tl.inline_asm_elementwise(_E4M3_IN_FLOAT16, "=r,=r,r", [codes], tl.float16, True, 4), 2.0**8)


@triton.jit
def e4m3_to_bfloat16(codes: tl.tensor) -> tl.tensor:
    small = tl.inline_asm_elementwise(_E4M3_IN_BFLOAT16, "=r,=r,r", [codes], tl.bfloat16, True, 4)
    return multiply_pairs(small, 2.0**120)


@triton.jit
def finished(product: tl.tensor) -> tl.tensor:
    """Waits for a product. If one ran on, the next step of its loop could overwrite an operand that is in registers.

    See https://github.com/triton-lang/triton/issues/9433.
    """
    return tl.inline_asm_elementwise("", "=r,0", [product], tl.float32, False, 1)


@triton.jit
def keep_order(number: tl.tensor) -> None:
    """Keeps the assembler from moving instructions across this. It is a loop, which runs only if the number is -1.

    The assembler drops one whose number it has seen before.
    """
    tl.inline_asm_elementwise(_UNENTERED_LOOP, "=r,r", [number], tl.int32, False, 1)


@triton.jit
def fence_on_device() -> None:
    """Makes a program that does not wait see the writes of every kernel that has ended, and nothing older in L1."""
    tl.inline_asm_elementwise("fence.acq_rel.gpu; mov.u32 $0, 0;", "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def fence_with_host() -> None:
    """Makes the host see every write from before this, an earlier kernel's too, ahead of any from after it."""
    tl.inline_asm_elementwise("fence.acq_rel.sys; mov.u32 $0, 0;", "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def set_condition(handle: tl.tensor, value: tl.tensor) -> None:
    """Steers a conditional node of the CUDA graph that is running. One thread calls the driver's function."""
    tl.inline_asm_elementwise(
        """{ .extern .func cudaGraphSetConditional(.param .b64 handle, .param .b32 value);
        .reg .b32 thread; .reg .pred first; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;
        .param .b64 p0; .param .b32 p1; st.param.b64 [p0], $1; st.param.b32 [p1], $2;
        @first call cudaGraphSetConditional, (p0, p1); mov.u32 $0, 0; }""",
        "=r,l,r",
        [handle, tl.cast(value, tl.int32)],
        tl.int32,
        False,
        1,
    )
