"""Checks and measures the tensors of a plan that has very many, such as an optimizer's.

In Python that takes half a microsecond for each. But most are the same from call to call, so they
go in groups, and a group that torch's native check finds unchanged is not looked at again.
"""

from collections.abc import Callable
from typing import Any

import torch

GROUP = 48
"""A plan with fewer tensors checks them in line."""

Measure = Callable[..., Any]
"""Gives a tuple of its tensors' sizes and the like, or an int if one is of the wrong kind."""
Matcher = Callable[..., Callable[..., bool]]
"""Takes tensors, and gives a test of whether others differ from those in their contents only."""


def _nothing_matches(*tensors: object) -> bool:
    return False


def remembering(measure: Measure, matcher: Matcher) -> Measure:
    """Where a group keeps changing, it is remembered ever more rarely."""
    grad_enabled, in_inference = torch.is_grad_enabled, torch.is_inference_mode_enabled
    last: tuple[Callable[..., bool], tuple[bool, ...], tuple[int, ...]] = _nothing_matches, (), ()
    misses = 0

    def recall(*tensors: object) -> object:
        nonlocal last, misses
        matches, modes, known = last
        now = grad_enabled(), in_inference()  # they decide what may be written
        if modes == now and matches(*tensors):
            return known
        found = measure(*tensors)
        if type(found) is tuple:
            misses += 1
            if not misses & (misses - 1):
                last = matcher(*tensors), now, found
        return found

    return recall
