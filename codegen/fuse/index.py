"""Indices: sums of loop variables and other kernel values, with factors that the host computes.

An `Index` is an address that the device computes, where a `Poly` or an `Expr` is a number that the
host does. It is kept grouped by kernel value because that is where the work divides: each factor is
one `Poly`, and becomes one parameter of the kernel.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from concretize.symbolic.algebra import exact_quotient
from concretize.symbolic.poly import ONE, ZERO, Poly
from concretize.symbolic.symbols import Symbols


class Index(NamedTuple):
    terms: tuple[tuple[int, Poly], ...] = ()
    """Pairs of a kernel value and its factor, in ascending order."""
    offset: Poly = ZERO

    @staticmethod
    def of(value: int) -> "Index":
        return Index(((value, ONE),))


ORIGIN = Index()


class IndexAlgebra:
    """Arithmetic on indices. Its ranges hold in every lane that is not masked."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.extents: dict[int, Poly] = {}
        """A bound above each value that has one. No value in a term is negative."""

    def combine(self, parts: Iterable[tuple[Index, Poly]], offset: Poly = ZERO) -> Index:
        """`offset` plus the sum of each index times its factor."""
        compact = self.symbols.compact
        terms: dict[int, Poly] = {}
        for index, factor in parts:
            for value, own in index.terms:
                terms[value] = compact(terms.get(value, ZERO) + own * factor)
            offset = compact(offset + index.offset * factor)
        return Index(tuple(sorted(term for term in terms.items() if term[1].terms)), offset)

    def shifted(self, index: Index, amount: Poly) -> Index:
        return Index(index.terms, self.symbols.compact(index.offset + amount))

    def flatten(self, indices: Sequence[Index], extents: Sequence[Poly]) -> Index:
        """The row-major position."""
        flat = indices[0] if indices else ORIGIN
        for index, extent in zip(indices[1:], extents[1:]):
            flat = self.combine([(flat, extent), (index, ONE)])
        return flat

    def at_least(self, index: Index, bound: Poly) -> bool:
        nonnegative = self.symbols.facts.nonnegative
        least = index.offset - bound
        for value, factor in index.terms:
            if not nonnegative(factor):
                if value not in self.extents or not nonnegative(-factor):
                    return False
                least += factor * (self.extents[value] - 1)
        return nonnegative(least)

    def below(self, index: Index, bound: Poly) -> bool:
        negated = Index(tuple((value, -factor) for value, factor in index.terms), -index.offset)
        return self.at_least(negated, ONE - bound)

    def split_multiples(self, index: Index, divisor: Poly) -> tuple[Index, Index]:
        """`(whole, rest)` such that `index == whole * divisor + rest`, and `rest` is not negative
        where `index` is not."""
        quotients = {value: exact_quotient(factor, divisor) for value, factor in index.terms}
        offset = exact_quotient(index.offset, divisor)
        if offset is None and index.offset.constant is not None and divisor.constant:
            offset = Poly.of(index.offset.constant // divisor.constant)
        offset = offset or ZERO
        whole = Index(tuple((v, q) for v, q in quotients.items() if q is not None), offset)
        left = tuple(term for term in index.terms if quotients[term[0]] is None)
        rest = Index(left, index.offset - offset * divisor)
        return (whole, rest) if self.at_least(rest, ZERO) else (ORIGIN, index)
