"""Multiplies bfloat16 without widening it, two elements to a lane, where the processor can."""

from codegen.cpu.frame import Frame, Scope
from codegen.cpu.llvm import Register
from codegen.cpu.primitives import pack
from codegen.cpu.products.inner import Inner
from codegen.cpu.products.packing import Range
from codegen.kernel.ir import Axes, Instr, Type
from codegen.kernel.products import Dot, Products

_KEEP_AN_OPERAND = ("where", "maximum", "minimum", "neg", "abs")


def _fits_bfloat16(products: Products, value: int) -> bool:
    kernel, fitting = products.analysis.kernel, set[int]()
    for position in sorted(products.analysis.needed([value])):
        instr = kernel.body[position]
        if instr.op in _KEEP_AN_OPERAND:
            fits = fitting.issuperset(instr.args[instr.op == "where" :])
        elif instr.op == "load":
            fits = kernel.pointers[instr.pointer] is Type.BFLOAT16
        else:
            fits = (instr.op, instr.attr) == ("narrow", Type.BFLOAT16)
            fits |= instr.op == "const" and instr.literal == 0
        if fits:
            fitting.add(position)
    return value in fitting


def can_pair(products: Products) -> bool:
    """Whether each right operand is bfloat16 along the depth, and each left one loses nothing."""
    pointers = products.analysis.kernel.pointers
    for dot in products.dots:
        load = products.plain_load(dot.right, products.depth)
        if load is None or pointers[load.pointer] is not Type.BFLOAT16:
            return False
    return all(_fits_bfloat16(products, dot.left) for dot in products.dots)


class Paired(Inner):
    pairs = True

    def in_place(self, dot: Dot, along: Axes, across: Axes = ()) -> Instr | None:
        return self.products.plain_load(dot.right, along, across)

    def pack_left(
        self, frame: Frame, scope: Scope, value: int, rows: Range, left: Register
    ) -> None:
        """Each row is then narrowed into its own first half."""
        super().pack_left(frame, scope, value, rows, left)
        f, lanes = frame.f, self.machine.lanes
        with self.depths(frame, left) as (depth, start), f.loop(0, rows.length) as number:
            row = f.offset(start, "float", f.mul(number, self.left_pitch))
            with f.loop(0, depth.length, lanes) as position:
                wide = f.load(f.offset(row, "float", position), "float", lanes)
                f.store(f.offset(row, "i16", position), pack(f, wide, Type.BFLOAT16))
