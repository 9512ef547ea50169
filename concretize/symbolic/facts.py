"""What the decisions so far prove: ranges of polynomials, and which symbols are unified."""

from functools import cached_property
from math import inf

from concretize.symbolic.conditions import Test
from concretize.symbolic.poly import ONE, Monomial, Poly

Range = tuple[float, float]
"""Inclusive. The ends are integers or infinite."""
_ANY: Range = (-inf, inf)
_HUGE = 2**256
"""Ends are loosened past this, since a larger integer could not be added to an infinity."""


def _times(a: Range, b: Range) -> Range:
    if a[0] == a[1] and a[0]:  # by far the commonest case
        low, high = (a[0] * b[0], a[0] * b[1]) if a[0] > 0 else (a[0] * b[1], a[0] * b[0])
    else:
        corners = [x * y if x and y else 0 for x in a for y in b]
        low, high = min(corners), max(corners)
    if low >= -_HUGE and high <= _HUGE:
        return low, high
    return -inf if low < -_HUGE else min(low, _HUGE), inf if high > _HUGE else max(high, -_HUGE)


def _canonical(poly: Poly) -> tuple[Poly, int, int]:
    """`poly` as `sign * core + constant`, so that one fact serves all its shifts and negations."""
    core, constant = poly.split_constant()
    if core.terms and core.terms[-1][1] < 0:
        return -core, -1, constant
    return core, 1, constant


class Facts:
    """Sound but incomplete: what it fails to prove costs a redundant check, nothing more."""

    def __init__(self) -> None:
        self._symbol_ranges: dict[int, Range] = {}
        self._ranges: dict[Poly, Range] = {}
        self._excluded: set[tuple[Poly, int]] = set()
        self._unified: dict[int, Poly] = {}
        self._units: set[Poly] = set()
        """Those known to be 1 that no symbol could be solved from, such as `rows*columns`."""
        self._units_with: dict[int, list[Poly]] = {}

    def copy(self) -> "Facts":
        twin = Facts()
        vars(twin).update({name: table.copy() for name, table in vars(self).items()})
        twin._units_with = {symbol: units.copy() for symbol, units in self._units_with.items()}
        return twin

    def resolve(self, poly: Poly) -> Poly:
        """Rewrites `poly` without the symbols that equalities have eliminated. An extent that
        was decided to be 1 becomes the constant, since only the constant broadcasts."""
        if self._unified and poly.constant is None:
            poly = self.substituted(poly)
        return ONE if self._units and poly in self._units else poly

    def substituted(self, poly: Poly) -> Poly:
        unified = self._unified
        stale = [s for monomial, _ in poly.terms for s in monomial if s in unified]
        if not stale:
            return poly
        pending = list(stale)
        while pending:  # flatten replacement chains, deepest first
            replacement = unified[pending[-1]]
            inner = [s for s in replacement.symbols() if s in unified]
            deeper = [s for s in inner if any(t in unified for t in unified[s].symbols())]
            if deeper:
                pending += deeper
            else:
                unified[pending.pop()] = replacement.substitute(unified) if inner else replacement
        return poly.substitute(unified)

    def range(self, poly: Poly) -> Range:
        if poly.constant is not None:
            return poly.constant, poly.constant
        low: float = 0
        high: float = 0
        for monomial, factor in poly.terms:
            term: Range = (factor, factor)
            for symbol in monomial:
                term = _times(term, self._symbol_ranges.get(symbol, _ANY))
            low, high = low + term[0], high + term[1]
        if not self._ranges:
            return low, high
        core, sign, constant = _canonical(poly)
        if core in self._ranges:
            known = _times((sign, sign), self._ranges[core])
            low, high = max(low, known[0] + constant), min(high, known[1] + constant)
        return low, high

    def verdict(self, test: Test) -> bool | None:
        """Whether a resolved test holds in every call with this key, or in none; else None."""
        low, high = self.range(test.poly)
        if test.relation == ">=":
            return True if low >= 0 else False if high < 0 else None
        if low == high == 0:
            return test.relation == "=="
        core, sign, constant = _canonical(test.poly)
        if low > 0 or high < 0 or (core, -constant * sign) in self._excluded:
            return test.relation == "!="
        return None

    def nonnegative(self, poly: Poly) -> bool:
        return self.range(self.resolve(poly))[0] >= 0

    def equal(self, a: Poly, b: Poly) -> bool:
        return a == b or self.range(self.resolve(a - b)) == (0, 0)

    def zeros(self) -> list[Poly]:
        """Those known to be 0 that no symbol was solved from."""
        symbols = ((Poly.symbol(symbol), ends) for symbol, ends in self._symbol_ranges.items())
        ranges = [*symbols, *self._ranges.items()]
        return [self.substituted(poly) - int(low) for poly, (low, high) in ranges if low == high]

    def assume(self, test: Test) -> None:
        poly = self.resolve(test.poly)
        if test.relation == "!=":
            core, sign, constant = _canonical(poly)
            self._excluded.add((core, -constant * sign))
        elif test.relation == ">=":
            self.narrow(poly, 0, inf)
        elif not self._unify(poly):
            self.narrow(poly, 0, 0)
            self._add_unit(poly + 1)

    def _add_unit(self, poly: Poly) -> None:
        self._units.add(poly)
        for symbol in set(poly.symbols()):
            self._units_with.setdefault(symbol, []).append(poly)

    def narrow(self, poly: Poly, low: float, high: float = inf) -> None:
        core, sign, constant = _canonical(poly)
        low, high = _times((sign, sign), (low - constant, high - constant))
        symbol = core.as_symbol
        if symbol is None:
            old = self._ranges.get(core, _ANY)
            self._ranges[core] = max(low, old[0]), min(high, old[1])
        else:
            old = self._symbol_ranges.get(symbol, _ANY)
            self._symbol_ranges[symbol] = max(low, old[0]), min(high, old[1])

    def _unify(self, zero: Poly) -> bool:
        """Solves for the newest symbol that stands alone in one term."""
        occurrences = list(zero.symbols())
        for monomial, factor in reversed(zero.terms):
            if len(monomial) == 1 and abs(factor) == 1 and occurrences.count(monomial[0]) == 1:
                (symbol,) = monomial
                replacement = Poly.symbol(symbol) - zero * factor
                self._unified[symbol] = replacement
                for unit in self._units.intersection(self._units_with.pop(symbol, ())):
                    self._units.remove(unit)
                    self._add_unit(self.substituted(unit))
                self.narrow(replacement, *self._symbol_ranges.get(symbol, _ANY))
                return True
        return False


class Equalities:
    """All that follows linearly from the equalities among some facts, such as `a*b == e*f` from
    `a*b == c*d` and `c*d == e*f`. Slower than `Facts.equal`, and finds more."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts

    @cached_property
    def _zeros(self) -> dict[Monomial, Poly]:
        """In echelon form, by their last terms."""
        zeros: dict[Monomial, Poly] = {}
        for zero in self._facts.zeros():
            if (rest := _remainder(zero, zeros)).terms:
                zeros[rest.terms[-1][0]] = rest
        return zeros

    def hold(self, a: Poly, b: Poly) -> bool:
        facts = self._facts
        return facts.equal(a, b) or not _remainder(facts.substituted(a - b), self._zeros).terms


def _remainder(poly: Poly, zeros: dict[Monomial, Poly]) -> Poly:
    while poly.terms and (zero := zeros.get(poly.terms[-1][0])):
        poly = poly * zero.terms[-1][1] - zero * poly.terms[-1][1]
    return poly
