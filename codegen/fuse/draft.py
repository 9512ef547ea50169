"""A kernel under construction. Its sizes and addresses are still polynomials; `finish.py` makes
parameters of them. Equal instructions are merged."""

from typing import NamedTuple

from codegen.fuse.index import Index, IndexAlgebra
from codegen.kernel.ir import Float, Type, as_literal
from codegen.kernel.liveness import live_positions
from concretize.errors import FuserError, Source
from concretize.symbolic.poly import ONE, ZERO, Poly
from concretize.symbolic.symbols import Symbols

Mask = int | None
"""A bool value, or None where every lane is active."""


class Pointee(NamedTuple):
    """What a pointer points at. It is the `attr` of a draft's load."""

    storage: int
    offset: Poly
    element: Type


class DraftStore(NamedTuple):
    """The `attr` of a draft's store. The flags are those of `Store`."""

    buffer: Pointee
    per_element: bool
    """Runs at each point of the inner loops too."""
    accumulate: bool = False
    scattered: bool = False
    in_place: bool = False
    kind: str = "sum"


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


DraftAttribute = (
    int | str | Float | Type | Poly | Index | Pointee | DraftStore | Argument | Failure | None
)


class DraftInstr(NamedTuple):
    """As an `Instr`, but an `affine` has its `Index`, a `quotient` or a `within` has its second
    operand as a `Poly`, and a reduction has just its kind: it is over the inner loops, unless that
    is `nested_dot`."""

    op: str
    type: Type
    args: tuple[int, ...]
    attr: DraftAttribute


class Draft:
    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.algebra = IndexAlgebra(symbols)
        self.body: list[DraftInstr] = []
        self.loops: dict[int, int] = {}
        """The loop of the `Space` that each `axis` value counts."""
        self.nested: dict[int, Poly] = {}
        """The `axis` value and the extent of the nested loop, if there is one."""
        self.bound: int | None = None
        """The index at which the inner loop stops, if that is before its extent."""
        self._positions: dict[DraftInstr, int] = {}

    def add(self, op: str, type: Type, *args: int, attr: DraftAttribute = None) -> int:
        instr = DraftInstr(op, type, args, attr)
        position = self._positions.setdefault(instr, len(self.body))
        if position == len(self.body):
            self.body.append(instr)
        return position

    def type(self, value: int) -> Type:
        return self.body[value].type

    def const(self, value: bool | int | float, type: Type) -> int:
        return self.add("const", type, attr=as_literal(value, type))

    def literal(self, value: int) -> bool | int | float | None:
        op, _, _, attr = self.body[value]
        if op == "const" and isinstance(attr, int | Float):
            return attr.value if isinstance(attr, Float) else attr
        return None

    def live(self) -> list[int]:
        effects = [p for p, instr in enumerate(self.body) if instr.op in ("check", "store")]
        return live_positions(self.body, effects if self.bound is None else [*effects, self.bound])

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
        self.algebra.extents[value], self.loops[value] = extent, number
        return Index.of(value)

    def nested_loop(self, extent: Poly) -> Index:
        value = self.add("axis", Type.INDEX, attr="nested")
        self.algebra.extents[value] = self.nested[value] = extent
        return Index.of(value)

    def index(self, index: Index) -> int:
        return self.add("affine", Type.INDEX, *(value for value, _ in index.terms), attr=index)

    def divide(self, index: Index, divisor: Poly) -> Index:
        """Floor division of an index that is not negative."""
        whole, rest = self.algebra.split_multiples(index, divisor)
        if self.algebra.below(rest, divisor):
            return whole
        divisor = self.symbols.at_least_one(divisor)  # masked lanes divide too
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
            "load", element.computed, *args, attr=Pointee(storage, address.offset, element)
        )

    def store(self, write: DraftStore, address: Index, value: int, mask: Mask) -> None:
        """`write.buffer` holds the address's offset."""
        args = [self.index(address._replace(offset=ZERO)), value, *([] if mask is None else [mask])]
        self.add("store", write.buffer.element.computed, *args, attr=write)
