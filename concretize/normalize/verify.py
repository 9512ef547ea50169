"""Checks a normalized graph, so that a faulty pass stops the compile instead of misleading it."""

from concretize.concrete.ir import RAGGED, VIEWS, ConcreteGraph, Node
from concretize.errors import CompileError, located
from concretize.graph.ops import SCANS
from concretize.graph.pointwise import POINTWISE
from concretize.symbolic.facts import Equalities
from concretize.symbolic.poly import ONE

REDUCE = frozenset(("sum", "prod", "amax", "amin", "dot"))
_OTHERS = {"input", "scalar", "full", "iota", "empty", "copy", "cast", "pad", "cat", *SCANS}
_OTHERS |= {"window", "gather", "update", "matmul", "transfer", "call", "result"}
PRIMITIVES = frozenset(POINTWISE.keys() | VIEWS | REDUCE | RAGGED | _OTHERS)
_SAME_TYPE = (
    VIEWS
    | REDUCE - {"dot"}
    | {"copy", "pad", "window", "cat", *SCANS, "gather", "update", "matmul"}
)


def _problem(graph: ConcreteGraph, position: int, node: Node, equalities: Equalities) -> str | None:
    if node.op not in PRIMITIVES:
        return "it is not a primitive"
    if not all(0 <= arg < position for arg in node.args):
        return "an operand comes after it"
    if sorted(node.order) != list(range(len(node.shape))):
        return "its order does not list each axis once"
    operands = [graph.nodes[arg] for arg in node.args]
    crosses = node.op in ("transfer", "call", "result", "scalar")
    if not crosses and any(x.device != node.device for x in operands if x.op != "scalar"):
        return "it reads memory of another device"
    if node.op != "call" and any(x.is_empty for x in (node, *operands)) and node.op != "copy":
        return None if node.op in ("full", "input") else "it computes with an empty tensor"
    if node.op in _SAME_TYPE and operands[0].dtype is not node.dtype:
        return "it changes its operand's type"
    if node.op in POINTWISE or node.op in ("copy", "cast", "expand"):
        for operand in (x for x in operands if x.shape and x.shape != node.shape):
            pairs = zip(reversed(operand.shape), reversed(node.shape))
            if len(operand.shape) > len(node.shape) or not all(
                a == ONE or equalities.hold(a, b) for a, b in pairs
            ):
                return "an operand does not broadcast to it"
    return None


def verify(graph: ConcreteGraph) -> ConcreteGraph:
    """It trusts what the guard proves, and never the values of the call at hand."""
    equalities = Equalities(graph.symbols.facts)
    for position, node in enumerate(graph.nodes):
        problem = _problem(graph, position, node, equalities)
        if problem:
            message = f"internal error: node {position} (`{node.op}`) is malformed: {problem}."
            raise CompileError(located(message, node.source))
    return graph
