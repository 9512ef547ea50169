"""What a scheduler needs to know about a kernel: dependences, passes and strides."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from codegen.kernel.ir import Kernel, Loop


class Stride(Enum):
    """How an address moves when one axis advances."""

    ZERO = auto()
    UNIT = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Pass:
    """One sweep over the inner axes."""

    reductions: tuple[int, ...]
    effects: tuple[int, ...]
    """The checks, then the stores, that run for each element."""


@dataclass(frozen=True)
class Nested:
    """A reduction over a nested loop. Seen from outside, it is a pure function of its `captures`,
    which a back end may compute wherever it has those."""

    loop: Loop
    inside: tuple[int, ...]
    """What is computed at each point of the loop, in order."""
    captures: tuple[int, ...]
    """The values from outside the loop that those read, and its bound."""


def bit_set(axes: Iterable[int]) -> int:
    return sum(1 << axis for axis in axes)


class Analysis:
    """Facts about one kernel, by instruction position."""

    def __init__(self, kernel: Kernel, scans_take_a_pass: bool = False) -> None:
        """Where a row is cut into pieces, a running sum needs a pass to total each of them."""
        self.kernel = kernel
        self.outer_axes, self.inner_axes = bit_set(kernel.outer_axes), bit_set(kernel.inner_axes)
        self.bound = kernel.loops[1].bound if kernel.inner else None
        """Of the inner loop."""
        self.axes: list[int] = []
        """The axes that each value varies along, as a bit set."""
        self.depth: list[int] = []
        """How many passes must finish before each value can be computed."""
        self.reductions: list[int] = []
        """The values that are known only after a pass over the inner loop."""
        self.column_reductions: list[int] = []
        self.nested: dict[int, Nested] = {}
        self._loops = {loop.axes: loop for loop in kernel.loops}
        for position, instr in enumerate(kernel.body):
            axes = depth = 0
            for arg in self.sources(position):
                axes |= self.axes[arg]
                depth = max(depth, self.depth[arg])
            if instr.op == "axis":
                axes = 1 << instr.number
            elif instr.op == "part":
                axes = self.outer_axes
            elif instr.op == "store":
                axes |= bit_set(instr.store.axes) & self.inner_axes
            elif instr.op == "scan":
                axes |= self.inner_axes
                self.reductions += [position] * scans_take_a_pass
                depth += scans_take_a_pass
            elif instr.op == "reduce":
                reduced = instr.reduction.axes
                axes &= ~bit_set(reduced)
                if reduced == kernel.inner_axes:
                    self.reductions.append(position)
                    depth += 1
                elif reduced == kernel.outer_axes:
                    self.column_reductions.append(position)
                else:
                    self.nested[position] = self._nest(position, self._loops[reduced])
            self.axes.append(axes)
            self.depth.append(depth)

    def sources(self, position: int) -> Sequence[int]:
        """An instruction's operands, and the bound of the loop that it reduces over."""
        instr = self.kernel.body[position]
        bound = self._loops[instr.reduction.axes].bound if instr.op in ("reduce", "scan") else None
        return instr.args if bound is None else (*instr.args, bound)

    def _nest(self, reduction: int, loop: Loop) -> Nested:
        own, seen, pending = bit_set(loop.axes), set(), list(self.sources(reduction))
        while pending:
            position = pending.pop()
            if position not in seen:
                seen.add(position)
                pending += self.operands(position) if self.axes[position] & own else ()
        inside = {position for position in seen if self.axes[position] & own}
        return Nested(loop, tuple(sorted(inside)), tuple(sorted(seen - inside)))

    def operands(self, position: int) -> tuple[int, ...]:
        """What must be at hand to compute a value."""
        nested = self.nested.get(position)
        return self.kernel.body[position].args if nested is None else nested.captures

    def find(self, *ops: str) -> list[int]:
        return [position for position, instr in enumerate(self.kernel.body) if instr.op in ops]

    def per_element(self, position: int) -> bool:
        return bool(self.axes[position] & self.inner_axes)

    def varies(self, position: int | None, axis: int) -> bool:
        return position is not None and bool(self.axes[position] >> axis & 1)

    @cached_property
    def passes(self) -> tuple[Pass, ...]:
        """The sweeps, in order. An effect runs in the first that can, an in-place store last."""
        reductions = self.reductions
        effects = [p for p in self.find("check", "store") if self.per_element(p)]
        count = max(
            [self.depth[p] for p in reductions] + [self.depth[p] + 1 for p in effects], default=0
        )

        def sweep(position: int) -> int:
            instr = self.kernel.body[position]
            in_place = instr.op == "store" and instr.store.in_place
            return count - 1 if in_place else self.depth[position]

        return tuple(
            Pass(
                tuple(p for p in reductions if self.depth[p] == number + 1),
                tuple(p for p in effects if sweep(p) == number),
            )
            for number in range(count)
        )

    @cached_property
    def epilogue(self) -> tuple[int, ...]:
        """The checks and stores that run once for each outer point, after every pass."""
        return tuple(p for p in self.find("check", "store") if not self.per_element(p))

    def needed(self, roots: Iterable[int], known: Container[int] = ()) -> list[int]:
        """What must be computed for `roots`, in order, given `known` values and the inner loop's
        reductions. What a nested loop computes at its own points is left to that loop."""
        body = self.kernel.body
        seen: set[int] = set()
        pending = list(roots)
        while pending:
            position = pending.pop()
            waits = body[position].op == "reduce" and position not in self.nested
            if not (waits or position in seen or position in known):
                seen.add(position)
                pending.extend(self.operands(position))
        return sorted(seen)

    def stride(self, access: int, axis: int) -> Stride:
        """The stride of a load or a store along `axis`, not counting a quotient's jumps."""
        body = self.kernel.body
        position = body[access].args[0]
        address = body[position]
        if not self.varies(position, axis):
            return Stride.ZERO
        if address.op == "axis":
            return Stride.UNIT
        if address.op == "affine":
            moving = [
                (body[term], body[factor])
                for term, factor in zip(address.args[1::2], address.args[2::2])
                if self.varies(term, axis) and body[term].op != "quotient"
            ]
            if len(moving) == 1:
                term, factor = moving[0]
                if term.op == "axis" and factor.op == "const" and factor.attr == 1:
                    return Stride.UNIT
        return Stride.OTHER

    def strided_accesses(self, axis: int) -> list[int]:
        return [p for p in self.find("load", "store") if self.stride(p, axis) is Stride.OTHER]

    @cached_property
    def after_columns(self) -> frozenset[int]:
        """The column reductions and all that follows from them, which waits for the last row."""
        waiting = set(self.column_reductions)
        for position, instr in enumerate(self.kernel.body):
            if not waiting.isdisjoint(instr.args):
                waiting.add(position)
        return frozenset(waiting)

    def contiguity(self, accesses: Iterable[int], axis: int) -> int:
        """How many more of these run along `axis` than stride over it."""
        strides = [self.stride(access, axis) for access in accesses]
        return strides.count(Stride.UNIT) - strides.count(Stride.OTHER)

    @cached_property
    def needs_rows(self) -> bool:
        """Whether neighbouring outer points cannot share a vector: each waits for the one before it
        in its part, or has a row of its own length."""
        return bool(self.find("part")) or self.varies(self.bound, self.kernel.outer - 1)

    @cached_property
    def reduces_columns(self) -> bool:
        """Whether memory runs along the last outer axis rather than the last inner one."""
        kernel = self.kernel
        if not kernel.inner or self.needs_rows:
            return False
        accesses = [p for p in self.find("load", "store") if self.per_element(p)]
        outer, inner = (self.contiguity(accesses, loop.axes[-1]) for loop in kernel.loops[:2])
        return outer > max(0, inner)

    @cached_property
    def scatters(self) -> bool:
        return any(store.scattered for store in self.kernel.stores)
