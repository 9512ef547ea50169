"""Compares a call's outputs with those that the user expects, about as closely as nvFuser does."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from concretize.errors import MismatchError, Source, located
from fuser.reference.numerics import same
from fuser.service.parts import PartedPlans, Plans


def longest_sums(plans: Plans, inputs: Sequence[Any]) -> list[int]:
    """For each output, the most terms that any op on the way to it combines."""
    if isinstance(plans, PartedPlans):  # whose sizes are known only as it runs
        largest = max((x.numel() for x in inputs if isinstance(x, torch.Tensor)), default=1)
        return [largest] * len(plans.graph.outputs)
    graph, terms = plans.concretize(inputs).graph, list[int]()
    for node in graph.nodes:
        axes = (-1,) if node.op == "matmul" else getattr(node.attrs, "axes", ())
        count = math.prod(graph.symbols.value(graph.nodes[node.args[0]].shape[a]) for a in axes)
        terms.append(max(count, *(terms[arg] for arg in node.args), 1))
    return [terms[output.node] for output in graph.outputs]


def _tolerances(dtype: torch.dtype, terms: int) -> tuple[float, float]:
    """Absolute and relative. float64 gets float32's, since references are often made in that."""
    if dtype.itemsize >= 4:
        relative = 32 * torch.finfo(torch.float32).eps
    else:
        relative = 8 * torch.finfo(dtype).eps if terms > 1 else torch.finfo(torch.bfloat16).eps
    return relative * math.sqrt(terms), relative


def _fault(actual: torch.Tensor, expected: torch.Tensor, terms: int) -> str | None:
    is_exact = not (actual.is_floating_point() or actual.is_complex())
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, but its reference has {list(expected.shape)}."
    if actual.dtype is not expected.dtype and not is_exact:
        return f"has dtype {actual.dtype}, but its reference has {expected.dtype}."
    if actual.dtype.itemsize == 1 and not is_exact:
        actual, expected = actual.bfloat16(), expected.bfloat16()
    wrong, allowed = ~same(actual, expected), ""
    if not is_exact:
        absolute, relative = _tolerances(actual.dtype, terms)
        wrong &= ~torch.isclose(actual, expected, relative, absolute)
        allowed = f" The error may be {absolute:.3g} plus {relative:.3g} of the reference."
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return (
        f"differs in {int(wrong.sum())} of {wrong.numel()} elements. The first, at {list(at)}, is "
        f"{actual[at].item()}, but its reference is {expected[at].item()}.{allowed}"
    )


def compare(
    outputs: Sequence[Any],
    references: Sequence[Any],
    sums: Sequence[int],
    sources: Sequence[Source],
) -> None:
    if len(outputs) != len(references):
        raise MismatchError(
            f"the fusion has {len(outputs)} outputs, but {len(references)} references were given."
        )
    faults = []
    for number, (output, reference) in enumerate(zip(outputs, references)):
        actual = torch.as_tensor(output)
        expected = torch.as_tensor(reference, device=actual.device).detach()
        if fault := _fault(actual, expected, sums[number]):
            faults.append(located(f"output {number} {fault}", sources[number]))
    if faults:
        raise MismatchError("\n".join(["the fusion differs from its references.", *faults]))
