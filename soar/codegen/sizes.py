"""Arithmetic on the sizes of tiles and grids."""

from soar.runtime.errors import SoarError


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (max(at_least, 1) - 1).bit_length()


def check_indexable(rows: int, width: int) -> None:
    """Refuses an activation that kernels, which index with 32 bits, cannot reach the end of."""
    if rows * width >= 2**31:
        raise SoarError(f"For this model, max_num_batched_tokens must be under {2**31 // width // 1024 * 1024}.")
