"""Fills a `functools` cache for a call that is made up, as a warm-up's is, and so cannot run.

The cached function then runs outside the one that calls it, and before its time. That gives the
same only if it takes no gradient, draws no random number, and follows no write of its caller's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser.aten.library import is_random
from fuser.torch_private import modes, pytree
from fuser.torch_private.schemas import OpOverload


class _DependsOnItsCall(BaseException):
    """No Exception, so that the cached function does not catch it."""


def _run_if_timeless(op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> Any:
    tensors = (x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
    if is_random(op) or any(x.requires_grad for x in tensors):
        raise _DependsOnItsCall
    return op(*args, **kwargs)


def try_to_fill(fill: Callable[[], object]) -> bool:
    try:
        with modes.dispatch_mode(_run_if_timeless):
            fill()
    except (_DependsOnItsCall, Exception):  # noqa: BLE001  its caller may expect that error
        return False
    return True
