"""A kernel under construction. Its sizes and addresses are still polynomials; `finish.py` makes
parameters of them. Equal instructions are merged."""

from typing import Any, NamedTuple

from codegen.fuse.index import Index, IndexAlgebra
from codegen.kernel.ir import Instr, Store, Type, to_float32
from concretize.errors import FuserError, Source
from concretize.symbolic.poly import ONE, ZERO, Poly
from concretize.symbolic.symbols import Symbols

Mask = int | None
"""A bool value, or None where every lane is active."""


class Buffer(NamedTuple):
    """The `attr` of a draft's load or store."""

    storage: int
    offset: Poly
    element: Type
    store: Store | None = None


class Argument(NamedTuple):
    """The `attr` of a draft's scalar."""

    value: Poly
    node: int | None = None
    """The scalar node, where repeats of the segment pass other values for it."""


class Failure(NamedTuple):
    """The `attr` of a draft's check: the error to raise."""

    error: type[FuserError]
    message: str
    source: Source


def _converted(value: bool | int | float, type: Type) -> bool | int | str:
    if type is Type.BOOL:
        return bool(value)
    if type.is_float:
        return (to_float32(value) if type is Type.FLOAT32 else float(value)).hex()
    span = 1 << 8 * type.dtype.itemsize
    low = -span // 2 if type.dtype.is_signed else 0
    return (int(value) - low) % span + low


class Draft:
    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.algebra = IndexAlgebra(symbols)
        self.body: list[Instr] = []
        self._positions: dict[Instr, int] = {}

    def add(self, op: str, type: Type, *args: int, attr: Any = None) -> int:
        instr = Instr(op, type, args, attr)
        position = self._positions.setdefault(instr, len(self.body))
        if position == len(self.body):
            self.body.append(instr)
        return position

    def type(self, value: int) -> Type:
        return self.body[value].type

    def const(self, value: bool | int | float, type: Type) -> int:
        return self.add("const", type, attr=_converted(value, type))

    def literal(self, value: int) -> bool | int | float | None:
        return self.body[value].literal if self.body[value].op == "const" else None

    def cast(self, value: int, type: Type) -> int:
        """To any type. The result for a half type is a float32 that it can hold."""
        target, literal = type.computed, self.literal(value)
        if literal is not None and (target.is_float or not isinstance(literal, float)):
            value = self.const(literal, target)
        elif self.type(value) is not target:
            value = self.add("cast", target, value)
        return self.narrow(value, type)

    def narrow(self, value: int, type: Type) -> int:
        if not type.is_half or self.literal(value) == 0:
            return value
        return self.add("narrow", Type.FLOAT32, value, attr=type)

    def loop(self, number: int, extent: Poly) -> Index:
        value = self.add("axis", Type.INDEX, attr=number)
        self.algebra.extents[value] = extent
        return Index.of(value)

    def index(self, index: Index) -> int:
        return self.add("affine", Type.INDEX, *(value for value, _ in index.terms), attr=index)

    def divide(self, index: Index, divisor: Poly) -> Index:
        """Floor division of an index that is not negative."""
        whole, rest = self.algebra.split_multiples(index, divisor)
        if self.algebra.below(rest, divisor):
            return whole
        if not rest.terms:
            return self.algebra.shifted(
                whole, self.symbols.apply("floor_divide", rest.offset, divisor)
            )
        quotient = self.add("quotient", Type.INDEX, self.index(rest), attr=divisor)
        return self.algebra.combine([(whole, ONE), (Index.of(quotient), ONE)])

    def within(self, index: Index, extent: Poly) -> int:
        if self.algebra.at_least(index, ZERO) and self.algebra.below(index, extent):
            return self.const(True, Type.BOOL)
        if self.algebra.below(index, ZERO) or self.algebra.at_least(index, extent):
            return self.const(False, Type.BOOL)
        return self.add("within", Type.BOOL, self.index(index), attr=extent)

    def both(self, mask: Mask, condition: int) -> Mask:
        if self.literal(condition):
            return mask
        return condition if mask is None else self.add("bitwise_and", Type.BOOL, mask, condition)

    def check(self, ok: int, mask: Mask, failure: Failure) -> None:
        if mask is not None:
            ok = self.add("bitwise_or", Type.BOOL, ok, self.add("bitwise_not", Type.BOOL, mask))
        self.add("check", Type.BOOL, ok, attr=failure)

    def load(self, storage: int, element: Type, address: Index, mask: Mask) -> int:
        args = [self.index(address._replace(offset=ZERO)), *([] if mask is None else [mask])]
        return self.add(
            "load", element.computed, *args, attr=Buffer(storage, address.offset, element)
        )

    def store(
        self, storage: int, element: Type, address: Index, value: int, mask: Mask, how: Store
    ) -> None:
        args = [self.index(address._replace(offset=ZERO)), value, *([] if mask is None else [mask])]
        self.add(
            "store", element.computed, *args, attr=Buffer(storage, address.offset, element, how)
        )
