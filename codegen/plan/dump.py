"""A plan as text, for people."""

import itertools

from codegen.plan.ir import (
    Allocate,
    Free,
    Geometry,
    Invoke,
    Launch,
    Matmul,
    Number,
    NumberInput,
    Operand,
    Plan,
    Reuse,
    Step,
    TensorInput,
    Transfer,
    View,
)
from concretize.graph.ir import dtype_name
from concretize.symbolic.expr import TRUE, Expr
from concretize.symbolic.printing import Printer, Text

_LONGEST_INLINE = 40


class _Dump(Printer):
    def __init__(self, plan: Plan) -> None:
        super().__init__("x{}".format)
        self._plan = plan
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def combine(self, part: Expr, operands: list[Text]) -> Text:
        text = super().combine(part, operands)
        if len(text.code) <= _LONGEST_INLINE or part.is_test:
            return text
        name = f"e{next(self._numbers)}"
        self.lines.append(f"  {name} = {text.code}")
        return Text(name)

    def _list(self, numbers: tuple[Expr, ...]) -> str:
        return f"[{', '.join(map(self.text, numbers))}]"

    def _geometry(self, geometry: Geometry) -> str:
        return f"{self._list(geometry.shape)} strides {self._list(geometry.strides)}"

    def _buffer(self, buffer: int) -> str:
        number = self._plan.buffers[buffer].input
        return f"t{buffer}" if number is None else f"x{number}"

    def _declared(self, number: int) -> str:
        buffer = self._plan.buffers[number]
        place = "" if buffer.device == self._plan.device else f" on {buffer.device or 'any device'}"
        return f"t{number}: {dtype_name(buffer.dtype)}{self._geometry(buffer.geometry)}{place}"

    def operand(self, operand: Operand) -> str:
        if isinstance(operand, Number):
            return self.text(operand.value)
        name = self._buffer(operand.buffer)
        if not isinstance(operand, View):
            return name
        dtype = "" if operand.dtype is None else dtype_name(operand.dtype)
        offset = "" if operand.offset.integer == 0 else f" from {self.text(operand.offset)}"
        return f"({name} as {dtype}{self._geometry(operand.geometry)}{offset})"

    def _launch(self, launch: Launch) -> str:
        pointers = [
            self._buffer(buffer) + ("" if offset.integer == 0 else f" + {self.text(offset)} bytes")
            for buffer, offset in launch.pointers
        ]
        scalars = f" scalars {self._list(launch.scalars)}" if launch.scalars else ""
        arguments = f"({', '.join(pointers)}) sizes {self._list(launch.sizes)}{scalars}"
        when = "" if launch.when is TRUE else f" if {self.text(launch.when)}"
        return f"{launch.sharing.value} launch {launch.about.name}{arguments}{when}".lstrip()

    def step(self, step: Step) -> str:
        match step:
            case Allocate(buffer):
                return f"{self._declared(buffer)} = allocate"
            case Reuse(buffer, old, in_place, proviso):
                how = f"{'overwrite' if in_place else 'reuse'} {self._buffer(old)} {proviso.value}"
                return f"{self._declared(buffer)} = {how}".rstrip()
            case Launch():
                return self._launch(step)
            case Matmul(op, operands, buffer):
                return f"{self._declared(buffer)} = {op}({', '.join(map(self.operand, operands))})"
            case Transfer(operand, buffer, non_blocking):
                waits = " without waiting" * non_blocking
                return f"copy {self.operand(operand)} to {self._buffer(buffer)}{waits}"
            case Invoke(call, operands, results):
                made = ", ".join(self._declared(result.buffer) for result in results)
                return f"{made} = " * bool(made) + call.text(list(map(self.operand, operands)))
            case Free(buffers):
                return f"free {', '.join(map(self._buffer, buffers))}"


def _input(spec: NumberInput | TensorInput) -> str:
    if isinstance(spec, NumberInput):
        return dtype_name(spec.dtype)
    shape = ", ".join("?" if size < 0 else str(size) for size in spec.shape)
    written = ", written" * spec.written
    return f"{dtype_name(spec.dtype)}[{shape}] on {spec.device or 'any device'}{written}"


def dump(plan: Plan) -> str:
    out = _Dump(plan)
    lines = out.lines
    lines.append("inputs, which it owns:" if plan.owns_inputs else "inputs:")
    lines += [f"  x{number}: {_input(spec)}" for number, spec in enumerate(plan.inputs)]
    lines.append("guard:")
    for test in plan.guard:
        lines.append(f"  {out.text(test)}")
    lines.append("steps:")
    for step in plan.steps:
        lines.append(f"  {out.step(step)}")
    lines.append(f"return {', '.join(map(out.operand, plan.outputs))}".rstrip())
    return "\n".join(lines)
