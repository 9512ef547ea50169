"""A random program. Each step is written twice, in plain torch and in `fd.ops`, so the oracle
shares no mistake with the definition API."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from math import inf, nan

import torch
import torch.nn.functional as F

import fuser


class Level(IntEnum):
    """How closely a value must match eager's. Only what is exact meets a discontinuous op."""

    EXACT = 0
    UNSIGNED_ZERO = 1
    """Exact but for the sign of a zero, which eager's own kernels disagree on."""
    ROUGH = 2
    """Within the bound that `slack.py` works out for each element."""


UNIT = 0
"""The label of an axis whose size is 1 in every call."""


@dataclass(frozen=True)
class Value:
    name: str
    dtype: torch.dtype
    axes: tuple[int, ...] | None = None
    """Labels: axes with one label have one size. A scalar has none."""
    level: Level = Level.EXACT

    @property
    def rank(self):
        return len(self.axes)


def literal(number):
    dtypes = {bool: torch.bool, float: torch.float64}
    return Value(repr(number), dtypes.get(type(number), torch.int64))


@dataclass(frozen=True)
class Input:
    value: Value
    draw: Callable
    """Takes the `Call` so far, so a bound or a shape can suit the values before it."""
    fixed: tuple[int, ...] | None = None
    """The shape that it is defined with."""


@dataclass(frozen=True)
class Step:
    value: Value
    operands: tuple[Value, ...]
    eager: str
    fused: str
    """Both are expressions with `{0}`, `{1}` and so on for the operands."""
    slack: Callable | None = None
    reads_data_to_fail: bool = False
    """Whether an error depends on elements, and so is raised only if they are needed."""

    def text(self, template):
        return f"{self.value.name} = {template.format(*(x.name for x in self.operands))}"


def sliced(x, dim, start, stop, step):
    """Python's slicing. Torch has no negative steps."""
    if step is None or step >= 0:
        return x[(slice(None),) * dim + (slice(start, stop, step),)]
    taken = range(x.shape[dim])[start:stop:step][::-1]
    first, last = (taken[0], taken[-1]) if taken else (0, -1)
    return sliced(x, dim, first, last + 1, -step).flip(dim)


def assigned(x, values, dim, start, stop, step):
    result = x.clone()
    positions = torch.tensor(range(x.shape[dim])[start:stop:step], dtype=torch.int64)
    part = result.index_select(dim, positions)
    part[...] = values
    return result.index_copy_(dim, positions, part) if part.numel() else result


def selected(x, values, dim, index):
    result = x.clone()
    result.select(dim, index)[...] = values
    return result


NAMES = {"torch": torch, "F": F, "aten": torch.ops.aten, "inf": inf, "nan": nan}
NAMES |= {"sliced": sliced, "assigned": assigned, "selected": selected}


@lru_cache(maxsize=4096)
def function(template, arity):
    names = [f"a{n}" for n in range(arity)]
    return eval(f"lambda {', '.join(names)}: {template.format(*names)}", NAMES)


@dataclass
class Program:
    steps: list[Input | Step] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    writes: dict[Value, Value] = field(default_factory=dict)

    @property
    def inputs(self):
        return [step.value for step in self.steps if isinstance(step, Input)]

    def ending_at(self, step):
        return Program(self.steps[: self.steps.index(step) + 1], [step.value])

    def define(self):
        lines = []
        for step in self.steps:
            name, dtype = step.value.name, step.value.dtype
            if isinstance(step, Step):
                lines.append(step.text(step.fused))
            elif step.value.axes is None:
                lines.append(f"{name} = fd.define_scalar(dtype={dtype})")
            else:
                lines.append(f"{name} = fd.define_tensor({step.fixed}, dtype={dtype})")
        lines += [f"fd.add_output({value.name})" for value in self.outputs]
        lines += [f"fd.add_output({v.name}, alias_input={x.name})" for x, v in self.writes.items()]
        with fuser.FusionDefinition() as fd:
            exec("\n".join(lines), NAMES | {"fd": fd, "ops": fd.ops})
        return fd

    def __str__(self):
        lines = [step.text(step.eager) for step in self.steps if isinstance(step, Step)]
        lines += [f"{x.name}.copy_({value.name})" for x, value in self.writes.items()]
        lines.append("return " + ", ".join(value.name for value in self.outputs))
        header = f"def program({', '.join(x.name for x in self.inputs)}):"
        return "\n    ".join([header, *lines])
