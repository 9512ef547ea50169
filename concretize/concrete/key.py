"""The concretization key: the decisions that a plan depends on, and nothing else."""

from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from concretize.errors import Source
from concretize.symbolic.conditions import Condition, format_condition
from concretize.symbolic.symbols import FLAGS, Symbols


class Kind(Enum):
    """What a field decides."""

    EMPTY = "emptiness"
    LAYOUT = "layout"
    OVERLAP = "shared memory"
    STEP = "step"
    START = "start"
    STOP = "stop"
    LENGTH = "length"
    INDEX = "index"
    SIZE = "size"
    BROADCAST = "broadcast"
    GROUPING = "grouping"
    VIEW = "view"
    RESIZE = "resize"
    REDUCED = "reduced extent"
    ROWS = "number of rows"
    PROPORTIONS = "proportions"
    DETERMINISM = "deterministic algorithms"


Question = tuple[int, Kind]
"""All of one op's decisions of a kind, by the op's position in the dynamic graph."""

OPENS_AS = {
    **{kind: kind for kind in (Kind.EMPTY, Kind.STEP, Kind.INDEX, Kind.SIZE)},
    **{kind: kind for kind in (Kind.BROADCAST, Kind.REDUCED)},
    **dict.fromkeys((Kind.START, Kind.STOP, Kind.RESIZE, Kind.LENGTH), Kind.LENGTH),
    **dict.fromkeys((Kind.GROUPING, Kind.VIEW), Kind.VIEW),
}
"""The kinds that can be left open, each with the kind of the `Question` that opens it."""


@dataclass(frozen=True)
class Field:
    """One decision. Given the fields before it, a call has this outcome exactly when the
    condition holds."""

    node: int
    """The op's position in the dynamic graph."""
    kind: Kind
    axis: int | None
    outcome: str
    condition: Condition
    op: str = field(compare=False)
    source: Source = field(compare=False)

    @property
    def subject(self) -> str:
        return self.kind.value + ("" if self.axis is None else f" of axis {self.axis}")


@dataclass(frozen=True)
class Key:
    fields: tuple[Field, ...]
    guard: Condition = field(compare=False, repr=False)
    """The fields' conditions and the ops' requirements, in the order that is safe to test."""
    symbols: Symbols = field(compare=False, repr=False)
    left_open: tuple[Field, ...] = ()
    """What a general plan leaves to the host. These have no condition."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.fields)

    def __str__(self) -> str:
        flags = {s for s, d in enumerate(self.symbols.definitions) if d.op in FLAGS}
        lines = [
            f"{f.source.place}  {f.op}, {f.subject}: {f.outcome}"
            f"   ({format_condition(f.condition, self.symbols.text, flags)})"
            for f in self.fields
        ]
        lines += [f"{f.source.place}  {f.op}, {f.subject}: open" for f in self.left_open]
        return "\n".join(lines) or "no decisions"

    def __repr__(self) -> str:
        fields = (*self.fields, *self.left_open)
        return f"Key({'; '.join(f'{f.op} {f.subject}: {f.outcome}' for f in fields)})"
