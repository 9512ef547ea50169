"""Kernels that multiply, work on each row of the result, and multiply again, seen as attention.

outer loop    batch, rows (the queries, and heads that share their keys), columns (the features)
inner loop    the keys
nested loop   the depth of the scores
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from codegen.kernel.analysis import Analysis
from codegen.kernel.products import Dot, Products, is_dot


class Hiding(NamedTuple):
    """A key is hidden where the value at `position` equals `when`. It needs no score."""

    position: int
    when: bool | float


@dataclass(frozen=True)
class Attention:
    scores: Products
    """Queries by keys. Its columns are the inner loop."""
    mix: Products
    """Weights by values. The weights follow from the scores, and from reductions of their rows."""

    @staticmethod
    def of(analysis: Analysis) -> "Attention | None":
        kernel, body = analysis.kernel, analysis.kernel.body
        dots = [position for position in analysis.reductions if is_dot(body[position])]
        if len(dots) != 1 or len(analysis.nested) != 1 or kernel.inner != 1 or kernel.bounds:
            return None
        ((inner, nested),) = analysis.nested.items()
        if not is_dot(body[inner]) or analysis.column_reductions or analysis.scatters:
            return None
        if any(sweep.effects for sweep in analysis.passes):
            return None
        scores, mix = Dot(inner, *body[inner].args), Dot(dots[0], *body[dots[0]].args)
        plain = analysis.needed([scores.left, scores.right, mix.right])
        after = [arg for p in analysis.needed(analysis.epilogue) for arg in body[p].args]
        if (
            analysis.passes[-1].reductions != (mix.position,)
            or analysis.per_element(scores.left)
            or any(analysis.depth[position] or position == inner for position in plain)
            or any(body[arg].op == "reduce" and arg != mix.position for arg in after)
        ):
            return None
        outer, keys = kernel.outer_axes, kernel.inner_axes
        columns = tuple(axis for axis in outer if not analysis.varies(mix.left, axis))
        rest = [axis for axis in outer if axis not in columns]
        batch = tuple(a for a in rest if any(analysis.varies(d.right, a) for d in (scores, mix)))
        rows = tuple(axis for axis in rest if axis not in batch)
        if not columns or any(analysis.varies(inner, axis) for axis in columns):
            return None
        return Attention(
            Products(analysis, (scores,), batch, rows, keys, nested.loop.axes),
            Products(analysis, (mix,), batch, rows, columns, keys),
        )

    @property
    def analysis(self) -> Analysis:
        return self.mix.analysis

    def _is(self, position: int, number: float) -> bool:
        """`number` is one that a half type holds."""
        body = self.analysis.kernel.body
        instr = body[body[position].args[0] if body[position].op == "narrow" else position]
        return instr.op == "const" and instr.literal == number

    def _hiding_in(self, score: int) -> Hiding | None:
        """What makes a score minus infinity, whatever the product is."""
        analysis, body = self.analysis, self.analysis.kernel.body
        score = body[score].args[0] if body[score].op == "narrow" else score
        op, _, args, _ = body[score]
        found = [Hiding(arg, -math.inf) for arg in args if op == "add"]
        if op == "where":
            sides = zip(args[1:], (True, False))
            found = [Hiding(args[0], when) for arg, when in sides if self._is(arg, -math.inf)]
        for hiding in found:
            position = hiding.position
            is_free = self.scores.dots[0].position not in analysis.needed([position])
            if is_free and analysis.per_element(position) and not analysis.depth[position]:
                return hiding
        return None

    def _zeros(self, score: int, peak: int) -> set[int]:
        """The values that are 0 where the score is minus infinity, or else NaN in the whole row."""
        analysis, body, zeros = self.analysis, self.analysis.kernel.body, set[int]()
        for position, (op, _, args, _) in enumerate(body):
            own = [arg for arg in args if analysis.per_element(arg)]
            if op == "exp":
                is_zero = (body[args[0]].op, body[args[0]].args) == ("sub", (score, peak))
            elif op == "where":
                is_zero = zeros.issuperset(args[1:])
            else:
                scales = op in ("mul", "narrow") and bool(own) and zeros.issuperset(own)
                is_zero = scales or self._is(position, 0)
            if is_zero:
                zeros.add(position)
        return zeros

    @cached_property
    def hiding(self) -> Hiding | None:
        """If the weights are a softmax, in which a hidden key changes nothing. A back end may then
        skip such keys, if it takes one key in each row, and they and their values are finite."""
        body = self.analysis.kernel.body
        folds = {p: body[p] for p in self.analysis.reductions if not is_dot(body[p])}
        peaks = [position for position, instr in folds.items() if instr.reduction.kind == "amax"]
        if len(peaks) != 1:
            return None
        score = folds.pop(peaks[0]).args[0]
        zeros = self._zeros(score, peaks[0])

        def ignores_hidden(kind: str, term: int) -> bool:
            op, _, args, _ = body[term]
            is_hidden = op == "eq" and args[0] == score and self._is(args[1], -math.inf)
            return (kind == "sum" and term in zeros) or (kind == "amin" and is_hidden)

        is_softmax = self.mix.dots[0].left in zeros and all(
            ignores_hidden(instr.reduction.kind, instr.args[0]) for instr in folds.values()
        )
        return self._hiding_in(score) if is_softmax else None
