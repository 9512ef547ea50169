"""Checks a kernel against the specification in `ir.py`. A back end would turn a broken one into
code that reads the wrong memory, so each verifies what it is about to compile."""

from collections.abc import Iterator, Sequence

from codegen.kernel.analysis import Analysis, bit_set
from codegen.kernel.ir import Float, Instr, Kernel, Reduction, Store, Type, as_literal
from codegen.kernel.online import peak_of
from codegen.kernel.positions import EXTREMES, extreme_of
from concretize.errors import CompileError
from concretize.graph.pointwise import MATH_FUNCTIONS, POINTWISE, PRIMITIVES

Faults = Iterator[str]

_REWRITTEN = ("exp_sum", *EXTREMES)
_COMPARISONS = ("eq", "ne", "lt", "le")
_BITWISE = frozenset(("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"))
_ON_BOOLS = _BITWISE | {"eq", "ne", "where"}
_NOT_ON_FLOATS = _BITWISE | {"trunc_div", "bitwise_left_shift", "bitwise_right_shift"}
_ONLY_ON_FLOATS = MATH_FUNCTIONS - {"pow", "fmod"} | {
    *("div", "abs", "sqrt", "rsqrt", "copysign", "floor", "ceil", "trunc", "round")
}
_ATTRIBUTES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("axis", "size", "scalar", "load", "check"), int),
    **{"const": (int, Float), "narrow": Type, "store": Store},
    **dict.fromkeys(("reduce", "scan"), Reduction),
    **dict.fromkeys(("part", "affine", "quotient", "within", "cast", *PRIMITIVES), type(None)),
}


def _loop_faults(kernel: Kernel) -> Faults:
    axes = [axis for loop in kernel.loops for axis in loop.axes]
    if not axes or axes != list(range(len(axes))) or not all(loop.axes for loop in kernel.loops):
        yield "each loop must have axes, numbered in order"
    if kernel.sizes < len(axes):
        yield "an axis has no size parameter for its extent"
    for number, (own, parent, bound) in enumerate(kernel.loops):
        if parent not in (range(number) or (None,)):
            yield f"loop {number} is in no earlier loop"
        if bound is not None and (not number or len(own) > 1):
            yield f"loop {number} cannot have a bound"
        if bound is not None and not (
            bound in range(len(kernel.body)) and kernel.body[bound].type is Type.INDEX
        ):
            yield f"the bound of loop {number} is not an index"
    if Type.INDEX in kernel.pointers or not {*kernel.scalars} <= {Type.INT64, Type.FLOAT64}:
        yield "a parameter has a type that cannot be passed"


def _attribute_faults(kernel: Kernel, position: int) -> Faults:
    instr = kernel.body[position]
    counts = {"axis": kernel.rank, "size": kernel.sizes, "scalar": len(kernel.scalars)}
    match instr.op:
        case "axis" | "size" | "scalar" if instr.number not in range(counts[instr.op]):
            yield f"there is no such {instr.op}"
        case "load" | "store" if instr.pointer not in range(len(kernel.pointers)):
            yield "there is no such pointer"
        case "check" if instr.number < 1:
            yield "checks are numbered from 1"
        case "const" if isinstance(instr.attr, Float) != instr.type.is_float or (
            instr.attr != as_literal(instr.literal, instr.type)
        ):
            yield "its type cannot hold its literal"
        case "narrow" if not instr.half.is_half:
            yield "it must round to a half type"
        case "store":
            outer, inner = kernel.outer_axes, kernel.inner_axes
            if instr.store.axes not in (outer, outer + inner, inner or outer):
                yield "it must run over the outer axes, the inner axes or both"
            if instr.store.kind not in ("sum", "prod", "amax", "amin"):
                yield "there is no such reduction"
        case "scan" if not kernel.inner or instr.reduction.axes != kernel.inner_axes:
            yield "a scan runs over the inner loop"
        case "reduce" | "scan":
            kind, axes = instr.reduction
            loop = next((loop for loop in kernel.loops if loop.axes == axes), None)
            own = ("logsumexp",) if instr.op == "scan" else ("dot", *_REWRITTEN)
            if kind not in ("sum", "prod", "amax", "amin", *own):
                yield "there is no such reduction"
            elif loop is None:
                yield "its axes are not those of one loop"
            elif loop.bound is not None and loop.bound >= position:
                yield "it comes before its loop's bound"


def _signature(kernel: Kernel, instr: Instr, given: Sequence[Type]) -> tuple[list[Type], Type]:
    """The types that its operands and its result must have."""
    own, index, count = instr.type, Type.INDEX, len(given)
    match instr.op:
        case "axis" | "size" | "part":
            return [], index
        case "scalar":
            return [], kernel.scalars[instr.number]
        case "const":
            return [], own
        case "affine":
            return [index] * (count | 1), index
        case "quotient" | "within":
            return [index, index], index if instr.op == "quotient" else Type.BOOL
        case "load":
            return [index, *[Type.BOOL] * (count > 1)], kernel.pointers[instr.pointer].computed
        case "store":
            element = kernel.pointers[instr.pointer].computed
            return [index, element, *[Type.BOOL] * (count > 2)], element
        case "check":
            return [Type.BOOL], Type.BOOL
        case "cast":
            return [given[0] if given else own], own
        case "narrow":
            return [Type.FLOAT32], Type.FLOAT32
        case "reduce" if instr.reduction.kind in EXTREMES:
            return [given[0] if given else own, Type.INT64], Type.INT64
        case "reduce" | "scan":
            kind = instr.reduction.kind
            return [own] * (1 + (kind == "dot" or (kind == "exp_sum" and count > 1))), own
        case "where":
            return [Type.BOOL, own, own], own
    if instr.op in _COMPARISONS:
        return [given[0] if given else own] * 2, Type.BOOL
    return [own] * POINTWISE[instr.op].arity, own


def _takes(instr: Instr, type: Type) -> bool:
    """Whether a primitive or a reduction is defined on operands of this type."""
    if instr.op in ("reduce", "scan"):
        kind = instr.reduction.kind
        if kind == "dot":
            return type is Type.FLOAT32
        return (
            type.is_float
            or kind in ("amax", "amin", *EXTREMES)
            or (kind in ("sum", "prod") and type != Type.BOOL)
        )
    if type is Type.BOOL:
        return instr.op in _ON_BOOLS
    return instr.op not in (_NOT_ON_FLOATS if type.is_float else _ONLY_ON_FLOATS)


def _form_faults(kernel: Kernel, position: int) -> Faults:
    """Each test relies on those before it, so only the first fault may be taken."""
    body, instr = kernel.body, kernel.body[position]
    if instr.op not in _ATTRIBUTES:
        yield "there is no such op"
    if not isinstance(instr.attr, _ATTRIBUTES[instr.op]):
        yield "its attribute is of the wrong kind"
    if not all(
        0 <= arg < position and body[arg].op not in ("store", "check") for arg in instr.args
    ):
        yield "an operand is not an earlier value"
    if instr.type.is_half:
        yield "no value has a half type"
    if position and body[position - 1].op == "store" and instr.op != "store":
        yield "it follows a store"
    yield from _attribute_faults(kernel, position)
    given = [body[arg].type for arg in instr.args]
    operands, result = _signature(kernel, instr, given)
    if (given, instr.type) != (operands, result):
        yield f"it should take [{', '.join(t.value for t in operands)}] and give {result.value}"
    computes = instr.op in PRIMITIVES or instr.op in ("reduce", "scan")
    if computes and not _takes(instr, given[-1]):
        yield f"it is not defined on {given[-1].value}"
    if instr.op == "affine" and any(body[a].op not in ("size", "const") for a in instr.args[::2]):
        yield "its offset and its factors must be sizes or constants"


class _Scopes:
    """Checks that each value of a well-formed kernel has a loop to be computed in."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.analysis = kernel, Analysis(kernel)
        self.visible: list[int] = []
        """For each loop, its axes and those of the loops around it."""
        for axes, parent, _ in kernel.loops:
            self.visible.append(bit_set(axes) | (0 if parent is None else self.visible[parent]))
        self._after_columns = self.analysis.after_columns
        self._after_others: set[int] = set()
        """The values that follow from any other reduction, short of a column reduction."""
        self._axes: set[int] = set()
        self._has_scan = bool(self.analysis.find("scan"))

    def _strays(self, position: int, allowed: int) -> bool:
        return any(self.analysis.axes[arg] & ~allowed for arg in self.kernel.body[position].args)

    def bound_faults(self) -> Faults:
        for number, (_, parent, bound) in enumerate(self.kernel.loops):
            if bound is not None and parent is not None:
                varies = self.analysis.axes[bound] & ~self.visible[parent]
                waits = bound in self._after_columns or (number == 1 and self.analysis.depth[bound])
                if varies or waits:
                    yield f"the bound of loop {number} is not known when that loop starts"

    def faults(self, position: int) -> Faults:
        """Call it for each position in order."""
        kernel, analysis, instr = self.kernel, self.analysis, self.kernel.body[position]
        rows = analysis.outer_axes | analysis.inner_axes
        if all(analysis.axes[position] & ~visible for visible in self.visible):
            yield "it varies along loops of which neither is inside the other"
        match instr.op:
            case "axis":
                if instr.number in self._axes:
                    yield "its axis has a position already"
                self._axes.add(instr.number)
            case "check" if self._strays(position, rows):
                yield "it is in a nested loop"
            case "store" if self._strays(position, bit_set(instr.store.axes)):
                yield "it varies along an axis that it does not run over"
            case "part" if not kernel.inner:
                yield "only a kernel with an inner loop has parts"
            case "reduce" | "scan":
                yield from self._reduction_faults(position)
        yield from self._column_faults(position)

    def _reduction_faults(self, position: int) -> Faults:
        kernel, analysis, instr = self.kernel, self.analysis, self.kernel.body[position]
        number = [loop.axes for loop in kernel.loops].index(instr.reduction.axes)
        if not kernel.inner:
            yield "a kernel with a reduction needs an inner loop"
        if self._strays(position, self.visible[number or 1]):
            yield "its operand varies along a loop that is not around this one"
        if instr.op == "reduce" and number == 1 and self._has_scan:
            yield "it shares its loop with a scan"
        if not self._after_columns.isdisjoint(analysis.sources(position)):
            yield "it reduces what follows from a column reduction"
        if instr.reduction.kind == "exp_sum":
            peak = peak_of(analysis, position)
            if peak is None or analysis.depth[peak] != analysis.depth[position]:
                yield "no `amax` of its operand shares its pass"
        if instr.reduction.kind in EXTREMES and extreme_of(analysis, position) is None:
            yield "no extreme of its operand shares its pass"

    def _column_faults(self, position: int) -> Faults:
        analysis, instr = self.analysis, self.kernel.body[position]
        if position in analysis.column_reductions:
            return
        if instr.op in ("reduce", "scan") or not self._after_others.isdisjoint(instr.args):
            self._after_others.add(position)
        stores_columns = instr.op == "store" and 0 not in instr.store.axes
        if self._after_columns.isdisjoint(instr.args):
            if stores_columns:
                yield "it leaves out the outer axes, but follows no column reduction"
        else:
            in_rows = instr.op == "store" and not stores_columns
            if in_rows or analysis.axes[position] & ~analysis.inner_axes:
                yield "it needs a column reduction before the rows are done"
            if position in self._after_others:
                yield "it runs when the rows are done, but needs another kind of reduction"


def _faults(kernel: Kernel, rewritten: bool) -> Faults:
    yield from _loop_faults(kernel)
    for position, instr in enumerate(kernel.body):
        yield from (f"v{position}: {instr}: {fault}" for fault in _form_faults(kernel, position))
        is_online = instr.op == "reduce" and instr.reduction.kind in _REWRITTEN
        is_partial = instr.op == "part" or (instr.op == "store" and instr.store.partial)
        if not rewritten and (is_online or is_partial):
            yield f"v{position}: {instr}: only a back end's own rewrite may add it"
    scopes = _Scopes(kernel)
    for position, instr in enumerate(kernel.body):
        yield from (f"v{position}: {instr}: {fault}" for fault in scopes.faults(position))
    yield from scopes.bound_faults()


def verify(kernel: Kernel, rewritten: bool = False) -> Kernel:
    if fault := next(_faults(kernel, rewritten), None):
        raise CompileError(f"internal error: a kernel is malformed: {fault}.")
    return kernel
