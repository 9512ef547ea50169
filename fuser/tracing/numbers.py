"""The ints and floats that a traced function sees. Arithmetic on them stays symbolic; anything
that needs a value, such as a comparison or a `range`, guards on it.

A NumPy scalar's term holds its value as a Python number, which is how torch takes it. Its stand-in
has NumPy's type, and NumPy does its arithmetic on each call, since that rounds and wraps.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy
import torch

from concretize.symbolic.expr import apply, given
from fuser.tracing.terms import Term, Terms

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LARGEST_UNROLLED_POWER = 8


def number(term: Term) -> Any:
    is_plain = term.is_bool() or term.table.are_plain
    if term.is_constant() or (is_plain and not term.table.is_from_data(term)):
        return term.table.decide(term)
    return (Int if term.is_int() else Float if term.is_float() else Bool)(term)


def argument(table: Terms, variable: str, value: Any, name: str) -> tuple[Term, Any]:
    """The term of a number that the function is given, and what the function sees instead."""
    kind = float if isinstance(value, float | numpy.floating) else int
    passed = given(variable)
    converted = apply("float" if kind is float else "trunc", passed)
    term = table.leaf(passed if type(value) is kind else converted, kind(value), name)
    if type(value) in _NUMPY_STAND_INS and not table.are_plain:
        return term, _NUMPY_STAND_INS[type(value)](term)
    if isinstance(value, numpy.generic):  # no Python number holds a `longdouble`
        return term, table.decide(table.leaf(passed, value, name))
    return term, number(term)


def numpy_type(value: object) -> Any:
    """The type of NumPy scalar that `value` stands for, or None."""
    return getattr(type(value), "numpy_type", None)


def term_of(value: object) -> object:
    """The term of a symbolic number. Anything else is returned as it is."""
    return value.node if isinstance(value, SYMBOLIC) else value


def decided(value: object) -> Any:
    if not isinstance(value, SYMBOLIC):
        return value
    plain, kind = value.node.table.decide(value.node), numpy_type(value)
    return kind(plain) if kind else plain


def hint(value: object) -> object:
    """What it is in the call being traced. This adds no guard, so nothing may depend on it."""
    return value.node.value if isinstance(value, SYMBOLIC) else value


def is_decided(value: object) -> bool:
    """Whether it is a symbolic number whose very value is guarded on."""
    return isinstance(value, SYMBOLIC) and value.node in value.node.table.guards


def is_from_data(value: Any) -> bool:
    return issubclass(type(value), SYMBOLIC) and bool(value.node.table.is_from_data(value.node))


def expected(condition: Any) -> bool:
    """For what an op requires. Where data decides it, each call checks it."""
    return bool(
        condition if type(condition) is bool else condition.node.table.expect(condition.node)
    )


def _by_numpy(function: Callable[..., object], *operands: object) -> object:
    """A NumPy function, or an operator with a NumPy operand. On scalars it stays symbolic."""
    if not all(isinstance(x, (*SYMBOLIC, int, float, numpy.generic)) for x in operands):
        return function(*map(decided, operands))
    table = next(x.node.table for x in operands if isinstance(x, SYMBOLIC))
    kinds = [numpy_type(x) for x in operands]

    def on_numbers(*values: object) -> object:
        return function(*(kind(x) if kind else x for kind, x in zip(kinds, values)))

    texts = (x.node.text if isinstance(x, SYMBOLIC) else repr(x) for x in operands)
    text = f"{function.__name__}({', '.join(texts)})"
    result = table.python(on_numbers, [term_of(x) for x in operands], text)
    stand_in = _NUMPY_STAND_INS.get(type(result.value))
    if stand_in is None:
        return table.decide(result)
    return stand_in(table.python(numpy.generic.item, [result], text))


def _ufunc(self: Any, ufunc: Any, method: str, *operands: object, **options: object) -> object:
    if method == "__call__" and not options:
        return _by_numpy(ufunc, *operands)
    return getattr(ufunc, method)(*map(decided, operands), **options)


def _power(base: Term, exponent: Term) -> Term:
    table = base.table
    if base.is_float() or exponent.is_float() or table.decide(table("lt", exponent, 0)):
        result = table("pow", base, exponent)
    elif exponent.is_constant() and exponent.value <= _LARGEST_UNROLLED_POWER:
        result = table.product([base] * exponent.value)
    else:
        result = table.python(operator.pow, [base, exponent], f"{base.text} ** {exponent.text}")
    return result


def _binary(op: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> object:
        table = self.node.table
        is_foreign = isinstance(other, numpy.generic | numpy.ndarray | complex)
        is_number = isinstance(other, (*SYMBOLIC, int, float))
        if op in _OPERATORS and (is_foreign or (is_number and numpy_type(self))):
            return _by_numpy(_OPERATORS[op], *((other, self) if reflected else (self, other)))
        if isinstance(other, SYMBOLIC):
            right = other.node
        elif is_number:
            right = table.constant(float(other) if isinstance(other, float) else int(other))
        else:
            return NotImplemented
        a, b = (right, self.node) if reflected else (self.node, right)
        return number(_power(a, b) if op == "pow" else table(op, a, b))

    return method


def _unary(op: str) -> Callable[[Any], Any]:
    return lambda self: number(self.node.table(op, self.node))


def _by_value(function: Callable[..., object]) -> Callable[..., object]:
    return lambda self, *args: function(decided(self), *args)


def _attribute_of_value(self: Any, name: str) -> object:
    """The rest of what an int or a float has, such as `real`."""
    if name.startswith("_") or not hasattr(self.__class__, name):
        raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
    return getattr(decided(self), name)


def _pow(self: Any, exponent: object, modulus: object = None) -> object:
    if modulus is None:
        return _binary("pow")(self, exponent)
    return pow(decided(self), decided(exponent), decided(modulus))


def _round(self: Any, *digits: int) -> object:
    if is_from_data(self) and not digits:
        return _unary("round")(self)
    return round(decided(self), *digits)


_ARITHMETIC = {
    **{name: name for name in ("add", "sub", "mul", "pow")},
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
}
_COMPARISONS = {name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_OPERATORS = {
    op: getattr(operator, f"__{name}__") for name, op in (_ARITHMETIC | _COMPARISONS).items()
}
_METHODS: dict[str, Any] = {
    **{f"__{name}__": _binary(op) for name, op in _ARITHMETIC.items()},
    **{f"__r{name}__": _binary(op, reflected=True) for name, op in _ARITHMETIC.items()},
    **{f"__{op}__": _binary(op) for op in _COMPARISONS},
    **{f"__{op}__": _unary(op) for op in ("neg", "abs", "floor", "ceil", "trunc")},
    **{f"__{cast.__name__}__": _by_value(cast) for cast in (int, float, hash, str, format)},
    "__round__": _round,
    "__pow__": _pow,
    "__sym_min__": _binary("minimum"),
    "__sym_max__": _binary("maximum"),
    "__sym_float__": _unary("float"),
    "__bool__": lambda self: self != 0,
    "__pos__": lambda self: self,
    "__invert__": lambda self: -1 - self,
    "__divmod__": lambda self, other: (self // other, self % other),
    "__rdivmod__": lambda self, other: (other // self, other % self),
    "__deepcopy__": lambda self, memo: self,
    "__array__": lambda self, *args, **kwargs: numpy.asarray(decided(self), *args, **kwargs),
    "__array_ufunc__": _ufunc,
    "is_integer": _by_value(lambda value: float(value).is_integer()),
    "__copy__": lambda self: self,
    "__getattr__": _attribute_of_value,
}

# `__class__` makes `isinstance(n, int)` hold, so that code which tests it takes eager's branch.
Int = type("Int", (torch.SymInt,), {**_METHODS, "__class__": property(lambda self: int)})
Float = type("Float", (torch.SymFloat,), {**_METHODS, "__class__": property(lambda self: float)})
_TRUTH = {"__bool__": decided, "__class__": property(lambda self: bool)}
Bool = type("Bool", (torch.SymBool,), {**_METHODS, **_TRUTH})
"""One that data decides. Any other comparison is a guard at once."""


def _numpy_stand_in(kind: Any) -> type:
    unary = (operator.neg, operator.abs, operator.invert)
    zero = kind(0)
    members = {
        **_METHODS,
        **{f"__{op.__name__}__": lambda self, op=op: _by_numpy(op, self) for op in unary},
        **{name: getattr(zero, name) for name in ("dtype", "shape", "ndim", "size", "itemsize")},
        "item": lambda self: number(self.node),
        "numpy_type": kind,
        "__class__": property(lambda self: kind),
    }
    base = Float if issubclass(kind, numpy.floating) else Int
    return type(base.__name__, (base,), members)


_NUMPY_STAND_INS = {
    kind: _numpy_stand_in(kind)
    for kind in (numpy.dtype(code).type for code in numpy.typecodes["AllInteger"] + "efd")
}
STANDS_FOR: dict[Any, type] = {Int: int, Float: float, Bool: bool}
STANDS_FOR |= {stand_in: kind for kind, stand_in in _NUMPY_STAND_INS.items()}
