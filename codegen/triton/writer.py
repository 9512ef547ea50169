"""Writes a kernel's instructions as Triton statements on tiles."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from codegen.kernel.analysis import Analysis
from codegen.kernel.ir import Instr, Loop, Type, identity
from codegen.triton import primitives
from codegen.triton.alignment import pointer_of
from codegen.triton.primitives import COMBINERS, constant, literal, type_name

Shape = tuple[int, ...]
"""Empty for a scalar; otherwise each dimension is the tile's or 1."""

CHECK_MESSAGE = "fuser: an index is out of range or a divisor is zero; check "


class TileCode(NamedTuple):
    """The name or the expression that gives a value."""

    code: str
    shape: Shape


class ParameterNames(NamedTuple):
    """The names of a kernel's parameters."""

    pointers: list[str]
    sizes: list[str]
    scalars: list[str]

    @staticmethod
    def of(analysis: Analysis) -> "ParameterNames":
        kernel, body = analysis.kernel, analysis.kernel.body
        written = {store.pointer for store in kernel.stores}
        roles = {
            body[arg].number: "stride" if number else "offset"
            for position in analysis.find("affine")
            for number, arg in enumerate(body[position].args[::2])
            if body[arg].op == "size"
        } | dict.fromkeys(range(kernel.rank), "extent")
        return ParameterNames(
            [f"{'out' if n in written else 'in'}{n}" for n in range(len(kernel.pointers))],
            [f"{roles.get(n, 'size')}{n}" for n in range(kernel.sizes)],
            [f"scalar{n}" for n in range(len(kernel.scalars))],
        )


def broadcast(shapes: Iterable[Shape]) -> Shape:
    return tuple(max(sizes) for sizes in zip(*filter(None, shapes)))


def widened(code: str, shape: Shape, wanted: Shape) -> str:
    return code if shape == wanted else f"tl.broadcast_to({code}, {list(wanted)})"


class Writer:
    """The statements so far, and the values that they leave in scope."""

    def __init__(
        self, analysis: Analysis, tile: Shape, inner_dimension: int, index_type: Type
    ) -> None:
        self.analysis = analysis
        self.body = analysis.kernel.body
        self.parameters = ParameterNames.of(analysis)
        self.tile = tile
        self.inner_dimension = inner_dimension
        self.reduced = tuple(1 if d == self.inner_dimension else n for d, n in enumerate(self.tile))
        """The shape of a reduction's result."""
        self.index_type = index_type
        self.lines: list[str] = []
        self.values: dict[int, TileCode] = {}
        self.axes: dict[int, TileCode] = {}
        self.in_range: dict[int, TileCode] = {}
        """For each dimension of the tile, which of its lanes are points of the kernel."""
        self.part = TileCode("part", ())
        self.row_length: TileCode | None = None
        """Of each row in the tile, if the inner loop has a bound."""
        self._guards: list[TileCode] | None = None
        """Inside nested loops: the lanes that have not yet reached each loop's bound."""
        self.eviction = ""
        """The cache policy of loads that sweep the inner axes."""
        self.promised: dict[int, int] = {}
        """The loads and stores whose vectors are known to be aligned, each with the bytes."""
        self._indent = 1
        self._suffix = ""
        self._approximate: set[int] = set()
        """Exponentials and sums of them. Dividing by one need not be correctly rounded."""
        for position, instr in enumerate(self.body):
            kind = instr.reduction.kind if instr.op == "reduce" else instr.op
            adds = kind in ("add", "sum") and not self._approximate.isdisjoint(instr.args)
            if adds or (kind in ("exp", "exp_sum") and len(instr.args) == 1):
                self._approximate.add(position)

    def line(self, text: str) -> None:
        self.lines.append("    " * self._indent + text if text else "")

    def assign(self, name: str, code: str, shape: Shape = ()) -> TileCode:
        self.line(f"{name} = {code}")
        return TileCode(name, shape)

    def define(self, name: str, code: str, shape: Shape = ()) -> TileCode:
        """Assigns a name that belongs to the current scope."""
        return self.assign(name + self._suffix, code, shape)

    @contextmanager
    def scope(self, suffix: str = "") -> Iterator[None]:
        """What is computed inside is forgotten after it. Triton lets no loop or branch change the
        shape of a variable, so a scope with tiles of another shape needs a suffix for its names."""
        tables = dict(self.values), dict(self.axes), dict(self.in_range)
        settings = self.tile, self.promised, self._suffix, self._guards
        self._suffix += suffix
        yield
        self.values, self.axes, self.in_range = tables
        self.tile, self.promised, self._suffix, self._guards = settings

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        """A loop or a branch."""
        self.line(opening)
        self._indent += 1
        with self.scope():
            yield
        self._indent -= 1

    def carry_type(self, scan: int) -> Type:
        """A float32 carry would gain a rounding error with every tile."""
        type = self.type_of(scan)
        return Type.FLOAT64 if type.is_float else Type.INT32 if type is Type.BOOL else type

    def combiner(self, position: int) -> str:
        return primitives.COMBINERS[self.body[position].reduction.kind]

    def start_of(self, scan: int) -> int | float:
        return identity(self.body[scan].reduction.kind, self.type_of(scan))

    def reduce(self, code: str, combiner: str) -> str:
        return f"tl.reduce({code}, {self.inner_dimension}, {combiner}, keep_dims=True)"

    def type_of(self, position: int) -> Type:
        type = self.body[position].type
        return self.index_type if type is Type.INDEX else type

    def compute(self, roots: Iterable[int]) -> None:
        """Brings `roots` into scope. The reductions that they need must be there already."""
        for position in self.analysis.needed(roots, self.values):
            self.values[position] = self._value(position)

    def beside(self, position: int) -> str:
        """A value's code, for use beside an operand that is not a constant."""
        instr = self.body[position]
        if instr.op == "const":
            return literal(instr.literal, self.type_of(position))
        return self.values[position].code

    def perform(self, effects: Sequence[int]) -> None:
        """Runs checks and stores at each point that is in range."""
        self.compute(arg for effect in effects for arg in self.body[effect].args)
        ranges = list(self.in_range.values())
        checks = [self.body[p] for p in effects if self.body[p].op == "check"]
        stores = [p for p in effects if self.body[p].op == "store"]
        for check in checks:
            ok = [self.values[check.args[0]].code, *(f"~{mask.code}" for mask in ranges)]
            self.line(f'tl.device_assert({" | ".join(ok)}, "{CHECK_MESSAGE}{check.number}")')
        if any(how.in_place or how.partial for how in (self.body[p].store for p in stores)):
            # An element may be loaded by one thread and stored by another.
            self.line("tl.debug_barrier()")
        for store in stores:
            self._store(store, ranges)

    def _value(self, position: int) -> TileCode:
        instr = self.body[position]
        match instr.op:
            case "axis":
                return self.axes[instr.number]
            case "size":
                return TileCode(self.parameters.sizes[instr.number], ())
            case "scalar":
                return TileCode(self.parameters.scalars[instr.number], ())
            case "const":
                return TileCode(constant(instr.literal, self.type_of(position)), ())
            case "scan":
                return self._scan(position)
            case "part":
                return self.part
            case "reduce":
                return self._nested(position)
        shape = broadcast(self.values[arg].shape for arg in instr.args)
        name = "index" if instr.op == "affine" else instr.op.removeprefix("bitwise_")
        if instr.op != "load":
            return self.define(f"{name}_{position}", self._expression(instr), shape)
        fills_tile = self.analysis.per_element(position) or not self.analysis.inner_axes
        if fills_tile and shape and shape[-1] > 1 and self._guards is None:
            # Loaded as one row, a bias would reach the tile's other rows through shared memory.
            shape = self.tile
        masks = self._masks(broadcast(self.values[arg].shape for arg in instr.args))
        shape = broadcast([shape, *(mask.shape for mask in masks)])
        return self.define(f"{name}_{position}", self._load(position, shape, masks), shape)

    def _expression(self, instr: Instr) -> str:
        typed = [self.values[arg].code for arg in instr.args]
        data = instr.args[1:] if instr.op == "where" else instr.args
        variable = any(self.body[arg].op != "const" for arg in data)
        bare = [self.beside(arg) for arg in instr.args] if variable else typed
        type = self.type_of(data[0])
        match instr.op:
            case "affine":
                return self._affine(instr)
            case "quotient":
                return " // ".join(bare)
            case "within":
                return f"({typed[0]} >= 0) & ({bare[0]} < {bare[1]})"
            case "narrow":
                return f"{typed[0]}.to({type_name(instr.half)}).to(tl.float32)"
            case "cast":
                # An index from data is not yet checked, so it must keep all of its bits.
                result = Type.INT64 if instr.type is Type.INDEX else instr.type
                return primitives.cast(typed[0], type, result)
            case "div" if instr.args[1] in self._approximate:
                return " / ".join(bare)
        infix = instr.op in primitives.OPERATORS and "shift" not in instr.op
        return primitives.primitive(instr.op, type, bare if infix or instr.op == "where" else typed)

    def _affine(self, instr: Instr) -> str:
        start, *pairs = instr.args
        terms = [] if self.beside(start) == "0" else [TileCode(self.beside(start), ())]
        for term, factor in zip(pairs[::2], pairs[1::2]):
            code, shape = self.values[term]
            step = self.beside(factor)
            terms.append(TileCode(code if step == "1" else f"{code} * {step}", shape))
        if not pairs:
            return self.values[start].code
        # Scalars first, so that fewer of the additions are on whole tiles.
        return " + ".join(term.code for term in sorted(terms, key=lambda term: term.shape[::-1]))

    def _pointer(self, access: int, shape: Shape) -> str:
        address = self.body[access].args[0]
        pointer = self.parameters.pointers[pointer_of(self.analysis, access)]
        code = f"{pointer} + {self.beside(address)}"
        if access in self.promised:
            return f"tl.multiple_of({code}, {[*shape[:-1], self.promised[access]]})"
        return widened(code, self.values[address].shape, shape)

    def _masks(self, shape: Shape) -> list[TileCode]:
        """Which lanes of a value of this shape are points of the kernel."""
        masks = [mask for d, mask in self.in_range.items() if shape and shape[d] > 1]
        return masks + (self._guards or []) if shape else masks

    def load_unconverted(self, position: int) -> str:
        """A whole tile in the type of its memory, with zeros where it is out of range."""
        self.compute(self.body[position].args)
        return self._fetch(position, self.tile, self._masks(self.tile), zeros=True)

    def _fetch(self, position: int, shape: Shape, ranges: list[TileCode], zeros: bool) -> str:
        instr = self.body[position]
        address, *given = instr.args
        masks = ranges + [self.values[mask] for mask in given]
        arguments = [self._pointer(position, shape)]
        if masks:
            arguments.append("mask=" + " & ".join(mask.code for mask in masks))
        if given or zeros:
            arguments.append("other=0")
        if self.eviction and self.analysis.per_element(address) and self._guards is None:
            arguments.append(f'eviction_policy="{self.eviction}"')
        return f"tl.load({', '.join(arguments)})"

    def _load(self, position: int, shape: Shape, ranges: list[TileCode]) -> str:
        code = self._fetch(position, shape, ranges, zeros=False)
        stored = self.analysis.kernel.pointers[self.body[position].pointer]
        if stored is Type.BOOL:
            return f"{code} != 0"
        return f"{code}.to(tl.float32)" if stored.is_half else code

    def _store(self, position: int, ranges: list[TileCode]) -> None:
        instr = self.body[position]
        address, data, *given = instr.args
        value = self.values[data]
        masks = ranges + [self.values[mask] for mask in given]
        shape = broadcast(v.shape for v in (self.values[address], value, *masks))
        pointer = self._pointer(position, shape)
        stored = self.analysis.kernel.pointers[instr.pointer]
        accumulate, code = instr.store.accumulate, value.code
        if stored is Type.BOOL:
            if accumulate:  # Every writer stores True, so their order does not matter.
                masks, accumulate = [*masks, value], False
            code += ".to(tl.uint8)"
        elif stored.is_half:
            code += f".to({type_name(stored)})"
        mask = " & ".join(mask.code for mask in masks)
        operands = f"{pointer}, {code}" + (f", mask={mask}" if mask else "")
        bits = 8 * stored.dtype.itemsize
        if not accumulate:
            self.line(f"tl.store({operands})")
        elif instr.store.kind != "sum":
            lanes = widened(
                mask or constant(1, Type.BOOL), broadcast(m.shape for m in masks), shape
            )
            types = f"{primitives.COMBINERS[instr.store.kind]}, {type_name(stored)}, tl.int{bits}"
            base = self.parameters.pointers[instr.pointer]
            self.line(f"atomic_update({base}, {pointer}, {code}, {lanes}, {types})")
        elif stored.is_float or bits >= 32:
            self.line(f'tl.atomic_add({operands}, sem="relaxed")')
        else:
            mask = mask or constant(1, Type.BOOL)
            self.line(f"atomic_add_narrow({pointer}, {code}, {mask}, {bits})")

    def length(self, loop: Loop, name: str) -> tuple[TileCode, str]:
        """A bounded loop's number of points in each lane, and the largest of those."""
        assert loop.bound is not None
        self.compute([loop.bound])
        bound, extent = self.values[loop.bound], self.parameters.sizes[loop.axes[0]]
        code = f"tl.minimum(tl.maximum({bound.code}, 0), {extent}).to({type_name(self.index_type)})"
        masks = self._masks(bound.shape)
        if masks:
            code = f"tl.where({' & '.join(mask.code for mask in masks)}, {code}, 0)"
        length = self.define(name, code, broadcast(value.shape for value in (bound, *masks)))
        if not length.shape:
            return length, length.code
        return length, self.define(
            f"longest_{name}", f"tl.reduce({length.code}, None, maximum)"
        ).code

    def _nested(self, position: int) -> TileCode:
        """A nested loop takes one point at a time, for all the lanes of the tile at once."""
        instr, nested = self.body[position], self.analysis.nested[position]
        loop, kind, is_bool = nested.loop, instr.reduction.kind, instr.type is Type.BOOL
        type = Type.INT32 if is_bool else self.type_of(position)
        initial = identity(kind, Type.BOOL if is_bool else type)
        shape = broadcast(self.values[capture].shape for capture in nested.captures)
        shape = broadcast([shape, *(mask.shape for mask in self._masks(shape))])
        names = [f"{kind}_{position}", *[f"lost_{position}"] * (kind == "sum" and type.is_float)]
        states = [self.define(name, constant(initial, type, shape)).code for name in names]
        length, stops = None, [self.parameters.sizes[axis] for axis in loop.axes]
        if loop.bound is not None:
            length, stops[0] = self.length(loop, f"length_{position}")
        with ExitStack() as loops:
            for axis, stop in zip(loop.axes, stops):
                loops.enter_context(self.block(f"for i{axis} in tl.range(0, {stop}):"))
                self.axes[axis] = TileCode(f"i{axis}", ())
            guards = []
            if length and length.shape:
                running = f"i{loop.axes[0]} < {length.code}"
                guards = [self.define(f"running_{position}", running, length.shape)]
            self._guards = [*(self._guards or []), *guards]
            self.compute(instr.args)
            term = self.values[instr.args[0]].code + ".to(tl.int32)" * is_bool
            for guard in guards:
                term = f"tl.where({guard.code}, {term}, {literal(initial, type)})"
            combiner, listed = COMBINERS[kind], ", ".join(states)
            self.assign(
                listed, f"{'add_compensated' if states[1:] else combiner}({listed}, {term})"
            )
        if is_bool:
            return self.define(f"reduce_{position}", f"{states[0]} != 0", shape)
        return TileCode(states[0], shape)

    def _scan(self, position: int) -> TileCode:
        """It goes on from `carry`, which holds the result of the earlier tiles."""
        operand, is_bool = (
            self.values[self.body[position].args[0]],
            self.type_of(position) is Type.BOOL,
        )
        code = widened(operand.code + ".to(tl.int32)" * is_bool, operand.shape, self.tile)
        partial, combiner = f"partial_{position}", self.combiner(position)
        self.assign(partial, f"tl.associative_scan({code}, {self.inner_dimension}, {combiner})")
        type = Type.INT32 if is_bool else self.type_of(position)
        code = f"{combiner}(carry_{position}.to({type_name(type)}), {partial})" + " != 0" * is_bool
        return self.assign(f"scan_{position}", code, self.tile)
