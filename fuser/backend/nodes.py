"""Questions about the nodes of an FX graph of ATen ops."""

import operator
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, TypeGuard

import torch
from torch.fx import Graph, Node

from concretize.errors import TORCH_FILES, UNKNOWN_SOURCE, Source
from concretize.graph.ir import DTYPES, MAX_RANK
from fuser.aten import LOWERINGS
from fuser.aten.devices import ALIASES, opaque_arguments, opaque_results
from fuser.torch_private import schemas
from fuser.torch_private.compiler import symbols
from fuser.torch_private.tensors import is_lazy

NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)

_FRAME = re.compile(r'File "(.*)", line (\d+)')


def example(node: Node) -> Any:
    """The fake tensor, symbolic number or sequence of them that tracing gave."""
    return node.meta.get("val")


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    for item in value if isinstance(value, list | tuple) else (value,):
        if isinstance(item, torch.Tensor):
            yield item


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a kernel can read it."""
    return (
        tensor.dtype in DTYPES
        and tensor.layout == torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and tensor.ndim <= MAX_RANK
        and not (tensor.is_nested or is_lazy(tensor))
    )


def has_effects(node: Node) -> bool:
    """Whether it must run even if its results are unused, and keep its place among its like."""
    op = node.target
    if not schemas.is_op(op):
        return isinstance(op, schemas.OperatorBase) or node.is_impure()
    schema = schemas.schema_of(op)
    if op.namespace not in ("aten", "prims") or schema.written or not schema.results:
        return True
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = {**dict(zip(schema.names, node.args)), **node.kwargs}
    return "dropout_p" not in schema.names or bool(given.get("dropout_p"))


def can_be_call(op: object) -> TypeGuard[schemas.OpOverload]:
    """Whether it leaves its operands alone, and returns fresh tensors."""
    if not schemas.is_op(op) or schemas.schema_of(op).aliases:
        return False
    return "c10d" not in op.namespace and op.namespace != "profiler"


def picks(node: Node) -> list[tuple[Node, int]]:
    """The nodes that take one result of `node`, each with its position."""
    chosen = [(user, user.args[-1]) for user in node.users if user.target is operator.getitem]
    return [(user, position) for user, position in chosen if isinstance(position, int)]


def viewed(node: Node) -> Node | None:
    """The node whose memory this one shares, if it is a view."""
    if node.op != "call_function" or not node.args or not isinstance(node.args[0], Node):
        return None
    picked = node.target is operator.getitem
    return node.args[0] if schemas.is_view_op((node.args[0] if picked else node).target) else None


def escaping(graph: Graph) -> set[Node]:
    """The nodes whose memory the caller gets to see: the outputs and what they are views of."""
    found = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node in found and (base := viewed(node)) is not None:
            found.add(base)
    return found


def own_device(graph: Graph) -> torch.device:
    """The first GPU that it uses, or else the CPU."""
    devices = (x.device for node in graph.nodes for x in tensors_in(example(node)))
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def opaque(graph: Graph) -> set[Node]:
    """The nodes that hold attention's seeds, and so are on no known device."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        found.update(pick for pick, n in picks(node) if n in opaque_results(node.target))
        for position, name in opaque_arguments(node.target).items():
            given = node.args[position] if position < len(node.args) else node.kwargs.get(name)
            found.update([given] if isinstance(given, Node) else [])
        if node in found and node.target in ALIASES:
            found.update(node.all_input_nodes)
    for node in graph.nodes:
        if node.target in ALIASES and node.args[0] in found:
            found.add(node)
    return found


def number_arithmetic(graph: Graph) -> set[Node]:
    """The ops that compute a CPU tensor of rank 0 from nothing but numbers and inputs of that
    kind which stay as they are. A symbolic float arrives in this form."""
    sources: set[Node] = set()
    for node in graph.nodes:
        model = example(node)
        if not (isinstance(model, torch.Tensor) and model.is_cpu and not model.ndim):
            continue
        if node.op == "call_function":
            operands = (x for x in node.all_input_nodes if not isinstance(example(x), NUMBERS))
            steady = node.target in LOWERINGS and all(x in sources for x in operands)
        else:
            steady = not any(map(has_effects, node.users))
        sources.update([node] if steady and is_plain(model) else [])
    return {node for node in sources if node.op == "call_function"}


def dense_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its axes as they lie in memory, outermost first."""
    strides = [symbols.hint(stride) for stride in tensor.stride()]
    sizes = [symbols.hint(size) or 0 for size in tensor.shape]
    known = [stride for stride in strides if stride]
    if len(known) < tensor.ndim:
        return tuple(range(tensor.ndim))
    # Of two axes with one stride, eager takes the longer for the outer.
    return tuple(sorted(range(tensor.ndim), key=lambda axis: (-known[axis], -sizes[axis])))


def reads_dense(node: Node) -> bool:
    """Whether its first operand, before any cast, was traced as row-major or channels-last."""
    x = node.all_input_nodes[0]
    x = x.all_input_nodes[0] if x.target is torch.ops.aten._to_copy.default else x
    sizes, strides = (
        [symbols.hint(n) for n in row] for row in (example(x).shape, example(x).stride())
    )
    if None in sizes or None in strides:
        return False
    model = torch.empty_strided(sizes, strides, device="meta")
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    inner = formats.get(model.ndim, torch.contiguous_format)
    return model.is_contiguous() or model.is_contiguous(memory_format=inner)


@lru_cache(maxsize=4096)
def _innermost(trace: str) -> Source:
    frames = [Source(file, int(line)) for file, line in _FRAME.findall(trace)]
    users = [frame for frame in frames if not frame.file.startswith(TORCH_FILES)]
    return (users or frames or [UNKNOWN_SOURCE])[-1]


def source_of(node: Node) -> Source:
    """The user's line."""
    return _innermost(node.meta.get("stack_trace") or "")
