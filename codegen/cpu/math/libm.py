"""Calls to the C library, one lane at a time."""

from collections.abc import Sequence

from codegen.cpu.llvm import Function, Register
from codegen.cpu.math.formula import Formula
from concretize.graph.pointwise import MATH_FUNCTIONS


def _symbol(name: str, element: str) -> str:
    symbol = name + "f" if element == "float" else name
    # Plain `lgamma` writes a global, which threads would fight over.
    return symbol + "_r" if name == "lgamma" else symbol


LIBM_SYMBOLS = frozenset(
    _symbol(name, element)
    for name in MATH_FUNCTIONS | {"trunc"}  # LLVM calls `trunc` on x86 without SSE4.1
    for element in ("float", "double")
)
"""Every C function that the generated code may refer to."""


def call_libm(f: Function, name: str, args: Sequence[Register]) -> Register:
    """Loops over the lanes rather than unrolling them, to keep the IR small."""
    element, lanes = args[0].element, args[0].lanes
    if not lanes:
        sign = [f.stack("i32", "sign")] if name == "lgamma" else []
        return f.call(_symbol(name, element), element, 0, *args, *sign)
    slots = [f.stack(arg.type, name) for arg in args]
    for slot, arg in zip(slots, args):
        f.store(slot, arg)
    with f.loop(0, lanes, hint="lane") as lane:
        addresses = [f.offset(slot, element, lane) for slot in slots]
        f.store(addresses[0], call_libm(f, name, [f.load(at, element) for at in addresses]))
    return f.load(slots[0], element, lanes, name)


def libm_where(condition: Formula, name: str, args: Sequence[Formula], result: Formula) -> Formula:
    """Replaces `result` by libm's in the lanes, expected to be rare, where the condition holds."""
    f = result.f
    merged = f.variable(result.value, name)
    with f.when(f.any(condition.value), rarely=True):
        slow = Formula(f, call_libm(f, name, [arg.value for arg in args]))
        merged.set(result.where(condition, slow).value)
    return Formula(f, merged.get())
