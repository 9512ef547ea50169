"""The one expression for what the host computes from a call's inputs: sizes, bounds, offsets,
guards and tuning facts. Most are integers; floats, bools and tuples use the same nodes.

    op              args              attr
    constant                          the value
    input                             which one: a plan numbers its inputs, a trace names them
    size, stride    an input          the axis
    contiguous      an input
    address         an input                           of its first element, in bytes
    item            an input                           its one element
    deterministic                                      whether torch's deterministic mode is on
    tf32                                               whether a GPU may multiply float32 as TF32
    overlap         addresses, spans, written          see `overlapping`
    tuple           the items
    at              a tuple           the position
    python          any               a pure function  for what no other op can say; not in plans

Any other op is a row of `SCALAR_OPS`, with Python's meaning.

Equal expressions are one object, so `==` and `hash` take constant time and nothing recurses.
`fold` is the only way through one: evaluating, printing and solving are each a function for a node.
"""

from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeVar
from weakref import ref

from concretize.symbolic.operations import OPERATIONS, SCALAR_OPS

T = TypeVar("T")


class _Entry(ref["Expr"]):
    """As in a `WeakValueDictionary`, which takes three times as long."""

    __slots__ = ("key",)
    key: tuple[object, ...]


_MADE: dict[tuple[object, ...], _Entry] = {}


def _forget(entry: _Entry) -> None:
    _remove_dead_weakref(_MADE, entry.key)  # atomic, as `setdefault` is, so there is no lock


class Expr:
    """The arithmetic operators are for integers, and `&`, `|` and `~` for tests."""

    __slots__ = ("__weakref__", "args", "attr", "op")
    op: str
    args: "tuple[Expr, ...]"
    attr: Any

    def __new__(cls, op: str, args: "tuple[Expr, ...]" = (), attr: Hashable = None) -> "Expr":
        # A constant's text tells 0.0 from -0.0, and makes one of all NaNs.
        kind = type(attr)
        key = op, args, kind, repr(attr) if kind is not int and op == "constant" else attr
        entry = _MADE.get(key)
        while True:
            if entry is not None:
                if (found := entry()) is not None:
                    return found
                _forget(entry)
            made = object.__new__(cls)
            made.op, made.args, made.attr = op, args, attr
            own = _Entry(made, _forget)
            own.key = key
            if (entry := _MADE.setdefault(key, own)) is own:
                return made

    def __reduce__(self) -> tuple[object, ...]:
        return _last_of, (flatten([self])[0],)

    def __repr__(self) -> str:
        rows, _ = flatten([self])
        return "Expr({})".format("; ".join(" ".join(map(str, row)) for row in rows))

    def __bool__(self) -> bool:
        raise TypeError("an Expr has no truth value until it is evaluated.")

    @property
    def integer(self) -> int | None:
        """The value, if this is a constant int."""
        return self.attr if self.op == "constant" and type(self.attr) is int else None

    @property
    def is_test(self) -> bool:
        """Whether it is certain to give a bool."""
        if self.op == "constant":
            return type(self.attr) is bool
        return self.op in OPERATIONS and OPERATIONS[self.op].kind == "b"

    def __add__(self, other: "Expr | int") -> "Expr":
        other = as_expr(other)
        return self if other is _ZERO else other if self is _ZERO else apply("add", self, other)

    def __sub__(self, other: "Expr | int") -> "Expr":
        return self if as_expr(other) is _ZERO else apply("sub", self, other)

    def __mul__(self, other: "Expr | int") -> "Expr":
        other = as_expr(other)
        return self if other is _ONE else other if self is _ONE else apply("mul", self, other)

    def __floordiv__(self, other: "Expr | int") -> "Expr":
        return self if as_expr(other) is _ONE else apply("floor_divide", self, other)

    def __mod__(self, other: "Expr | int") -> "Expr":
        return apply("remainder", self, other)

    def __radd__(self, other: int) -> "Expr":
        return constant(other) + self

    def __rsub__(self, other: int) -> "Expr":
        return constant(other) - self

    def __rmul__(self, other: int) -> "Expr":
        return constant(other) * self

    def __neg__(self) -> "Expr":
        return apply("neg", self)

    def __lt__(self, other: "Expr | float") -> "Expr":
        return apply("lt", self, other)

    def __le__(self, other: "Expr | float") -> "Expr":
        return apply("le", self, other)

    def __gt__(self, other: "Expr | float") -> "Expr":
        return apply("gt", self, other)

    def __ge__(self, other: "Expr | float") -> "Expr":
        return apply("ge", self, other)

    def eq(self, other: "Expr | float") -> "Expr":
        return apply("eq", self, other)

    def ne(self, other: "Expr | float") -> "Expr":
        return apply("ne", self, other)

    def __and__(self, other: "Expr") -> "Expr":
        return all_of([self, other])

    def __or__(self, other: "Expr") -> "Expr":
        return any_of([self, other])

    def __invert__(self) -> "Expr":
        return apply("logical_not", self)


def constant(value: Hashable) -> Expr:
    return Expr("constant", (), value)


_ZERO, _ONE = constant(0), constant(1)
TRUE, FALSE = constant(True), constant(False)


def as_expr(value: Expr | Hashable) -> Expr:
    return value if type(value) is Expr else constant(value)


def given(which: int | str) -> Expr:
    """An input: a number, or a tensor to `read` from."""
    return Expr("input", (), which)


def read(what: str, which: int | str, axis: int | None = None) -> Expr:
    """A row of `TENSOR_READS`, of an input."""
    return Expr(what, (given(which),), axis)


def apply(op: str, *operands: Expr | Hashable) -> Expr:
    """A row of `SCALAR_OPS`. On constants it is a constant, unless that raises."""
    args = tuple(map(as_expr, operands))
    for arg in args:
        if arg.op != "constant":
            return Expr(op, args)
    try:
        return constant(SCALAR_OPS[op].evaluate(*(arg.attr for arg in args)))
    except (ArithmeticError, ValueError):
        return Expr(op, args)


def where(test: Expr, then: Expr | int, otherwise: Expr | int) -> Expr:
    then, otherwise = as_expr(then), as_expr(otherwise)
    if test.op == "constant" or then is otherwise:
        return then if then is otherwise or test.attr else otherwise
    return apply("where", test, then, otherwise)


def _joined(op: str, tests: Iterable[Expr], neutral: Expr, decisive: Expr) -> Expr:
    distinct = dict.fromkeys(test for test in tests if test is not neutral)
    if decisive in distinct or not distinct:
        return decisive if distinct else neutral
    return reduce(lambda a, b: Expr(op, (a, b)), distinct)


def all_of(tests: Iterable[Expr]) -> Expr:
    return _joined("logical_and", tests, TRUE, FALSE)


def any_of(tests: Iterable[Expr]) -> Expr:
    return _joined("logical_or", tests, FALSE, TRUE)


def product(factors: Iterable[Expr]) -> Expr:
    return reduce(Expr.__mul__, factors, _ONE)


def _never(part: Expr) -> bool:
    return False


def parts(
    roots: Iterable[Expr], known: Container[Expr] = (), is_leaf: Callable[[Expr], bool] = _never
) -> list[Expr]:
    """The roots and all that they are computed from, operands first, short of what is `known`."""
    found: dict[Expr, None] = {}
    pending = list(roots)[::-1]
    while pending:
        part = pending[-1]
        if part in found or part in known:
            pending.pop()
            continue
        for arg in part.args[::-1] if is_leaf is _never or not is_leaf(part) else ():
            if arg not in found and arg not in known:
                pending.append(arg)
        if pending[-1] is part:
            found[pending.pop()] = None
    return list(found)


def fold(
    roots: Sequence[Expr],
    combine: Callable[[Expr, list[T]], T],
    known: dict[Expr, T] | None = None,
    is_leaf: Callable[[Expr], bool] = _never,
) -> list[T]:
    """Calls `combine(part, results for its operands)` once for each part, and gives the results
    for the roots. `known` has the results so far, and receives the new ones. A part that
    `is_leaf` is given no operands."""
    known = {} if known is None else known
    for part in parts(roots, known, is_leaf):
        known[part] = combine(part, [] if is_leaf(part) else [known[arg] for arg in part.args])
    return [known[root] for root in roots]


def compute(op: str, attr: Any, operands: Sequence[Any]) -> Any:
    """One op on values. An input is not an op."""
    match op:
        case "constant":
            return attr
        case "tuple":
            return tuple(operands)
        case "python":
            return attr(*operands)
    function = OPERATIONS[op].evaluate
    return function(*operands) if attr is None else function(*operands, attr)


def evaluate(
    roots: Sequence[Expr],
    inputs: Sequence[object] | Mapping[Any, object],
    known: dict[Expr, Any] | None = None,
) -> list[Any]:
    """A tensor among `inputs` may be anything that has the methods which are read."""

    def value(part: Expr, operands: list[Any]) -> Any:
        return inputs[part.attr] if part.op == "input" else compute(part.op, part.attr, operands)

    return fold(roots, value, known)


def substitute(roots: Sequence[Expr], replacements: dict[Expr, Expr]) -> list[Expr]:
    """Also simplifies what that makes constant. `replacements` receives the rebuilt parts."""

    def rebuilt(part: Expr, args: list[Expr]) -> Expr:
        if part.op == "where":
            return where(*args)
        if part.op in _REBUILD and (part.op in ("add", "mul") or all(a.is_test for a in args)):
            return _REBUILD[part.op](*args)
        if part.op in SCALAR_OPS:
            return apply(part.op, *args)
        return Expr(part.op, tuple(args), part.attr)

    return fold(roots, rebuilt, replacements)


_REBUILD: dict[str, Callable[..., Expr]] = {
    "add": Expr.__add__,
    "mul": Expr.__mul__,
    "logical_and": Expr.__and__,
    "logical_or": Expr.__or__,
}

Row = tuple[str, tuple[int, ...], Any]
"""An op, the positions of earlier rows that are its operands, and its attribute."""


def flatten(roots: Sequence[Expr]) -> tuple[list[Row], list[int]]:
    """A table to store, and the position of each root in it."""
    rows: list[Row] = []

    def position(part: Expr, args: list[int]) -> int:
        rows.append((part.op, tuple(args), part.attr))
        return len(rows) - 1

    return rows, fold(roots, position)


def unflatten(rows: Iterable[Row]) -> list[Expr]:
    made: list[Expr] = []
    for op, args, attr in rows:
        made.append(Expr(op, tuple(made[arg] for arg in args), attr))
    return made


def _last_of(rows: list[Row]) -> Expr:
    return unflatten(rows)[-1]
