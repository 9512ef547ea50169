"""What a scheduler needs to know about a kernel: dependences, passes and strides."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from codegen.kernel.ir import Kernel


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


class Analysis:
    """Facts about one kernel, by instruction position."""

    TAKE_A_PASS: tuple[str, ...] = ("reduce",)
    """The ops whose value is known only after a sweep over their operand."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.inner_axes = ((1 << kernel.inner) - 1) << kernel.outer
        self.axes: list[int] = []
        """The axes that each value varies along, as a bit set."""
        self.depth: list[int] = []
        """How many passes must finish before each value can be computed."""
        for instr in kernel.body:
            axes = depth = 0
            for arg in instr.args:
                axes |= self.axes[arg]
                depth = max(depth, self.depth[arg])
            if instr.op == "axis":
                axes = 1 << instr.attr
            elif instr.op == "reduce":
                axes &= ~self.inner_axes
            elif instr.op == "scan" or (instr.op == "store" and instr.attr.per_element):
                axes |= self.inner_axes
            self.axes.append(axes)
            self.depth.append(depth + (instr.op in self.TAKE_A_PASS))

    def find(self, *ops: str) -> list[int]:
        return [position for position, instr in enumerate(self.kernel.body) if instr.op in ops]

    def per_element(self, position: int) -> bool:
        return bool(self.axes[position] & self.inner_axes)

    @cached_property
    def passes(self) -> tuple[Pass, ...]:
        """The sweeps, in order. An effect runs in the first that can, an in-place store last."""
        reductions = self.find(*self.TAKE_A_PASS)
        effects = [p for p in self.find("check", "store") if self.per_element(p)]
        count = max(
            [self.depth[p] for p in reductions] + [self.depth[p] + 1 for p in effects], default=0
        )

        def sweep(position: int) -> int:
            instr = self.kernel.body[position]
            in_place = instr.op == "store" and instr.attr.in_place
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
        """What must be computed for `roots`, in order, given `known` values and the reductions."""
        body = self.kernel.body
        seen: set[int] = set()
        pending = list(roots)
        while pending:
            position = pending.pop()
            if position not in seen and position not in known and body[position].op != "reduce":
                seen.add(position)
                pending.extend(body[position].args)
        return sorted(seen)

    def stride(self, access: int, axis: int) -> Stride:
        """The stride of a load or a store along `axis`, not counting a quotient's jumps."""
        body = self.kernel.body
        position = body[access].args[0]
        address = body[position]
        if not self.axes[position] >> axis & 1:
            return Stride.ZERO
        if address.op == "axis":
            return Stride.UNIT
        if address.op == "affine":
            moving = [
                (body[term], body[factor])
                for term, factor in zip(address.args[1::2], address.args[2::2])
                if self.axes[term] >> axis & 1 and body[term].op != "quotient"
            ]
            if len(moving) == 1:
                term, factor = moving[0]
                if term.op == "axis" and factor.op == "const" and factor.attr == 1:
                    return Stride.UNIT
        return Stride.OTHER

    def strided_accesses(self, axis: int) -> list[int]:
        return [p for p in self.find("load", "store") if self.stride(p, axis) is Stride.OTHER]

    @cached_property
    def reduces_columns(self) -> bool:
        """Whether memory runs along the last outer axis rather than the last inner one."""
        kernel = self.kernel
        if not kernel.inner:
            return False
        accesses = [p for p in self.find("load", "store") if self.per_element(p)]

        def score(axis: int) -> int:
            strides = [self.stride(p, axis) for p in accesses]
            return strides.count(Stride.UNIT) - strides.count(Stride.OTHER)

        return score(kernel.outer - 1) > max(0, score(kernel.outer + kernel.inner - 1))

    @cached_property
    def scatters(self) -> bool:
        return any(self.kernel.body[p].attr.scattered for p in self.find("store"))
