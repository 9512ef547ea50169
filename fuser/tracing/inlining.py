"""Traces one call of a torch function into a `FusionDefinition`, which so has every op of `jit`.

No call is at hand, so the definition's open sizes and scalars are traced as numbers from data, and
its device as the CPU. Where torch's code tests such a size, as it does to check an op's operands,
the test gets the answer that ordinary sizes give, and each call checks that answer.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from concretize.errors import DefinitionError, FuserError, TraceError
from concretize.graph.ir import CPU
from concretize.symbolic.expr import Expr, evaluate, fold
from fuser.builder.ops import Ops
from fuser.builder.values import GraphValue
from fuser.definition.ops import INLINERS
from fuser.torch_private import modes, pytree
from fuser.torch_private.schemas import OpOverload, schema_of
from fuser.tracing.recording import Arguments, Keywords
from fuser.tracing.state import State
from fuser.tracing.tensor import Traced, mapped
from fuser.tracing.terms import NeedsData, Term
from fuser.tracing.tracer import Tracer

_ORDINARY_SIZE = 5040
"""Large, and a multiple of every small number."""


class _Unfused(Exception):
    """The attempt has left an op to ATen, which the next may fuse."""


class _DefinitionTracer(Tracer):
    def __init__(self, ops: Ops) -> None:
        super().__init__("", State((), ()), CPU, False, ops)
        self.layouts.in_backward = True  # there too, no layout is known
        self.terms.require, self.terms.assume = self._require, self._assume
        self.may_assume = False
        self._in_pointwise_formula = False

    def _require(self, term: Term) -> None:
        self.recorder.require(self.sizes.operand(term), f"{self.name} needs `{term.text}`")

    def _for_ordinary_sizes(self, test: Expr) -> bool | None:
        """Such sizes are equal where they are compared, but are neither 0 nor 1."""
        tensors = (spec.node for spec in self.recorder.graph.inputs if spec.shape)
        terms = (size for node in tensors for size in self.sizes.of(self.recorder.wrap(node)))
        sizes: dict[Expr, object] = {t.expression: _ORDINARY_SIZE for t in terms if not t.fixed}
        others = {leaf: leaf not in sizes for leaf in self.terms.opaque}
        if fold([test], lambda part, args: any(args), others)[0]:
            return None
        if test.op in ("eq", "ne") and not any(
            x.op == "constant" and x.attr < 2 for x in test.args
        ):
            return test.op == "eq"
        return bool(evaluate([test], (), sizes)[0])

    def _assume(self, test: Term) -> bool | None:
        if not (self.may_assume or self._in_pointwise_formula):
            return None
        holds = self._for_ordinary_sizes(test.expression)
        if holds is not None and not self._in_pointwise_formula:
            self._require(test if holds else self.terms("logical_not", test))
        return holds

    def _decompose(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        """Once its operands have one shape, no size can matter to a pointwise op."""
        if torch.Tag.pointwise not in op.tags or schema_of(op).aliases or schema_of(op).composite:
            return super()._decompose(op, args, kwargs)
        spread = {n: x for n, x in enumerate(args) if isinstance(x, Traced) and x.ndim}
        if len(spread) > 1:
            broadcast = torch.ops.aten.broadcast_tensors.default
            spread = dict(zip(spread, self.dispatch(broadcast, [[*spread.values()]], {})))
        before, self._in_pointwise_formula = self._in_pointwise_formula, True
        try:
            return super()._decompose(op, [spread.get(n, x) for n, x in enumerate(args)], kwargs)
        finally:
            self._in_pointwise_formula = before

    def _traced(self, given: Any) -> object:
        is_value = isinstance(given, GraphValue | torch.Tensor)
        return self.fresh(self.recorder.value(given), CPU) if is_value else given

    def record(self, function: Callable[..., object], args: Arguments, kwargs: Keywords) -> Any:
        self.sizes.adopt_inputs()
        operands, options = mapped(self._traced, args), mapped(self._traced, kwargs)
        try:
            with modes.without_autocast(), torch.device(CPU), self.active():
                result = function(*operands, **options)
        except NeedsData as error:
            raise self.recorder.refuse(
                f"{self.name}: it needs the value of a size or a scalar that is not known until "
                "the call. Give that size in `define_tensor`, or that scalar as a Python number"
            ) from error
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
            if isinstance(error, FuserError) and not isinstance(error, TraceError):
                raise
            reason = str(error).strip().partition("\n")[0].rstrip(".:").removeprefix("jit ")
            raise self.recorder.refuse(f"{self.name}: {reason}") from error
        leaves = pytree.tree_leaves((operands, options))
        if any(isinstance(x, Traced) and x.place.family.clock for x in leaves):
            raise self.recorder.refuse(
                f"{self.name}: this call would change an operand. An input changes only through "
                "`add_output(value, alias_input=...)`"
            )
        leaves, structure = pytree.tree_flatten(result)
        return pytree.tree_unflatten(list(map(self.value, leaves)), structure)


class Inliner:
    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._tracer: _DefinitionTracer | None = None
        """It is kept while it succeeds, since it has worked out the shape of every node."""

    def _attempt(self, name: str, call: Any, may_assume: bool, must_fuse: bool) -> Any:
        tracer, self._tracer = self._tracer or _DefinitionTracer(self._ops), None
        tracer.name, tracer.may_assume = name, may_assume
        first = len(tracer.recorder.nodes)
        with tracer.recorder.all_or_nothing():
            result = tracer.record(*call)
            if must_fuse and any(node.op == "call" for node in tracer.recorder.nodes[first:]):
                raise _Unfused
        self._tracer = tracer
        return result

    def __call__(self, name: str, *call: Any) -> Any:
        """Fusing comes first, then serving every size."""
        for may_assume, must_fuse in ((False, True), (True, True), (False, False)):
            with suppress(DefinitionError, _Unfused):
                return self._attempt(name, call, may_assume, must_fuse)
        return self._attempt(name, call, True, False)


INLINERS.append(Inliner)
