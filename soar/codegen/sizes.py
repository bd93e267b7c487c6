"""Arithmetic on the sizes of tiles and grids."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (max(at_least, 1) - 1).bit_length()
