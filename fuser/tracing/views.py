"""Records the ops whose result may share memory with their operand."""

from typing import Any

import torch

from fuser.aten.creation import copied
from fuser.builder.values import Tensor
from fuser.torch_private.schemas import OpOverload
from fuser.tracing.aliases import REPEATING
from fuser.tracing.places import Family, Place, View, ViewCall, view_steps
from fuser.tracing.recording import Arguments, Keywords, Recording
from fuser.tracing.tensor import Traced, refusal

aten = torch.ops.aten


class ViewRecording(Recording):
    def contiguous(self, x: Traced, form: torch.memory_format) -> Traced:
        (order, _) = copied(self.ops, self.value(x), form).node.attrs

        def view(value: Tensor) -> Tensor:
            return self.recorder.tensor("set", [value], order, False)

        return self._viewed(x, view, view(self.value(x)), seems_view=False)

    def _views_have_gradients(self) -> bool:
        """A custom Function makes its views with gradients off."""
        return torch.is_grad_enabled() or not self.autograd

    def _pick(self, x: Traced, indices: list[Tensor | None]) -> Traced:
        axis, index = next((n, item) for n, item in enumerate(indices) if item is not None)
        device = x.device

        def view(value: Tensor) -> Any:
            return self.compute(aten.index.Tensor, (value, indices), {}, device)

        place = self.memory.view(x.place, view, view(self.value(x)))
        place.picked, place.unwritten = True, None
        place.source = x.place, lambda value: self.ops.select(value, axis, 0)
        if self._views_have_gradients():
            place.call = ViewCall(_select, (axis, index), {}, None)
        return self.wrap(place, device)

    def _view(self, op: OpOverload, x: Traced, operands: Arguments, options: Keywords) -> Any:
        device = x.device

        def whole(value: Tensor) -> Any:
            return self.compute(op, (value, *operands[1:]), options, device)

        def part(position: int) -> View:
            return lambda value: whole(value)[position]

        def noted(viewed: Traced, position: int | None = None) -> Traced:
            if op is aten.detach.default or (self._views_have_gradients() and op.is_view):
                viewed.place.call = ViewCall(op, operands[1:], options, position)
            return viewed

        result = whole(operands[0])
        if not isinstance(result, Tensor):
            return [noted(self._viewed(x, part(i), item), i) for i, item in enumerate(result)]
        reshapes = any(node.op == "reshape" for node in view_steps(operands[0], result) or ())
        # Autograd turns `reshape` into `view`, whatever the real layout.
        sure = not reshapes or (op is aten.view.default and not self.autograd)
        viewed = noted(self._viewed(x, whole, result, seems_view=None if sure else True))
        if op in REPEATING:
            viewed.place.repeats = viewed.place.under_repeats = True
        elif op is aten.view.dtype:
            back, dtype = aten.view_copy.dtype, x.dtype
            viewed.place.retype_back = lambda value: self.compute(back, (value, dtype), {}, device)
        return viewed

    def _viewed(
        self, x: Traced, view: View, result: Tensor, seems_view: bool | None = None
    ) -> Traced:
        """`seems_view` is given if it may be a copy, and is what autograd takes it for."""
        parent, tracked = x.place, self.autograd and x.requires_grad

        def shares_memory() -> bool:
            base = self.memory.layout(parent)
            return self.layouts.is_view(base, result if base is seen else view(base))

        def is_view() -> bool:
            answer = shares_memory()
            if tracked and answer != seems_view:
                self.misjudged_view = True
                raise refusal(
                    "jit cannot take the gradient of a write next to a `reshape` that copies, or a "
                    "`contiguous` that does not. Write to a `clone`"
                )
            return answer

        seen = parent.value
        if self.decides_views and tracked and seems_view and not shares_memory():
            place = Place(result, Family())
            self.false_views.add(place.family)
        else:
            place = self.memory.view(parent, view, result, None if seems_view is None else is_view)
        return self.wrap(place, x.device)


def _select(x: torch.Tensor, axis: int, index: torch.Tensor) -> torch.Tensor:
    return x.select(axis, int(index))
