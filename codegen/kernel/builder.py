"""A kernel's body under construction. Equal instructions are merged."""

from collections.abc import Mapping

from codegen.kernel.ir import Attribute, Instr, Type, as_literal


class BodyBuilder:
    def __init__(self) -> None:
        self._positions: dict[Instr, int] = {}

    @property
    def body(self) -> tuple[Instr, ...]:
        return tuple(self._positions)

    def add(self, op: str, type: Type, *args: int, attr: Attribute = None) -> int:
        return self._positions.setdefault(Instr(op, type, args, attr), len(self._positions))

    def copy(self, instr: Instr, moved: Mapping[int, int]) -> int:
        """An instruction of another body, given where its operands are in this one."""
        return self.add(instr.op, instr.type, *(moved[arg] for arg in instr.args), attr=instr.attr)

    def const(self, value: int | float, type: Type = Type.INDEX) -> int:
        return self.add("const", type, attr=as_literal(value, type))

    def axis(self, number: int) -> int:
        return self.add("axis", Type.INDEX, attr=number)

    def size(self, number: int) -> int:
        return self.add("size", Type.INDEX, attr=number)
