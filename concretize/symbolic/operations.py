"""The ops of an `Expr`: what each computes, and how it is written in Python."""

import math
import operator
from collections.abc import Callable
from enum import IntEnum, auto
from typing import Any, NamedTuple

import torch

from concretize.symbolic.overlap import overlapping


class Binding(IntEnum):
    """How tightly a piece of Python holds together, loosest first."""

    CONDITIONAL = auto()
    OR = auto()
    AND = auto()
    NOT = auto()
    COMPARISON = auto()
    BIT_OR = auto()
    BIT_XOR = auto()
    BIT_AND = auto()
    SHIFT = auto()
    SUM = auto()
    PRODUCT = auto()
    SIGN = auto()
    ATOM = auto()


class Operation(NamedTuple):
    evaluate: Callable[..., Any]
    template: str
    """`{0}` is the first operand, `{attr}` the attribute, and `{min}` a global of that name."""
    operands: tuple[Binding, ...]
    """The loosest that each may be without brackets."""
    kind: str | None = None
    """The result's kind (b, i or f). By default a float if any operand is, and else an int."""
    binding: Binding = Binding.ATOM
    may_raise: bool = False

    @property
    def arity(self) -> int:
        return len(self.operands)


NAMESPACE: dict[str, object] = {"math": math, "torch": torch, "overlapping": overlapping}
"""The globals that the templates need, besides Python's own."""
GLOBALS = (*NAMESPACE, "abs", "bool", "float", "int", "len", "max", "min", "range", "round")

_ANY, _ATOM = Binding.CONDITIONAL, Binding.ATOM


def _infix(
    function: Callable[..., Any],
    sign: str,
    binding: Binding,
    kind: str | None = None,
    may_raise: bool = False,
) -> Operation:
    tighter = Binding(binding + 1)
    left = tighter if binding is Binding.COMPARISON else binding  # comparisons would chain
    return Operation(function, f"{{0}} {sign} {{1}}", (left, tighter), kind, binding, may_raise)


def _named(
    function: Callable[..., Any], arity: int, kind: str | None = None, may_raise: bool = True
) -> Operation:
    name = function.__name__
    name = f"{{math}}.{name}" if function.__module__ == "math" else f"{{{name}}}"
    operands = ", ".join(f"{{{position}}}" for position in range(arity))
    return Operation(function, f"{name}({operands})", (_ANY,) * arity, kind, _ATOM, may_raise)


def _slice_length(start: int | None, stop: int | None, step: int | None, extent: int) -> int:
    return len(range(extent)[start:stop:step])


_MATH = (math.sqrt, math.exp, math.log, math.log2, math.sin, math.cos, math.tan, math.tanh)
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

SCALAR_OPS = {
    "add": _infix(operator.add, "+", Binding.SUM),
    "sub": _infix(operator.sub, "-", Binding.SUM),
    "mul": _infix(operator.mul, "*", Binding.PRODUCT),
    "div": _infix(operator.truediv, "/", Binding.PRODUCT, "f", may_raise=True),
    "floor_divide": _infix(operator.floordiv, "//", Binding.PRODUCT, may_raise=True),
    "remainder": _infix(operator.mod, "%", Binding.PRODUCT, may_raise=True),
    "pow": _named(math.pow, 2, "f"),
    "neg": Operation(operator.neg, "-{0}", (_ATOM,), None, Binding.SIGN),
    "abs": _named(abs, 1, may_raise=False),
    "minimum": _named(min, 2, may_raise=False),
    "maximum": _named(max, 2, may_raise=False),
    "where": Operation(
        lambda test, a, b: a if test else b,
        "{1} if {0} else {2}",
        (Binding.OR, Binding.OR, _ANY),
        None,
        Binding.CONDITIONAL,
    ),
    "floor": _named(math.floor, 1, "i"),
    "ceil": _named(math.ceil, 1, "i"),
    "trunc": _named(int, 1, "i"),
    "round": _named(round, 1, "i"),
    "float": _named(float, 1, "f"),
    "rsqrt": Operation(
        lambda x: 1 / math.sqrt(x), "1 / {math}.sqrt({0})", (_ANY,), "f", Binding.PRODUCT, True
    ),
    "reciprocal": Operation(
        lambda x: 1 / x, "1 / {0}", (Binding.SIGN,), "f", Binding.PRODUCT, True
    ),
    **{function.__name__: _named(function, 1, "f") for function in _MATH},
    **{
        name: _infix(getattr(operator, name), sign, Binding.COMPARISON, "b")
        for name, sign in COMPARISONS.items()
    },
    "logical_and": Operation(
        lambda a, b: bool(a and b), "{bool}({0} and {1})", (Binding.AND,) * 2, "b"
    ),
    "logical_or": Operation(
        lambda a, b: bool(a or b), "{bool}({0} or {1})", (Binding.OR,) * 2, "b"
    ),
    "logical_not": Operation(operator.not_, "not {0}", (Binding.NOT,), "b", Binding.NOT),
    "bitwise_and": _infix(operator.and_, "&", Binding.BIT_AND, "i"),
    "bitwise_or": _infix(operator.or_, "|", Binding.BIT_OR, "i"),
    "bitwise_xor": _infix(operator.xor, "^", Binding.BIT_XOR, "i"),
    "bitwise_left_shift": _infix(operator.lshift, "<<", Binding.SHIFT, "i", may_raise=True),
    "bitwise_right_shift": _infix(operator.rshift, ">>", Binding.SHIFT, "i", may_raise=True),
    "slice_length": Operation(
        _slice_length, "{len}({range}({3})[{0}:{1}:{2}])", (_ANY,) * 4, "i", _ATOM, True
    ),
}
"""From numbers to a number. A graph's scalar nodes use these rows too."""

TENSOR_READS = {
    "size": Operation(lambda x, axis: x.shape[axis], "{0}.size({attr})", (_ATOM,), "i"),
    "stride": Operation(lambda x, axis: x.stride()[axis], "{0}.stride({attr})", (_ATOM,), "i"),
    "contiguous": Operation(lambda x: x.is_contiguous(), "{0}.is_contiguous()", (_ATOM,), "b"),
    "address": Operation(lambda x: x.data_ptr(), "{0}.data_ptr()", (_ATOM,), "i"),
    "item": Operation(lambda x: x.item(), "{0}.item()", (_ATOM,)),
}
"""From an input to a number. `evaluate` takes the axis last, where there is one."""

OPERATIONS = {
    **SCALAR_OPS,
    **TENSOR_READS,
    "deterministic": Operation(
        torch.are_deterministic_algorithms_enabled,
        "{torch}.are_deterministic_algorithms_enabled()",
        (),
        "b",
    ),
    "tf32": Operation(
        lambda: torch.backends.cuda.matmul.fp32_precision == "tf32",
        "({torch}.backends.cuda.matmul.fp32_precision == 'tf32')",
        (),
        "b",
    ),
    "overlap": _named(overlapping, 3, "i", may_raise=False),
    "at": Operation(operator.getitem, "{0}[{attr}]", (_ATOM,), None, _ATOM, True),
}
