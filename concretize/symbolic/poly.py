"""The normal form of extents, strides and offsets: polynomials with integer coefficients.

Sums and products are done here, since they happen at every node and SymPy takes some hundred
times as long over them. What needs real algebra goes to SymPy, in `algebra.py`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

Monomial = tuple[int, ...]
"""Symbol numbers in ascending order, repeated for powers."""


def _place_in_text(term: tuple[Monomial, int]) -> int:
    return 2 if not term[0] else term[1] < 0


class Poly:
    """Immutable. `==` compares normal forms, so it is true only where equality is certain."""

    __slots__ = ("_hash", "constant", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self.constant: int | None = None
        """The value, if there is no symbol."""
        if not terms:
            self.constant = 0
        elif not terms[-1][0]:
            self.constant = terms[0][1]

    @staticmethod
    def of(value: "Poly | int") -> "Poly":
        if isinstance(value, Poly):
            return value
        return Poly((((), int(value)),) if value else ())

    @staticmethod
    def symbol(number: int) -> "Poly":
        return Poly((((number,), 1),))

    @staticmethod
    def collect(terms: Mapping[Monomial, int]) -> "Poly":
        return Poly(tuple(sorted([term for term in terms.items() if term[1]])))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Poly and self.terms == other.terms

    def __ne__(self, other: object) -> bool:
        return type(other) is not Poly or self.terms != other.terms

    def _shifted(self, amount: int) -> "Poly":
        if not amount:
            return self
        terms = self.terms
        if terms and not terms[0][0]:
            amount, terms = amount + terms[0][1], terms[1:]
        return Poly((((), amount), *terms) if amount else terms)

    def _plus(self, other: "Poly | int", sign: int) -> "Poly":
        if not isinstance(other, Poly):
            return self._shifted(sign * other)
        if other.constant is not None:
            return self._shifted(sign * other.constant)
        if self.constant is not None:
            return (other if sign > 0 else -other)._shifted(self.constant)
        terms = dict(self.terms)
        for monomial, factor in other.terms:
            terms[monomial] = terms.get(monomial, 0) + sign * factor
        return Poly.collect(terms)

    def __add__(self, other: "Poly | int") -> "Poly":
        return self._plus(other, 1)

    def __neg__(self) -> "Poly":
        return Poly(tuple([(monomial, -factor) for monomial, factor in self.terms]))

    def __sub__(self, other: "Poly | int") -> "Poly":
        return self._plus(other, -1)

    def __mul__(self, other: "Poly | int") -> "Poly":
        other = Poly.of(other)
        if self.constant == 1 or other.constant == 0:
            return other
        if other.constant == 1 or self.constant == 0:
            return self
        if other.constant is not None:
            return Poly(tuple([(monomial, k * other.constant) for monomial, k in self.terms]))
        terms: dict[Monomial, int] = {}
        for left, a in self.terms:
            for right, b in other.terms:
                monomial = tuple(sorted(left + right))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Poly.collect(terms)

    @property
    def as_symbol(self) -> int | None:
        """The symbol's number, if this is nothing but one symbol."""
        if len(self.terms) == 1 and self.terms[0][1] == 1 and len(self.terms[0][0]) == 1:
            return self.terms[0][0][0]
        return None

    def at(self, values: Sequence[int]) -> int:
        """Its value, given that of each symbol."""
        total = 0
        for monomial, factor in self.terms:
            for symbol in monomial:
                factor *= values[symbol]
            total += factor
        return total

    def symbols(self) -> Iterator[int]:
        return (symbol for monomial, _ in self.terms for symbol in monomial)

    def split_constant(self) -> tuple["Poly", int]:
        if self.terms and not self.terms[0][0]:
            return Poly(self.terms[1:]), self.terms[0][1]
        return self, 0

    def substitute(self, replacements: Mapping[int, "Poly"]) -> "Poly":
        terms: dict[Monomial, int] = {}
        for monomial, factor in self.terms:
            term = Poly(((tuple([s for s in monomial if s not in replacements]), factor),))
            for symbol in monomial:
                if symbol in replacements:
                    term *= replacements[symbol]
            for part, k in term.terms:
                terms[part] = terms.get(part, 0) + k
        return Poly.collect(terms)

    def filled(self, arguments: "Sequence[Poly]") -> "Poly":
        """With `arguments[s]` in the place of each symbol `s`."""
        if self.constant is not None:
            return self
        terms: dict[Monomial, int] = {}
        for monomial, factor in self.terms:
            if len(monomial) == 1:  # by far the commonest case
                value = arguments[monomial[0]]
            else:
                value = product([arguments[s] for s in monomial]) if monomial else ONE
            for part, k in value.terms:
                terms[part] = terms.get(part, 0) + factor * k
        return Poly.collect(terms)

    def in_reading_order(self) -> list[tuple[Monomial, int]]:
        """The added terms first, and the constant last."""
        return sorted(self.terms, key=_place_in_text)

    def format(self, name: Callable[[int], str]) -> str:
        text = ""
        for monomial, factor in self.in_reading_order():
            parts = list(map(name, monomial))
            if abs(factor) != 1 or not parts:
                parts.insert(0, str(abs(factor)))
            sign = (" - " if factor < 0 else " + ") if text else ("-" if factor < 0 else "")
            text += sign + "*".join(parts)
        return text or "0"

    def __repr__(self) -> str:
        return self.format(lambda symbol: f"s{symbol}")


ZERO, ONE = Poly.of(0), Poly.of(1)
Shape = tuple[Poly, ...]


def product(factors: Iterable[Poly]) -> Poly:
    total = ONE
    for factor in factors:
        total *= factor
    return total
