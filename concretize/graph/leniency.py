"""Numbers that some versions of eager refuse and later ones take. The installed one is asked."""

from collections.abc import Callable

import torch


def _accepts(call: Callable[[torch.Tensor], object]) -> bool:
    try:
        call(torch.zeros(2, dtype=torch.int8, device="cpu"))
    except RuntimeError:
        return False
    return True


FILLS_TRUNCATE_FIRST = _accepts(lambda x: x.fill_(127.5))
"""A float may pass an integer type's maximum by less than 1."""
CLAMP_IGNORES_FAR_BOUNDS = _accepts(lambda x: x.clamp(-300, 300))
"""An int bound may lie outside the type, on the side where it changes nothing."""
