"""Threefry-2x32 with 20 rounds, from "Parallel Random Numbers: As Easy as 1, 2, 3" (Salmon, Moraes,
Dror and Shaw, 2011). It needs only what every back end has for int32: sums, shifts and xor."""

from collections.abc import Callable
from typing import Any

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_ROUNDS = 20

Word = Any
"""An int32 that wraps, with Python's operators."""
Shift = Callable[[Word, int], Word]


def threefry(left: Shift, right: Shift, low: Word, high: Word, key0: Word, key1: Word) -> Word:
    """The first word of the block for the counter `(low, high)`. `right` may extend the sign."""
    keys = key0, key1, key0 ^ key1 ^ _PARITY
    a, b = low + key0, high + key1
    for done in range(1, _ROUNDS // 4 + 1):
        for count in _ROTATIONS[(done - 1) % 2]:
            a = a + b
            b = (left(b, count) | (right(b, 32 - count) & ((1 << count) - 1))) ^ a
        a, b = a + keys[done % 3], b + (keys[(done + 1) % 3] + done)
    return a
