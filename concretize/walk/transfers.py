"""Copies between devices. A number that the CPU holds in a tensor needs none: kernels are given it
as an argument, and repeat the arithmetic that was done on it."""

from concretize.concrete import ir as concrete
from concretize.concrete.attributes import Taken
from concretize.graph.attributes import Transfer
from concretize.graph.ir import CPU, DTYPES, Node, kind_of
from concretize.graph.ops import NUMBER_TYPES
from concretize.graph.pointwise import DIVISIONS, POINTWISE
from concretize.symbolic.symbols import Definition
from concretize.walk.orders import preserved_order
from concretize.walk.state import Number, Tensor, Walk, rule

_REPEATABLE = POINTWISE.keys() | {"cast", "set", "full"}


def _can_repeat(walk: Walk, node: concrete.Node) -> bool:
    if node.op in DIVISIONS and not node.dtype.is_floating_point:
        return False  # by zero, the CPU raises, where a GPU would stop for good
    return node.op in _REPEATABLE and not any(walk.nodes[arg].shape for arg in node.args)


def _fetched(walk: Walk, position: int) -> int:
    node = walk.nodes[position]
    if node.op != "input":
        return walk.fresh("transfer", [position], node.dtype, (), attrs=Transfer(False)).node
    number, dtype = node.attrs.number, NUMBER_TYPES[kind_of(node.dtype)]
    name = f"{walk.dynamic.inputs[number].name}.item()"
    item = walk.symbols.define(Definition("item", (), number), 0, name)
    return walk.fresh("full", [walk.scalar_node(Number(item, dtype))], node.dtype, ()).node


def _repeated(walk: Walk, root: int) -> int:
    """The value of a CPU node of rank 0, on the current op's device."""
    device, done, pending = walk.dynamic.nodes[walk.position].device, walk.repeated, [root]
    while pending:
        position = pending.pop()
        node = walk.nodes[position]
        if (position, device) in done:
            continue
        if node.op == "scalar":
            done[position, device] = position
        elif not _can_repeat(walk, node):
            done[position, device] = _fetched(walk, position)
        elif missing := [arg for arg in node.args if (arg, device) not in done]:
            pending += [position, *missing]
        else:
            args = tuple(done[arg, device] for arg in node.args)
            done[position, device] = len(walk.nodes)
            walk.nodes.append(node._replace(args=args, device=device))
    return done[root, device]


@rule("transfer")
def _transfer(walk: Walk, node: Node, x: Tensor) -> Tensor:
    has_kernels = getattr(node.device, "type", None) != "meta"
    if not x.shape and walk.nodes[x.node].device == CPU and x.dtype in DTYPES and has_kernels:
        return walk.fresh("set", [_repeated(walk, x.node)], x.dtype, (), attrs=Taken(is_view=False))
    return walk.fresh("transfer", [x.node], x.dtype, x.shape, preserved_order(x), node.attrs)
