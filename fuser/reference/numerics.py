"""The rule for accuracy: no further from float64 than twice eager's error, plus a few ulps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from concretize.graph.ir import Node
from concretize.graph.pointwise import POINTWISE

ULPS = 4
NUDGED_RUNS = 4
"""In one run, two nudges may cancel."""
_APPROXIMATED = {name for name, row in POINTWISE.items() if row.cost > 2} - {
    *("trunc_div", "floor_divide", "fmod", "remainder")
}


def nudge(coins: torch.Generator, node: Node, operands: Sequence[Tensor], value: object) -> object:
    """Moves the result of each inexact op by an ulp, which for a sum is an ulp of its terms.

    Where terms cancel, an ulp of the output says little, and eager may be exact by luck.
    """
    if not isinstance(value, Tensor) or not node.dtype.is_floating_point or not value.numel():
        return value
    if node.op in ("sum", "mean"):
        axes, keepdim = node.attrs
        scale = torch.linalg.vector_norm(operands[0], 2, axes or None, keepdim)
        scale = scale * (value.numel() / max(operands[0].numel(), 1) if node.op == "mean" else 1)
    elif node.op == "cumsum" and node.attrs.axes:
        scale = operands[0].square().cumsum(node.attrs.axes[0]).sqrt()
    elif node.op in _APPROXIMATED or node.op in ("prod", "var", "std", "softmax", "log_softmax"):
        scale = value.abs()
    else:
        return value
    upward = torch.rand(value.shape, generator=coins, device="cpu") < 0.5
    step = scale.nan_to_num(0, 0, 0) * torch.finfo(node.dtype).eps
    return value + torch.where(upward.to(value.device), step, -step)


def same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | ((a != a) & (b != b))


def _largest(x: Tensor) -> Tensor:
    return x.abs().nan_to_num(0, 0, 0).max()


def inaccuracy(actual: Tensor, eager: Tensor, exact: Tensor, *nudged: Tensor) -> str | None:
    """Describes the elements that break the rule, if any do."""
    wrong = ~torch.stack([same(actual, other) for other in (eager, exact, *nudged)]).any(0)
    allowance = ""
    if actual.dtype.is_floating_point and wrong.any():
        info = torch.finfo(actual.dtype)
        ulp = info.eps * exact.abs().clamp(min=info.tiny).nan_to_num(0, 0, 0)
        spread = 2 * _largest(eager.double() - exact) + ULPS * _largest(torch.stack(nudged) - exact)
        wrong &= ~((actual.double() - exact).abs() <= spread + ULPS * ulp)
        allowance = f" The error may be {spread:.3g} plus {ULPS} ulps."
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return (
        f"differs in {int(wrong.sum())} of {wrong.numel()} elements. The first, at {list(at)}, "
        f"is {actual[at].item()}, but eager gives {eager[at].item()}, "
        f"and a float64 reference gives {exact[at].item()}.{allowance}"
    )
