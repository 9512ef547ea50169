"""An `Expr` as Python: one expression for people to read, or statements for the host to run."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from concretize.symbolic.expr import Expr, fold, parts
from concretize.symbolic.operations import GLOBALS, OPERATIONS, Binding, Operation

PLAIN_GLOBALS = {name: name for name in GLOBALS}
_LONGEST_STATEMENT = 200
"""Python's parser recurses, so a longer expression is cut into statements."""
_OF_TESTS = {
    op: OPERATIONS[op]._replace(template=f"{{0}} {word} {{1}}", binding=binding)
    for op, word, binding in (("logical_and", "and", Binding.AND), ("logical_or", "or", Binding.OR))
}
"""On bools these need no conversion."""
_ALL_AXES = {"size": "{}.shape", "stride": "{}.stride()"}
_DIVISIONS = ("div", "floor_divide", "remainder")
_RAISING = {"python", *(op for op, row in OPERATIONS.items() if row.may_raise)}


class Text(NamedTuple):
    code: str
    binding: Binding = Binding.ATOM

    def within(self, binding: Binding) -> str:
        """With brackets, if it holds together more loosely than that."""
        return self.code if self.binding >= binding else f"({self.code})"


def as_tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


def written(
    row: Operation,
    operands: Sequence[Text],
    attr: object = None,
    names: Mapping[str, str] = PLAIN_GLOBALS,
) -> Text:
    codes = [
        code if binding >= least else f"({code})"
        for (code, binding), least in zip(operands, row.operands)
    ]
    if Binding.COMPARISON <= row.binding <= Binding.SUM:  # nothing but operands and a sign
        return Text(row.template.format(*codes), row.binding)
    return Text(row.template.format(*codes, attr=attr, **names), row.binding)


def _function_name(function: object) -> str:
    return getattr(function, "__name__", None) or repr(function)


class Printer:
    """`name` gives the text of an input, by its number or name. `keep` gives that of a function, or
    of a constant that has no literal. `names` says how to reach each of `GLOBALS`."""

    def __init__(
        self,
        name: Callable[..., str],
        keep: Callable[[object], str] = _function_name,
        names: Mapping[str, str] = PLAIN_GLOBALS,
    ) -> None:
        self._name, self._keep, self._names = name, keep, names
        self.known: dict[Expr, Text] = {}

    def bind(self, expr: Expr, name: str) -> None:
        """From now on it is written as `name`."""
        self.known[expr] = Text(name)

    def text(self, expr: Expr) -> str:
        return fold([expr], self.combine, self.known)[0].code

    def combine(self, part: Expr, operands: list[Text]) -> Text:
        """One node. A subclass may give long or shared ones a name."""
        match part.op:
            case "constant":
                return self._constant(part.attr)
            case "input":
                return Text(self._name(part.attr))
            case "tuple":
                return Text(as_tuple([operand.code for operand in operands]))
            case "python":
                return Text(f"{self._keep(part.attr)}({', '.join(x.code for x in operands)})")
        on_tests = part.op in _OF_TESTS and all(arg.is_test for arg in part.args)
        row = (_OF_TESTS if on_tests else OPERATIONS)[part.op]
        return written(row, operands, part.attr, self._names)

    def _constant(self, value: object) -> Text:
        if type(value) is float and not math.isfinite(value):
            return Text(f"{self._names['float']}('{value}')")
        if type(value) is int or type(value) is float:
            return Text(repr(value), Binding.ATOM if value >= 0 else Binding.SIGN)
        return Text(repr(value) if value is None or type(value) is bool else self._keep(value))


def _may_raise(part: Expr) -> bool:
    return part.op in _RAISING and not (part.op in _DIVISIONS and part.args[1].integer)


class Statements(Printer):
    """Straight-line Python that computes nothing twice. `emit` receives each assignment.

    A part gets a variable if it is shared, if it is long, or if it may raise: `and`, `or` and `if`
    would otherwise skip it, where `evaluate` does not.
    """

    def __init__(
        self,
        emit: Callable[[str], None],
        name: Callable[..., str],
        keep: Callable[[object], str] = _function_name,
        prefix: str = "e",
    ) -> None:
        super().__init__(name, keep)
        self._emit, self._prefix = emit, prefix
        self.variables: dict[Expr, str] = {}
        """The parts that must get a variable, with its name."""
        self._uses: Counter[Expr] = Counter()
        self._axes: dict[tuple[str, Expr], str] = {}
        self._numbers = itertools.count()
        self._inline: set[Expr] = set()
        """Those whose text does some work, each time that it is used."""

    def expect(self, roots: Iterable[Expr]) -> list[Expr]:
        """Tells what will be asked for, as often as it will be, so that shared parts are seen.
        Gives the parts that are new, operands first."""
        listed = list(roots)
        fresh = parts(listed, self._uses)
        self._uses.update(listed)
        self._uses.update([arg for part in fresh for arg in part.args])
        return fresh

    def variable(self, expr: Expr) -> str:
        """A name or a literal. Whatever it takes to compute has been emitted."""
        code = self.text(expr)
        if expr in self._inline:
            self._inline.remove(expr)
            self.bind(expr, self._assigned(code))
        return self.known[expr].within(Binding.ATOM)

    def _assigned(self, code: str) -> str:
        variable = f"{self._prefix}{next(self._numbers)}"
        self._emit(f"{variable} = {code}")
        return variable

    def combine(self, part: Expr, operands: list[Text]) -> Text:
        if part.op in _ALL_AXES:  # one call for all axes is faster than one for each
            key = part.op, part.args[0]
            if key not in self._axes:
                self._axes[key] = self._assigned(_ALL_AXES[part.op].format(operands[0].code))
            text = Text(f"{self._axes[key]}[{part.attr}]")
        else:
            text = super().combine(part, operands)
        if part.op in ("constant", "input"):
            return text
        if part in self.variables:
            self._emit(f"{self.variables[part]} = {text.code}")
            return Text(self.variables[part])
        if self._uses[part] > 1 or len(text.code) > _LONGEST_STATEMENT or _may_raise(part):
            return Text(self._assigned(text.code))
        self._inline.add(part)
        return text
