"""Chooses the values that get a stage of their own. Every other value is recomputed where it is
read. A stage's value reaches memory only if something outside its kernel reads it."""

from math import inf

from codegen.fuse.attention import nested_values
from codegen.fuse.products import epilogue_ends
from concretize.concrete.attributes import Span
from concretize.concrete.ir import RAGGED, VIEWS, ConcreteGraph, Node
from concretize.graph.ir import INTEGERS
from concretize.graph.ops import SCANS
from concretize.graph.pointwise import DIVISIONS, POINTWISE
from concretize.normalize.ordering import input_updates
from concretize.normalize.verify import REDUCE
from concretize.symbolic.poly import ONE

LIBRARY = frozenset(("matmul", "transfer", "call"))
IN_MEMORY = frozenset(("input", "matmul", "transfer", "result", "empty"))
"""Ops whose value is in memory without any kernel of ours."""

# Costs are in additions for each element.
LOAD = 4
MAX_STAGE_COST = 160
_MAX_RECOMPUTED = 32
_MAX_BROADCAST = 20
_USUAL_TAPS = 2
_COSTS = {"scalar": 0, "full": 0, "copy": 0, "pad": 3, "cat": 4, "gather": 4}


def own_cost(node: Node) -> int:
    if node.op == "window":
        return int(node.attrs.edge != "inside")
    return POINTWISE[node.op].cost if node.op in POINTWISE else _COSTS.get(node.op, 1)


def computed_operands(node: Node) -> tuple[int, ...]:
    """An update does not read the tensor that it writes into."""
    return node.args[1:] if node.op == "update" else node.args


def library_operands(graph: ConcreteGraph) -> set[int]:
    """The tensors that library calls read, and those that these are views of."""
    needed: set[int] = set()
    for position in reversed(range(len(graph.nodes))):
        node = graph.nodes[position]
        if node.op in LIBRARY or (node.op in VIEWS and position in needed):
            needed.update(arg for arg in node.args if graph.nodes[arg].op != "scalar")
    return needed


def _reads_of_each(window: Node) -> float:
    """About how often it reads each element of its operand."""
    span = Span(*window.params)
    step = abs(span.step.constant or 1)
    return (span.taps.constant or _USUAL_TAPS) * float(window.attrs.repeats) / step


def _readers(graph: ConcreteGraph) -> list[float]:
    """How many ops read each value, directly or through views and windows."""
    counts, windowed = [0.0] * len(graph.nodes), [0.0] * len(graph.nodes)
    for position in reversed(range(len(counts))):
        node = graph.nodes[position]
        for arg in set(node.args):
            if node.op == "window" and arg == node.args[0]:
                counts[arg] += _reads_of_each(node) * max(windowed[position], 1)
                windowed[arg] = min(counts[arg], _MAX_RECOMPUTED)
            elif node.op in VIEWS or (node.op == "copy" and windowed[position]):
                counts[arg] += min(counts[position], _MAX_RECOMPUTED)
            else:
                counts[arg] += 1
    return counts


def _long_axes(node: Node) -> int:
    return sum(extent != ONE for extent in node.shape)


def _is_same_along_rows(operand: Node, reader: Node) -> bool:
    """Whether it is broadcast along its reader's innermost axis, and so is outside that loop."""
    long = [axis for axis in reader.order if reader.shape[axis] != ONE]
    return bool(long) and len(operand.shape) == len(reader.shape) and operand.shape[long[-1]] == ONE


def _beneath_views(graph: ConcreteGraph, position: int) -> int:
    while graph.nodes[position].op in ("reshape", "permute", "expand"):
        position = graph.nodes[position].args[0]
    return position


def _may_fail(node: Node) -> bool:
    return node.op == "gather" or (node.op in DIVISIONS and not node.dtype.is_floating_point)


def _next_library_calls(graph: ConcreteGraph) -> list[float]:
    """A `dot` counts as one: a model's memory peaks across either."""
    following = [inf] * (len(graph.nodes) + 1)
    for position in reversed(range(len(graph.nodes))):
        is_library = graph.nodes[position].op in LIBRARY or graph.nodes[position].op == "dot"
        following[position] = position if is_library else following[position + 1]
    return following


def choose_stages(graph: ConcreteGraph) -> dict[int, str]:
    """The stages by node, each with the reason why it is not recomputed."""
    nodes, readers = graph.nodes, _readers(graph)
    last_use = {arg: position for position, node in enumerate(nodes) for arg in node.args}
    overwritten_at = {path[-1]: update for update, path in input_updates(graph).items()}
    stages = {
        p: "a library call reads it" for p in library_operands(graph) if nodes[p].op not in VIEWS
    }
    stages |= {output.root: "it is an output" for output in graph.outputs}
    stages = dict.fromkeys(epilogue_ends(graph), "it ends a product's epilogue") | stages
    costs = [LOAD] * len(nodes)
    hoisted = [0] * len(nodes)
    """The part of its cost that is paid once for each row."""
    checks = [False] * len(nodes)
    widens = [False] * len(nodes)
    """Whether it is computed from integers in memory, as dequantized weights are."""
    moves_only = [True] * len(nodes)
    deadlines = [inf] * len(nodes)
    next_library_call, results = _next_library_calls(graph), set(graph.results())
    held = [0] * len(nodes)
    """Bytes for each element that stay allocated only so that the value can be computed."""

    nested = nested_values(graph)

    def store(position: int, reason: str) -> None:
        if position in nested:
            return
        stages.setdefault(position, reason)
        costs[position], moves_only[position], checks[position] = LOAD, True, False
        hoisted[position] = 0
        widens[position] = nodes[position].dtype in INTEGERS
        deadlines[position] = overwritten_at.get(position, inf)
        stays = position in results or nodes[position].op == "input"
        held[position] = 0 if stays else nodes[position].dtype.itemsize

    for position, node in enumerate(nodes):
        if node.op in IN_MEMORY or node.op in LIBRARY:
            store(position, "")
            continue
        operands = sorted(set(computed_operands(node)), key=costs.__getitem__)
        if node.op in POINTWISE or node.op in ("expand", "window"):
            for arg in operands:
                # A single element is computed before the loops, for less than a launch costs.
                if costs[arg] > _MAX_BROADCAST and 0 < _long_axes(nodes[arg]) < _long_axes(node):
                    store(arg, "it is costly and is broadcast")
        is_product = node.op in ("dot", "nested_dot")
        for arg in (_beneath_views(graph, a) for a in operands if is_product or position in nested):
            if checks[arg]:
                store(arg, "a product reads it, and computing it may fail")
            elif is_product and costs[arg] > _MAX_BROADCAST and not widens[arg]:
                store(arg, "it is costly, and each thread of a product would compute it")
        for arg in reversed(() if is_product or position in nested else operands):
            if (
                costs[arg] > LOAD
                and sum(costs[a] for a in operands) + own_cost(node) > MAX_STAGE_COST
            ):
                store(arg, "its reader's kernel would be too large")
        cost = sum(costs[arg] for arg in operands)
        folds = node.op in VIEWS and cost <= LOAD and moves_only[node.args[0]]
        costs[position] = cost if folds else cost + own_cost(node)
        if node.op in POINTWISE or node.op == "cast":
            hoisted[position] = sum(
                costs[arg] if _is_same_along_rows(nodes[arg], node) else hoisted[arg]
                for arg in operands
            )
        moves = node.op in VIEWS or node.op in ("pad", "window", "copy", "scalar", "full", "iota")
        moves_only[position] = moves and all(moves_only[arg] for arg in operands)
        checks[position] = _may_fail(node) or any(checks[arg] for arg in operands)
        widens[position] = any(widens[arg] for arg in operands)
        deadlines[position] = min((deadlines[arg] for arg in operands), default=inf)
        freed = [
            held[arg]
            for arg in operands
            if last_use[arg] == position
            and (node.op == "reshape" or _long_axes(nodes[arg]) >= _long_axes(node))
        ]
        held[position] = max(freed, default=0) if node.op == "cat" else sum(freed)
        waits = last_use.get(position, 0) > next_library_call[position]
        recomputed = (costs[position] - hoisted[position]) * (readers[position] - 1)
        if node.op in RAGGED:
            store(position, "it has a loop of its own")
        elif position in stages or node.op in REDUCE or node.op in (*SCANS, "update"):
            store(position, "it is a reduction" if node.op != "update" else "it is an update")
        elif node.op == "copy" and node.attrs.stored:
            store(position, "it needs memory of its own")
        elif last_use.get(position, 0) > deadlines[position]:
            store(position, "it reads an input that is overwritten before its last use")
        elif waits and held[position] > node.dtype.itemsize:
            store(position, "its operands would hold more memory across a library call")
        elif recomputed > _MAX_RECOMPUTED and not (moves_only[position] and cost <= 2 * LOAD):
            store(position, "recomputing it for each reader would cost more")
    hosted = IN_MEMORY | {"call", "scalar"}
    return {
        position: reason for position, reason in stages.items() if nodes[position].op not in hosted
    }
