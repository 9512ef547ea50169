"""Merges adjacent loops of a draft, which are named by their `axis` values.

Where every index runs straight on from one loop into the next, the inner one takes over.

A *cut*, such as a pad or a cat makes, is a loop's position that only `within` reads. It does not
keep that loop from the next, because `0 <= i + c < n` holds just where `0 <= (i * e + j) + c * e <
n * e` does, for any `j` below the next extent `e`. So a padded photo has rows of pixels, not of
three colours.
"""

from codegen.fuse.draft import Draft, DraftInstr
from codegen.fuse.index import Index
from concretize.symbolic.poly import ONE, Poly


def _loop_of(cut: Index) -> int:
    return cut.terms[0][0]


class LoopMerger:
    def __init__(self, draft: Draft, live: list[int]) -> None:
        body, self._symbols = draft.body, draft.symbols
        indices = {p: index for p in live if isinstance(index := body[p].attr, Index)}
        used = {draft.bound, *(arg for p in live if body[p].op != "within" for arg in body[p].args)}
        self._cuts = {
            p: index
            for p, index in indices.items()
            if p not in used and [factor for _, factor in index.terms] == [ONE]
        }
        self._factors = [dict(index.terms) for p, index in indices.items() if p not in self._cuts]
        self._moved: dict[int, tuple[Index, Poly]] = {}
        """The cuts of loops that were taken over: each one's new index, and its scale."""

    def _runs_on(self, outer: int, inner: int, extent: Poly) -> bool:
        symbols = self._symbols
        return all(_loop_of(index) != inner for index in self._cuts.values()) and all(
            (outer in factors) == (inner in factors)
            and (
                outer not in factors
                or symbols.facts.equal(factors[outer], symbols.compact(factors[inner] * extent))
            )
            for factors in self._factors
        )

    def _move_cuts(self, outer: int, inner: int, extent: Poly) -> None:
        for position, original in self._cuts.items():
            index, scale = self._moved.get(position, (original, ONE))
            if _loop_of(index) == outer:
                offset, scale = (self._symbols.compact(x * extent) for x in (index.offset, scale))
                self._moved[position] = Index.of(inner)._replace(offset=offset), scale

    def merged(self, loops: dict[int, Poly]) -> dict[int, Poly]:
        """From the outside in, so no cut has yet moved to the inner loop of a pair."""
        merged = dict[int, Poly]()
        for inner, extent in loops.items():
            outer = next(reversed(merged), None)
            if outer is not None and self._runs_on(outer, inner, extent):
                self._move_cuts(outer, inner, extent)
                extent = self._symbols.compact(merged.pop(outer) * extent)
            merged[inner] = extent
        return merged

    def rewritten(self, position: int, instr: DraftInstr) -> DraftInstr:
        if position in self._moved:
            return instr._replace(attr=self._moved[position][0])
        if instr.op == "within" and instr.args[0] in self._moved:
            assert isinstance(instr.attr, Poly)
            scale = self._moved[instr.args[0]][1]
            return instr._replace(attr=self._symbols.compact(instr.attr * scale))
        return instr
