"""Runs a trace's forward and backward fusions as one node of autograd."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from concretize.errors import TraceError
from fuser.service.parts import Plans
from fuser.torch_private.names import BACKWARD_HOOKS
from fuser.torch_private.tensors import base_of, direct_apply
from fuser.tracing.unused import (
    Backward,
    restricted,
)


@dataclass(frozen=True)
class Differentiated:
    """A trace's forward and backward fusions, and what passes between them."""

    forward: Plans
    backward: Backward
    """Takes what is saved, then the gradients of the `differentiable` outputs."""
    visible: int
    """How many of the forward outputs are the function's own."""
    differentiable: tuple[int, ...]
    views_inputs: frozenset[int]
    saved: tuple[int, ...]
    """Positions among the forward inputs followed by the forward outputs."""
    masks: tuple[int, ...]
    """For each node of `backward`, a bit for each incoming gradient that it depends on."""
    reached: dict[int, int]
    """For each input, a bit for each incoming gradient that autograd passes on to it."""
    feeds: dict[int, int]
    """For each output that others are computed from, a bit for each of their gradients."""
    _restricted: dict[int, Backward] = field(default_factory=dict)

    def backward_given(self, present: int) -> Backward:
        """`present` has a bit for each of the `differentiable` outputs that has a gradient."""
        if present + 1 == 1 << len(self.differentiable):
            return self.backward
        if present not in self._restricted:
            self._restricted.setdefault(
                present, restricted(self.backward, self.masks, self.reached, present)
            )
        return self._restricted[present]

    @cached_property
    def constant(self) -> tuple[int, ...]:
        """The function's own outputs that have no gradient."""
        return tuple(i for i in range(self.visible) if i not in self.differentiable)

    def run(self, inputs: Sequence[object]) -> object:
        return _apply(self, *inputs)


def _execute(plans: Plans, inputs: Sequence[object]) -> list[Any]:
    outputs = plans.recent(inputs)
    return outputs if type(outputs) is list else plans.run(inputs)


def _refuse_hooks(
    program: Differentiated, feeding: Sequence[weakref.ref[torch.Tensor]], present: int
) -> None:
    """The gradient that one output sends to another stays inside the fusion, unseen by a hook."""
    for (position, bits), reference in zip(program.feeds.items(), feeding):
        x = reference() if bits & present else None
        if x is not None and (x.retains_grad or getattr(x, BACKWARD_HOOKS)):
            raise TraceError(
                f"`{program.forward.name}` is a jit function that computes other outputs from its "
                f"output {position}, so a hook or `retain_grad` on that one would miss a part of "
                "its gradient. Split the function there, or call its `__wrapped__`."
            )


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Differentiated, *inputs: object) -> tuple[object, ...]:
        outputs = _execute(program.forward, inputs)
        for position in program.differentiable:
            # Autograd forbids writing to a view that a Function returns.
            if base_of(outputs[position]) is not None and position not in program.views_inputs:
                outputs[position] = outputs[position].detach()
        pool = [*inputs, *outputs]
        tensors, numbers = [], []
        for slot, position in enumerate(program.saved):
            item = pool[position]
            if not isinstance(item, torch.Tensor):
                numbers.append((slot, item))
            else:
                tensors.append(item)
        kinds = None
        if len(program.differentiable) > 1:  # then only some may get a gradient
            kinds = [
                (x.shape, x.dtype, x.device)
                for x in map(outputs.__getitem__, program.differentiable)
            ]
            ctx.feeding = [weakref.ref(outputs[position]) for position in program.feeds]
        ctx.state = program, len(inputs), numbers, kinds
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        if program.constant:
            constant = [outputs[position] for position in program.constant]
            ctx.mark_non_differentiable(*[x for x in constant if isinstance(x, torch.Tensor)])
        return tuple(outputs[: program.visible])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[object, ...]:
        program, count, numbers, kinds = ctx.state
        if torch.is_grad_enabled():
            raise TraceError(
                f"`{program.forward.name}` is a jit function, whose gradient cannot be "
                "differentiated again. With `create_graph=True`, call its `__wrapped__`."
            )
        inputs = list(ctx.saved_tensors)
        for slot, number in numbers:
            inputs.insert(slot, number)
        results: list[Any] = [None] * (count + 1)
        present = 0
        for number, position in enumerate(program.differentiable):
            grad = grads[position]
            if grad is not None:
                present |= 1 << number
            elif kinds:
                shape, dtype, device = kinds[number]
                grad = torch.zeros((), dtype=dtype, device=device).expand(shape)
            inputs.append(grad)
        if not present:
            return tuple(results)
        if program.feeds:
            _refuse_hooks(program, ctx.feeding, present)
        plans, receivers, _ = program.backward_given(present)
        for receiver, grad in zip(receivers, _execute(plans, inputs)):
            results[receiver + 1] = grad
        return tuple(results)


_apply = direct_apply(_Fused)
