"""torch's formulas for ops in terms of simpler ones."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from fuser.torch_private.compiler.optional import find


def core_decompositions(more: Iterable[str]) -> dict[Any, Callable[..., Any]]:
    """Those that give core ATen, and those of the ops named."""
    extra = get_decompositions([getattr(torch.ops.aten, name) for name in more])
    core = find("torch._decomp:_core_aten_decompositions_post_autograd", "tracing will be slower")
    return {**(core or core_aten_decompositions)(), **extra}


def dynamos_fma() -> list[Any]:
    """`prims.fma`, if this release has it. It exists only once its module has been imported."""
    fma = find("torch._inductor.inductor_prims:fma", "an update scaled by a tensor may not fuse")
    return [fma] if fma else []
