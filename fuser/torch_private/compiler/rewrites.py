"""Dynamo rewrites a few ops, so that a scalar operand may be a tensor. This stops or corrects the
rewrites that change a result."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from fuser.torch_private.compiler.optional import find, replaced

Handler = Callable[..., object]
"""Takes Dynamo's variables. If it gives None, the op is traced as it was written."""

_LOSS = "Dynamo's own forms of addcmul, addcdiv, lerp and full are used"
_VARIABLES = "torch._dynamo.variables"


def _tensors(*variables: Any) -> Iterator[Any]:
    for variable in variables:
        if isinstance(variable, find(f"{_VARIABLES}:TensorVariable", _LOSS)):
            yield variable
        elif isinstance(variable, find(f"{_VARIABLES}:BaseListVariable", _LOSS)):
            yield from _tensors(*variable.items)


def _only_if_needed(stock: Handler) -> Handler:
    """The rewrite rounds each step, so a half type overflows where eager computes in float32."""

    def handler(*args: Any, **kwargs: Any) -> object:
        scalar = kwargs.get("value", args[-1])
        is_half = any(x.dtype in (torch.float16, torch.bfloat16) for x in _tensors(*args))
        return stock(*args, **kwargs) if [*_tensors(scalar)] and not is_half else None

    return handler


def _with_dtype(stock: Handler) -> Handler:
    """The rewrite of `full` always gives the default dtype."""

    def handler(self: Any, tx: Any, size: Any, fill_value: Any, **kwargs: Any) -> object:
        for fill in _tensors(fill_value):
            given = kwargs["dtype"].as_python_constant() if "dtype" in kwargs else None
            if given is None and not (fill.dtype.is_floating_point or fill.dtype.is_complex):
                dtype = fill.dtype if fill.dtype is torch.bool else torch.int64
                kwargs["dtype"] = find(f"{_VARIABLES}:ConstantVariable", _LOSS).create(dtype)
        return stock(self, tx, size, fill_value, **kwargs)

    return handler


@contextmanager
def rewrites_as_in_eager() -> Iterator[None]:
    table = find(f"{_VARIABLES}:TorchInGraphFunctionVariable._get_handlers", _LOSS)
    handlers = table() if table else {}
    corrections = {
        torch.addcdiv: _only_if_needed,
        torch._foreach_lerp_: _only_if_needed,
        torch.full: _with_dtype,
    }
    ours = {op: correct(handlers[op]) for op, correct in corrections.items() if op in handlers}
    with ExitStack() as stack:
        stack.enter_context(patch.dict(handlers, ours))
        # Newer releases find a method in a table, and older ones by its name.
        methods = getattr(find(f"{_VARIABLES}:TensorVariable", _LOSS), "tp_methods", {})
        for name in ("addcmul_", "addcdiv_"):
            if name in methods:
                entry = replace(methods[name], handler=_only_if_needed(methods[name].handler))
                stack.enter_context(patch.dict(methods, {name: entry}))
            else:
                method = f"{_VARIABLES}:TensorVariable.method_{name}"
                stack.enter_context(replaced(method, _only_if_needed, _LOSS))
        yield
