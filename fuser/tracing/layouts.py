"""Questions about memory layout. Concretization already knows eager's rules, so it is asked."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from concretize.concrete.ir import ConcreteGraph
from concretize.errors import located
from concretize.graph.ir import Graph, Input, Node
from concretize.graph.parts import READS
from concretize.symbolic.overlap import overlaps_itself
from concretize.walk.walk import concretize
from fuser.builder.ops import Ops
from fuser.builder.values import Tensor
from fuser.tracing.numbers import number
from fuser.tracing.sizes import Sizes
from fuser.tracing.terms import NeedsData, Term

REMEMBERED_SHAPES = 1024
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
"""By rank."""
_ROW_MAJOR = ("full", "iota", "matmul", "softmax", "log_softmax")


def _shares_memory(graph: ConcreteGraph) -> bool:
    first, second = graph.outputs
    return first.root == second.root


def _strides(graph: ConcreteGraph) -> tuple[int, ...]:
    (output,) = graph.outputs
    if output.view is None:  # it has no elements
        return (1,) * len(graph.nodes[output.node].shape)
    return tuple(graph.symbols.value(stride) for stride in output.view[1].strides)


QUESTIONS = {"is a view": _shares_memory, "strides": _strides}


def lies_in_format(
    shape: tuple[int, ...], strides: tuple[int, ...], form: torch.memory_format
) -> bool:
    return torch.empty_strided(shape, strides, device="meta").is_contiguous(memory_format=form)


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def has_channels_inside(strides: Sequence[int]) -> bool:
    # Row-major strides fail the first comparison, which is then their only guard.
    return bool(strides[1] < strides[-1] <= strides[-2] and strides[1] > 0)


class Layouts:
    def __init__(self, ops: Ops, sizes: Sizes) -> None:
        self._ops, self._sizes, self._terms = ops, sizes, sizes.terms
        self.inputs: dict[int, tuple[Term, Term, Term]] = {}
        """The shape, strides and contiguity of each tensor input, by node."""
        self.in_backward = False
        """Guards run before the forward pass, when no gradient's layout is known."""
        self.tangents: set[int] = set()
        """The nodes of the incoming gradients."""
        self.is_recomputing: Callable[[], bool] = lambda: False
        """Whether a checkpoint is running its function again, which must go as it did before."""
        self.is_in_formula: Callable[[], bool] = lambda: True
        """Whether one of autograd's own is asking. Those count on contiguous tensors."""
        self._after_read: list[bool] = []

    def _is_unknown(self, tensor: Tensor) -> bool:
        """It is then taken to be contiguous."""
        if not self.in_backward or self.is_recomputing():
            return False
        return self.is_in_formula() or self._follows_a_read(tensor)

    def _known_contiguous(self, tensor: Tensor) -> Term | None:
        """A cheap term that, if true, says that `tensor` is contiguous."""
        if self._is_unknown(tensor):
            return self._terms.constant(True)
        nodes, position = self._ops.recorder.nodes, tensor.position
        while nodes[position].op in ("reshape", "squeeze", "unsqueeze", "slice_scatter"):
            position = nodes[position].args[0]
        node = nodes[position]
        if node.op in _ROW_MAJOR or (
            node.op == "set" and node.attrs.order == (*range(node.rank or 0),)
        ):
            return self._terms.constant(True)
        return self.inputs[position][2] if position in self.inputs else None

    def is_known_dense(self, tensor: Tensor) -> bool:
        """Whether it is plainly row-major, or the result of a library call."""
        node = tensor.node
        source = self._ops.recorder.wrap(node.args[0]) if node.op == "cast" else tensor
        known = self._known_contiguous(source)
        return source.node.op == "result" or bool(known and self._terms.decide(known))

    def is_view(self, base: Tensor, result: Tensor) -> bool:
        """Whether `result`, a reshape of `base` or `base` in some format, shares its memory."""
        known = self._known_contiguous(base)
        node = result.node
        row_major = node.op != "set" or node.attrs.order == tuple(range(result.ndim))
        if row_major and known and self._terms.decide(known):
            return True
        if self._is_unknown(result):
            return False
        return bool(self._terms.decide(self._ask("is a view", [base, result])))

    def strides(self, tensor: Tensor) -> Term:
        if self._is_unknown(tensor):
            return self._terms.packed(self._terms.dense_strides(self._sizes.of(tensor)))
        if tensor.position in self.inputs:
            return self.inputs[tensor.position][1]
        return self._ask("strides", [self._ops.recorder.tensor("slice", [tensor], ())])

    def may_overlap(self, tensor: Tensor) -> bool:
        """Whether two of its elements may be one in memory."""
        operands = [self._terms.packed(self._sizes.of(tensor)), self.strides(tensor)]
        return bool(self._terms.decide(self._terms.python(overlaps_itself, operands, "overlaps")))

    def is_contiguous(self, tensor: Tensor, form: torch.memory_format) -> bool:
        terms, known = self._terms, self._known_contiguous(tensor)
        if form == torch.contiguous_format and known and terms.decide(known):
            return True
        operands = [terms.packed(self._sizes.of(tensor)), self.strides(tensor), form]
        return bool(terms.decide(terms.python(lies_in_format, operands, "is contiguous")))

    def is_channels_last(self, tensor: Tensor) -> bool:
        """The guards cover only the inputs' formats, since an exact one would concretize for each
        new shape. So the answer may choose strides, but never values."""
        is_gradient = self.in_backward and not self.is_recomputing()
        if tensor.ndim not in CHANNELS_LAST or is_gradient or self._follows_a_read(tensor):
            return False
        inputs = [s for _, s, _ in self.inputs.values() if len(s.value) in CHANNELS_LAST]
        given = [has_channels_inside(self._as_numbers(strides)) for strides in inputs]
        nodes = self._ops.recorder.nodes
        made = any(node.op in ("permute", "set") and node.rank in CHANNELS_LAST for node in nodes)
        return (any(given) or made) and has_channels_inside(self.strides(tensor).value)

    def _as_numbers(self, strides: Term) -> list[int]:
        """Comparing them adds a guard, of a kind that warm-up can solve."""
        return [number(self._terms.item(strides, axis)) for axis in range(len(strides.value))]

    def _follows_a_read(self, tensor: Tensor) -> bool:
        """Whether one of its sizes, or of those before it, is known only to the fusion. An
        incoming gradient's strides count as read too."""
        first = len(self._after_read)
        for position, node in enumerate(self._ops.recorder.nodes[first:], first):
            is_read = node.op in READS or position in self.tangents
            self._after_read.append(is_read or any(self._after_read[a] for a in node.args))
        return self._after_read[tensor.position]

    def _known_inputs(self) -> list[Input]:
        return [spec for spec in self._ops.recorder.graph.inputs if spec.node not in self.tangents]

    def _before_reads(self, outputs: list[Tensor]) -> Graph:
        """The graph so far, with these outputs, less all that follows a read."""
        if any(map(self._follows_a_read, outputs)):
            message = (
                "jit cannot tell how this tensor lies in memory, since that depends on data. "
                "Its strides cannot be read, and a write must not go through its `reshape`."
            )
            raise NeedsData(located(message, self._ops.recorder.line()))
        builder, new, nodes = self._ops.recorder.graph, dict[int, int](), list[Node]()
        for position, node in enumerate(builder.nodes):
            if not self._after_read[position]:
                new[position] = len(nodes)
                nodes.append(node._replace(args=tuple(new[arg] for arg in node.args)))
        inputs = tuple(spec._replace(node=new[spec.node]) for spec in self._known_inputs())
        return Graph(tuple(nodes), inputs, tuple(new[x.position] for x in outputs), ())

    def _ask(self, question: str, tensors: list[Tensor]) -> Term:
        graph = self._before_reads(tensors)
        operands: list[Term] = []
        for spec in self._known_inputs():
            is_scalar = spec.shape is None
            operands += (
                [self._sizes.computed[spec.node]] if is_scalar else self.inputs[spec.node][:2]
            )
        return self._terms.python(Probe(graph, question), operands, question)


class Probe:
    """Answers one of `QUESTIONS` about a graph's outputs. It takes each number that the graph
    takes, and the shape and the strides of each tensor."""

    def __init__(self, graph: Graph, question: str) -> None:
        self.graph, self.question = graph, question
        self._answer = lru_cache(REMEMBERED_SHAPES)(partial(_probe, graph, QUESTIONS[question]))

    def __call__(self, *operands: object) -> object:
        return self._answer(*operands)


def _probe(graph: Graph, read: Callable[[ConcreteGraph], object], *operands: Any) -> object:
    given = iter(operands)
    inputs = [
        next(given)
        if spec.shape is None
        else torch.empty_strided(
            next(given), next(given), dtype=graph.nodes[spec.node].dtype, device="meta"
        )
        for spec in graph.inputs
    ]
    return read(concretize(graph, inputs).graph)
