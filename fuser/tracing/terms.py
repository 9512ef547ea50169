"""The numbers of one trace: what the host can work out from a call's arguments, before any plan is
chosen. They are simplified as a concretization's are, by `Symbols`.

A term knows its value in the call being traced. Using that value adds a guard. The exception is a
term *from data*, which the fusion reads from a tensor. Its value is made up, so using that raises.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from concretize.concrete.layout import dense, row_major
from concretize.errors import LimitError, Source, TraceError, located
from concretize.symbolic.expr import Expr, apply, constant, evaluate, fold, given, read
from concretize.symbolic.operations import SCALAR_OPS
from concretize.symbolic.poly import Poly
from concretize.symbolic.printing import Printer, Text
from concretize.symbolic.symbols import Definition, Symbols
from fuser.builder.source import users_line
from fuser.torch_private.modes import untraced
from fuser.torch_private.sym_nodes import SymbolicNode

MAX_STEPS = 50_000
"""A few seconds of tracing, and several times what the largest models need."""
_LONGEST_TEXT = 160
_PICKS = ("minimum", "maximum", "where")
_MADE_UP = {int: 2, float: 2.0, bool: True}


class NeedsData(TraceError):
    """Tracing cannot go on without the value of a term from data."""


class Term(SymbolicNode):
    """Terms are shared: two with one normal form and one type are one object."""

    table: "Terms"

    def __init__(self, table: "Terms", poly: Poly, value: object, fixed: bool) -> None:
        self.table, self.poly, self.value, self.fixed = table, poly, value, fixed

    @property
    def expression(self) -> Expr:
        """Its inputs are the variables of the generated entry."""
        return constant(self.value) if self.fixed else self.table.symbols.expr(self.poly)

    @property
    def text(self) -> str:
        """In the user's names, for messages."""
        return self.table.printer.text(self.expression)

    def __add__(self, other: "Term | int") -> "Term":
        return self.table("add", self, other)

    def __sub__(self, other: "Term | int") -> "Term":
        return self.table("sub", self, other)

    def __mul__(self, other: "Term | int") -> "Term":
        return self.table("mul", self, other)

    def __floordiv__(self, other: "Term | int") -> "Term":
        return self.table("floor_divide", self, other)


class Guard(NamedTuple):
    term: Term
    source: Source

    @property
    def test(self) -> Expr:
        """That the term has the value which it had when traced."""
        expr, value = self.term.expression, self.term.value
        if isinstance(value, bool):
            return expr if value else ~expr
        if isinstance(value, float) and (not value or value != value):
            return apply("eq", Expr("python", (expr,), repr), repr(value))
        return apply("eq", expr, constant(value))


class _Brief(Printer):
    def combine(self, part: Expr, operands: list[Text]) -> Text:
        text = super().combine(part, operands)
        return text if len(text.code) < _LONGEST_TEXT else Text("...")


class Terms:
    """The terms of one trace, and its guards."""

    def __init__(self) -> None:
        self.symbols = Symbols()
        self.printer = _Brief(str)
        self.guards: dict[Term, Guard] = {}
        self.are_plain = False
        """Whether the function is given each number's value, since C code takes no stand-in."""
        self.opaque: dict[Expr, Term] = {}
        """Those that no scalar op gives."""
        self._steps = 0
        self._terms: dict[tuple[Poly, type], Term] = {}
        self._items: dict[Term, tuple[Term, ...]] = {}
        self._values: dict[Expr, object] = {}
        self._plain: dict[Expr, Expr] = {}
        self._from_data: dict[Expr, bool] = {}
        self.require: Callable[[Term], object] = self.decide
        """Makes each call fail unless a term from data is true."""
        self.branch: Callable[[Term], bool] = self.decide
        """Answers a test that C++ makes."""
        self.assume: Callable[[Term], bool | None] = lambda test: None
        """May answer a test on numbers from data, which would otherwise stop the trace."""

    def _term(self, poly: Poly, value: object, fixed: bool = False) -> Term:
        key = poly, type(value)
        if key not in self._terms:
            self._terms[key] = Term(self, poly, value, fixed or poly.constant is not None)
        return self._terms[key]

    def integer(self, poly: Poly) -> Term:
        return self._terms.get((poly, int)) or self._term(poly, int(self.symbols.value(poly)))

    def constant(self, value: Any) -> Term:
        if type(value) in (bool, int, float):
            return self._term(self.symbols.number(value), value, fixed=True)
        poly = self.symbols.define(Definition("expr", (), constant(value)), value, repr(value))
        return self._term(poly, value, fixed=True)

    def leaf(self, expr: Expr, value: object, text: str | None = None) -> Term:
        """A term that nothing is known about but how to compute it."""
        if expr not in self.opaque:
            if text is not None:
                self.printer.bind(expr, text)
            poly = self.symbols.define(Definition("expr", (), expr), value, self.printer.text(expr))
            self.opaque[expr] = self._term(poly, value)
            self._values[expr], self._plain[expr] = value, expr
        return self.opaque[expr]

    def read(self, kind: type, text: str, natural: bool = False) -> Term:
        """A new term from data."""
        expr = given(f"read{len(self.opaque)}")
        self._from_data[expr] = True
        term = self.leaf(expr, _MADE_UP[kind], text)
        return self._natural(term) if natural else term

    def is_from_data(self, term: Term) -> bool:
        known = self._from_data
        return bool(known) and fold([term.expression], lambda part, args: any(args), known)[0]

    def _need_value(self, term: Term) -> None:
        if self.is_from_data(term):
            message = (
                f"jit cannot trace a use of the value of `{term.text}`, which depends on a "
                "tensor's data. It can be a size, a bound or an operand. It cannot decide a "
                "branch, a number of steps or of results, or a rank, as in `if`, `range` or "
                "`squeeze()`."
            )
            advice = "Use `torch.where` for a branch, or do this outside the function."
            raise NeedsData(located(message, users_line(), advice))

    def expect(self, term: Term) -> bool:
        """What an op needs to be true. Where data decides that, each call checks it."""
        if not self.is_from_data(term):
            return bool(self.decide(term))
        self.require(term)
        return True

    def _natural(self, term: Term) -> Term:
        if not term.is_constant():
            self.symbols.facts.narrow(term.poly, 0)
        return term

    def per_axis(self, what: str, variable: str, values: Sequence[int], text: str) -> Term:
        """A tensor input's sizes or strides, as a tuple."""
        exprs = (read(what, variable, axis) for axis in range(len(values)))
        items = [self.leaf(e, value, f"{text}[{e.attr}]") for e, value in zip(exprs, values)]
        return self.packed(list(map(self._natural, items)))

    def item(self, sequence: Term, position: int, natural: bool = True) -> Term:
        if sequence in self._items:
            return self._items[sequence][position]
        term = self.leaf(Expr("at", (sequence.expression,), position), sequence.value[position])
        return self._natural(term) if natural else term

    def python(
        self, function: Callable[..., object], operands: Sequence[object], text: str
    ) -> Term:
        """A pure function of terms, for what the scalar ops cannot say."""
        terms = self._as_terms(operands)
        for term in terms:
            self._need_value(term)
        with untraced():
            value = function(*(term.value for term in terms))
        return self.leaf(
            Expr("python", tuple(term.expression for term in terms), function), value, text
        )

    def packed(self, terms: Sequence[Term]) -> Term:
        exprs, values = tuple(t.expression for t in terms), tuple(t.value for t in terms)
        packed = self.leaf(Expr("tuple", exprs), values)
        self._items[packed] = tuple(terms)
        return packed

    def _as_terms(self, operands: Iterable[object]) -> list[Term]:
        return [x if isinstance(x, Term) else self.constant(x) for x in operands]

    def __call__(self, op: str, *operands: object) -> Term:
        """A row of the table of scalar ops."""
        terms = self._as_terms(operands)
        try:
            value = SCALAR_OPS[op].evaluate(*(term.value for term in terms))
        except (ArithmeticError, ValueError):
            if not any(map(self.is_from_data, terms)):
                raise
            return self._undefined(op, terms)
        if all(term.is_constant() for term in terms):
            return self.constant(value)
        if op == "where" and (terms[0].is_constant() or terms[1] is terms[2]):
            return terms[1] if terms[0].value else terms[2]
        numbers = terms[1:] if op == "where" else terms
        is_logic = op.startswith("logical_") and all(term.is_bool() for term in terms)
        is_whole = is_logic or all(term.is_int() for term in numbers)
        make = self.symbols.apply_to_integers if is_whole else self.symbols.apply
        poly = make(op, *(term.poly for term in terms))
        if op in _PICKS and any(term.is_float() for term in numbers):  # a float, whichever it picks
            poly, value = self.symbols.apply("float", poly), float(value)
        return self._term(poly, value)

    def _undefined(self, op: str, terms: Sequence[Term]) -> Term:
        """The op fails on values that are made up, as `1 / (b - a)` may. Real ones may do."""
        kind = SCALAR_OPS[op].kind or ("f" if any(term.is_float() for term in terms) else "i")
        value = _MADE_UP[float if kind == "f" else int]
        definition = Definition(op, tuple(term.poly for term in terms))
        return self._term(self.symbols.define(definition, value, op), value)

    def product(self, terms: Iterable[Term]) -> Term:
        return reduce(Term.__mul__, terms, self.constant(1))

    def dense_strides(self, shape: Sequence[Term]) -> list[Term]:
        extents = tuple(size.poly for size in shape)
        return list(map(self.integer, dense(extents, row_major(len(shape)), self.symbols).strides))

    def plain_text(self, term: Term) -> str:
        """For a message about this call. The extent of a broadcast, `b if a == 1 else a`, is
        written as the shortest of `a` and `b` that it equals here."""

        def length(expr: Expr) -> int:
            text = self.printer.text(expr)
            return len(text) + _LONGEST_TEXT * ("..." in text)

        def plain(part: Expr, args: list[Expr]) -> Expr:
            if part.op != "where" or part.args[0] is not part.args[2].eq(1):
                return Expr(part.op, tuple(args), part.attr)
            extent, *sides = evaluate([part, *part.args[1:]], (), self._values)
            return min((arg for arg, side in zip(args[1:], sides) if side == extent), key=length)

        return self.printer.text(fold([term.expression], plain, self._plain)[0])

    def count_step(self) -> None:
        """Of each op and each guard."""
        self._steps += 1
        if self._steps > MAX_STEPS:
            message = (
                f"a jit function can run at most {MAX_STEPS:,} ops and tests of its numbers, since "
                "its loops are unrolled. Compile the loop's body, and keep the loop outside."
            )
            raise LimitError(located(message, users_line()))

    def decide(self, term: Term) -> Any:
        """Its value. The trace then serves only the calls in which it has this value."""
        if not term.is_constant() and term not in self.guards:
            if term.is_bool() and (assumed := self.assume(term)) is not None:
                return assumed
            self._need_value(term)
            self.count_step()
            self.guards[term] = Guard(term, users_line())
            if term.is_bool() or term.is_int():
                self.symbols.learn(term.poly, term.value)
        return term.value
