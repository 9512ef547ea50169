"""The symbols of one concretization: how each is computed, and its value in the call at hand."""

from collections.abc import Iterable
from typing import Any, NamedTuple, cast

from concretize.symbolic import expr
from concretize.symbolic.algebra import exact_quotient, factored
from concretize.symbolic.conditions import Clause, Condition, Test, compared
from concretize.symbolic.expr import Expr
from concretize.symbolic.facts import Facts
from concretize.symbolic.operations import COMPARISONS, SCALAR_OPS, Binding
from concretize.symbolic.poly import ONE, ZERO, Poly
from concretize.symbolic.printing import Text, written

MAX_TERMS = 8
FLAGS = ("contiguous", "deterministic")
"""The definitions that give a bool."""
_MAX_NAME = 48
_KEEP_SIGN = ("floor_divide", "remainder")


class Definition(NamedTuple):
    """How the host computes a symbol. `op` is a scalar op on `args`, or one of:

    size, stride   of axis `attr[1]` of input `attr[0]`
    scalar         input `attr`
    item           the one element of input `attr`. Nothing may depend on its value here
    contiguous     whether input `attr` is
    deterministic  whether torch's deterministic algorithms are on
    overlap        `overlapping`, of inputs `attr[0]` with `attr[1]` written; `args` are their spans
    literal        the float whose hex form is `attr`
    expr           the `Expr` in `attr`
    alias          `args[0]`, under a name that keeps expressions small
    """

    op: str
    args: tuple[Poly, ...] = ()
    attr: Any = None


def _defined(definition: Definition, args: tuple[Expr, ...]) -> Expr:
    op, _, attr = definition
    match op:
        case "size" | "stride":
            return expr.read(op, *attr)
        case "contiguous" | "item":
            return expr.read(op, attr)
        case "scalar":
            return expr.given(attr)
        case "literal":
            return expr.constant(float.fromhex(attr))
        case "alias":
            return args[0]
        case "expr":
            return cast(Expr, attr)
        case "overlap":
            numbers, written = attr
            starts = Expr("tuple", tuple(expr.read("address", number) for number in numbers))
            return Expr(op, (starts, Expr("tuple", args), expr.constant(written)))
    return Expr(op, args, attr)


class Symbols:
    """A float is a symbol too, but never part of a sum or a product.

    Values are for deciding branches. Later stages use `facts` alone, so that a plan depends on
    its key and not on the call that happened to build it.
    """

    def __init__(self) -> None:
        self.definitions: list[Definition] = []
        self.values: list[Any] = []
        self.names: list[str] = []
        self.facts = Facts()
        self.has_open_extents = False
        """Otherwise every extent is the constant 0 or at least 1, whatever `facts` can prove."""
        self._numbers: dict[Definition, int] = {}
        self._symbol_exprs: dict[int, Expr] = {}
        self._exprs: dict[Poly, Expr] = {}

    def copy(self) -> "Symbols":
        """The same symbols, to which more can be added without changing these."""
        twin = Symbols()
        tables = (item for item in vars(self).items() if item[0] != "has_open_extents")
        vars(twin).update({name: table.copy() for name, table in tables})
        twin.has_open_extents = self.has_open_extents
        return twin

    def define(self, definition: Definition, value: object, name: str) -> Poly:
        number = self._numbers.setdefault(definition, len(self.definitions))
        if number < len(self.definitions):
            return self.facts.resolve(Poly.symbol(number))
        self.definitions.append(definition)
        self.values.append(value)
        self.names.append(name if len(name) <= _MAX_NAME or not definition.args else f"e{number}")
        return Poly.symbol(number)

    def value(self, poly: Poly) -> Any:
        if poly.constant is not None:
            return poly.constant
        symbol = poly.as_symbol
        return poly.at(self.values) if symbol is None else self.values[symbol]

    def may_be_empty(self, extent: Poly) -> bool:
        """Whether it is 0 in some calls only."""
        is_open = self.has_open_extents and extent.constant is None
        return is_open and not self.facts.nonnegative(extent - 1)

    def at_least_one(self, extent: Poly) -> Poly:
        """The extent itself, in every call where it is not empty."""
        return (
            self.apply_to_integers("maximum", extent, ONE) if self.may_be_empty(extent) else extent
        )

    def truth(self, condition: Iterable[Clause]) -> Poly:
        """A bool that the host computes, or a constant where the facts settle it."""
        apply, every = self.apply_to_integers, ONE
        for clause in condition:
            some = ZERO
            for test in clause:
                left, op, right = Test(self.facts.resolve(test.poly), test.relation).sides()
                some = apply("logical_or", some, apply(op, left, right))
            every = apply("logical_and", every, some)
        return every

    def needed(self, polys: Iterable[Poly]) -> list[int]:
        """Those in `polys` and those that these are computed from, each after its operands."""
        found: set[int] = set()
        pending = [symbol for poly in polys for symbol in poly.symbols()]
        while pending:
            symbol = pending.pop()
            if symbol not in found:
                found.add(symbol)
                definition = self.definitions[symbol]
                if definition.op != "overlap":  # which is about addresses, whatever the sizes
                    pending += [s for arg in definition.args for s in arg.symbols()]
        return sorted(found)

    def expr(self, poly: Poly) -> Expr:
        """How to compute it from the inputs of any call."""
        found = self._exprs.get(poly)
        if found is not None:
            return found
        known, missing = self._symbol_exprs, set()
        pending = [s for monomial, _ in poly.terms for s in monomial if s not in known]
        while pending:
            symbol = pending.pop()
            if symbol not in known and symbol not in missing:
                missing.add(symbol)
                pending += [s for arg in self.definitions[symbol].args for s in arg.symbols()]
        for symbol in sorted(missing):  # a definition uses only older symbols
            definition = self.definitions[symbol]
            known[symbol] = _defined(definition, tuple(map(self.expr, definition.args)))
        found = self._exprs[poly] = self._sum(poly)
        return found

    def _sum(self, poly: Poly) -> Expr:
        """A plan has thousands of these, so it makes its nodes directly."""
        if poly.constant is not None:
            return expr.constant(poly.constant)
        total = None
        for monomial, factor in poly.in_reading_order():
            term = None
            for symbol in monomial:
                known = self._symbol_exprs[symbol]
                term = known if term is None else Expr("mul", (term, known))
            times = factor if total is None else abs(factor)
            if term is None:
                term = expr.constant(times)
            elif times != 1:
                term = -term if times == -1 else Expr("mul", (expr.constant(times), term))
            total = term if total is None else Expr("add" if factor > 0 else "sub", (total, term))
        assert total is not None
        return total

    def test(self, test: Test) -> Expr:
        if test.relation != ">=" and self._is_test(test.poly):
            return self.expr(test.poly) if test.relation == "!=" else ~self.expr(test.poly)
        left, op, right = test.sides()
        return expr.apply(op, self.expr(left), self.expr(right))

    def clause(self, clause: Clause) -> Expr:
        return self.test(clause[0]) if len(clause) == 1 else expr.any_of(map(self.test, clause))

    def condition(self, condition: Condition) -> Expr:
        return expr.all_of(map(self.clause, condition))

    def text(self, poly: Poly) -> str:
        """In the user's names."""
        return factored(poly, self.names.__getitem__)

    def number(self, value: bool | int | float) -> Poly:
        if isinstance(value, float):
            return self.define(Definition("literal", (), value.hex()), value, repr(value))
        return Poly.of(value)

    def literal(self, poly: Poly) -> int | float | None:
        """The value, if it is the same in every call."""
        symbol = poly.as_symbol
        if symbol is not None and self.definitions[symbol].op == "literal":
            return float(self.values[symbol])
        return poly.constant

    def compact(self, poly: Poly) -> Poly:
        if len(poly.terms) <= MAX_TERMS:
            return poly
        name = f"e{len(self.names)}"
        alias = self.define(Definition("alias", (poly,)), self.value(poly), name)
        self.facts.narrow(alias, *self.facts.range(poly))
        return alias

    def product(self, factors: Iterable[Poly]) -> Poly:
        total = ONE
        for factor in factors:
            total = self.compact(total * factor)
        return total

    def apply(self, op: str, *args: Poly) -> Poly:
        """A scalar op as a symbol of its own, or its value if the operands are literals."""
        row = SCALAR_OPS[op]
        value = row.evaluate(*map(self.value, args))
        if all(self.literal(arg) is not None for arg in args):
            return self.number(value)
        name = written(row, [self._operand(arg) for arg in args]).within(Binding.ATOM)
        return self.define(Definition(op, args), value, name)

    def _operand(self, poly: Poly) -> Text:
        is_atom = poly.as_symbol is not None or poly.constant is not None
        return Text(poly.format(self.names.__getitem__), Binding.ATOM if is_atom else Binding.SUM)

    def floor_divide(self, dividend: Poly, divisor: Poly) -> Poly:
        """Integer division by something that is known not to be zero."""
        exact = exact_quotient(dividend, divisor)
        if exact is not None:
            return exact
        quotient = self.apply("floor_divide", dividend, divisor)
        if self.facts.nonnegative(dividend) and self.facts.nonnegative(divisor):
            self.facts.narrow(quotient, 0)
        return quotient

    def apply_to_integers(self, op: str, *args: Poly) -> Poly:
        """As `apply`, but in normal form wherever the result has one, and a constant wherever the
        facts settle it."""
        facts = self.facts
        match op, args:
            case "add", (a, b):
                return self.compact(a + b)
            case "sub", (a, b):
                return self.compact(a - b)
            case "mul", (a, b):
                return self.compact(a * b)
            case "neg", (a,):
                return -a
            case "floor_divide", (a, b) if self._verdict(Test(b, "!=")):
                return self.floor_divide(a, b)
            case "remainder", (a, b) if self._verdict(Test(b, "!=")):
                if exact_quotient(a, b) is not None:
                    return ZERO
            case "floor" | "ceil" | "trunc" | "round", (a,):
                return a
            case "minimum" | "maximum", (a, b):
                for low, high in ((a, b), (b, a)):
                    if facts.nonnegative(high - low):
                        return low if op == "minimum" else high
            case "where", (test, a, b) if a == b or test.constant is not None:
                return b if test == ZERO else a
            case _, (a, b) if op in COMPARISONS:
                if (verdict := self._verdict(compared(op, a, b))) is not None:
                    return Poly.of(verdict)
            case "logical_and" | "logical_or", (a, b):
                for fixed, other in ((a, b), (b, a)):
                    if fixed.constant is not None and self._is_test(other):
                        decisive = bool(fixed.constant) == (op == "logical_or")
                        return Poly.of(bool(fixed.constant)) if decisive else other
        return self._with_range(self.apply(op, *args), op, args)

    def _verdict(self, test: Test) -> bool | None:
        return self.facts.verdict(Test(self.facts.resolve(test.poly), test.relation))

    def _is_test(self, poly: Poly) -> bool:
        return poly.as_symbol is not None and self.expr(poly).is_test

    def _with_range(self, result: Poly, op: str, args: tuple[Poly, ...]) -> Poly:
        if result.as_symbol is not None:
            lows = [self.facts.range(arg)[0] for arg in args]
            if op in ("minimum", "maximum"):
                self.facts.narrow(result, (min if op == "minimum" else max)(lows))
            elif op in ("abs", "slice_length") or (op in _KEEP_SIGN and min(lows) >= 0):
                self.facts.narrow(result, 0)
        return result

    def learn(self, poly: Poly, value: int) -> None:
        """Every call that matters has this value. Unlike `facts.assume`, it rewrites no symbol."""
        self.facts.narrow(poly, value, value)
        if poly.as_symbol is None:
            return
        op, args, _ = self.definitions[poly.as_symbol]
        if op in COMPARISONS and all(type(self.value(arg)) is int for arg in args):
            test = compared(op, *args) if value else compared(op, *args).negated()
            if test.relation == "==":
                self.facts.narrow(test.poly, 0, 0)
            else:
                self.facts.assume(test)
