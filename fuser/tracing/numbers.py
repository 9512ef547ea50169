"""The ints and floats that a traced function sees. Arithmetic on them stays symbolic; anything
that needs a value, such as a comparison or a `range`, guards on it."""

import operator
from collections.abc import Callable
from typing import Any

import numpy
import torch

from fuser.tracing.terms import Term

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LARGEST_UNROLLED_POWER = 8


def number(term: Term) -> Any:
    if term.op == "constant" or term.is_bool():
        return term.table.decide(term)
    return Int(term) if term.is_int() else Float(term)


def term_of(value: Any) -> Any:
    """The term of a symbolic number. Anything else is returned as it is."""
    return value.node if isinstance(value, SYMBOLIC) else value


def decided(value: Any) -> Any:
    return value.node.table.decide(value.node) if isinstance(value, SYMBOLIC) else value


def _power(base: Term, exponent: Term) -> Term:
    table = base.table
    if base.is_float() or exponent.is_float() or table.decide(table("lt", exponent, 0)):
        result = table("pow", base, exponent)
    elif exponent.op == "constant" and exponent.value <= _LARGEST_UNROLLED_POWER:
        result = table.product([base] * exponent.value)
    else:
        result = table.python(operator.pow, [base, exponent], f"{base.text} ** {exponent.text}")
    return result


def _binary(op: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        table = self.node.table
        if isinstance(other, SYMBOLIC):
            right = other.node
        elif isinstance(other, int | float):
            right = table.constant(float(other) if isinstance(other, float) else int(other))
        elif type(other).__module__ == "numpy" or isinstance(other, complex):
            name = {"div": "truediv", "floor_divide": "floordiv", "remainder": "mod"}.get(op, op)
            operands = (other, decided(self)) if reflected else (decided(self), other)
            return getattr(operator, name)(*operands)
        else:
            return NotImplemented
        a, b = (right, self.node) if reflected else (self.node, right)
        return number(_power(a, b) if op == "pow" else table(op, a, b))

    return method


def _unary(op: str) -> Callable[[Any], Any]:
    return lambda self: number(self.node.table(op, self.node))


def _by_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(decided(self), *args)


def _attribute_of_value(self: Any, name: str) -> Any:
    """The rest of what an int or a float has, such as `real`."""
    if name.startswith("_") or not hasattr(self.__class__, name):
        raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
    return getattr(decided(self), name)


_ARITHMETIC = {
    **{name: name for name in ("add", "sub", "mul", "pow")},
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
}
_METHODS: dict[str, Any] = {
    **{f"__{name}__": _binary(op) for name, op in _ARITHMETIC.items()},
    **{f"__r{name}__": _binary(op, reflected=True) for name, op in _ARITHMETIC.items()},
    **{f"__{op}__": _binary(op) for op in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"__{op}__": _unary(op) for op in ("neg", "abs", "floor", "ceil", "trunc")},
    **{f"__{cast.__name__}__": _by_value(cast) for cast in (int, float, hash, str, format, round)},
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
    "is_integer": _by_value(lambda value: float(value).is_integer()),
    "__copy__": lambda self: self,
    "__getattr__": _attribute_of_value,
}

# `__class__` makes `isinstance(n, int)` hold, so that code which tests it takes eager's branch.
Int = type("Int", (torch.SymInt,), {**_METHODS, "__class__": property(lambda self: int)})
Float = type("Float", (torch.SymFloat,), {**_METHODS, "__class__": property(lambda self: float)})
