"""Keeps a float that changes between calls a number, as it is in eager.

Dynamo passes such a float in a tensor, and reads it back with `item`. torch would then rewrite its
uses as ops on tensors, which drops `alpha=`, rounds ints to float32 and changes the type that a
comparison is made in. Fusions take numbers, so that pass is replaced by one that only fixes the
floats which must be constants.
"""

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._pytree import tree_leaves

from fuser.torch_private.compiler.optional import find, replaced
from fuser.torch_private.compiler.symbols import expression, hint, literal

aten = torch.ops.aten

_CHOOSE_BY_VALUE = (aten.pow.Tensor_Scalar, aten.linalg_vector_norm.default)
"""Ops whose second operand selects a formula."""
_POWERS = (operator.pow, operator.ipow, torch.pow, "pow", "pow_")
_SLOWER = "floats that never change will still be passed on each call"


def fix_numbers_in_powers(module: GraphModule) -> None:
    """Autograd's formulas for `pow` take no symbolic base, and no symbolic int as exponent."""
    for node in module.graph.nodes:
        if node.target not in _POWERS or not getattr(_example(node), "requires_grad", False):
            continue
        for position, operand in enumerate(map(_example, node.args)):
            if isinstance(operand, torch.SymInt) and hint(operand) is not None:
                guard_scalar(operand)
            elif isinstance(operand, torch.SymFloat) and not position:
                for number in _float_inputs(module):
                    if expression(number) in expression(operand).free_symbols:
                        guard_scalar(number)


def _example(argument: object) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def _float_inputs(module: GraphModule) -> list[torch.SymFloat]:
    inputs = module.graph.find_nodes(op="placeholder")
    numbers = [getattr(_example(node), "item_memo", None) for node in inputs]
    return [x for x in numbers if isinstance(x, torch.SymFloat) and hint(x) is not None]


def drop_fixed_floats(module: GraphModule) -> None:
    """Has Dynamo trace again without the float inputs that it has guarded to one value, such as a
    norm's `eps`. Each would cost a tensor on every call."""
    state = find("torch._dynamo.symbolic_convert:TensorifyState", _SLOWER)
    restart = find("torch._dynamo.exc:TensorifyScalarRestartAnalysis", _SLOWER)
    if state is None or restart is None:
        return
    fixed = [x for x in _float_inputs(module) if literal(x) is not None]
    names = [name for x in fixed if not state.should_specialize(name := str(x.node._expr))]
    for name in names:
        state.specialize(name)
    if names:
        raise restart


def _reads(module: GraphModule) -> Iterator[Node]:
    """The nodes that take a float out of the tensor that it was passed in."""
    for node in module.graph.find_nodes(
        op="call_function", target=aten._local_scalar_dense.default
    ):
        number = node.meta.get("val")
        is_known = isinstance(number, float | torch.SymFloat) and hint(number) is not None
        if is_known and node.all_input_nodes[0].op == "placeholder":
            yield node


def _fix_constants(module: GraphModule, *unused: object) -> None:
    numbers = [node.meta["val"] for node in _reads(module)]
    if not numbers:
        return
    needed: set[Any] = set()
    for node in module.graph.nodes:
        tensors = [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]
        uses = [size for x in tensors if not x.is_nested for size in x.shape]
        if node.target in _CHOOSE_BY_VALUE:
            uses += [x.meta["val"] for x in node.args[1:2] if isinstance(x, Node)]
        needed.update(*(expression(x).free_symbols for x in uses if not isinstance(x, int)))
    for number in numbers:
        if expression(number) in needed:
            guard_scalar(number)


def floats_as_numbers() -> AbstractContextManager[object]:
    name = "torch._functorch._aot_autograd.graph_compile:tensorify_python_scalars"
    return replaced(name, lambda stock: _fix_constants, "floats may be rounded unlike eager's")


def mark_float_reads(module: GraphModule) -> None:
    """Tells them apart from the `item` that waits for a tensor's data."""
    for node in list(_reads(module)):
        node.target = float
