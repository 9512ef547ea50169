"""The type in which a `dot` multiplies. Its sums are always float32."""

from enum import Enum

from codegen.kernel.ir import Kernel, Type

_HALVES = frozenset((Type.FLOAT16, Type.BFLOAT16))
_SMALL_INTEGERS = (Type.BOOL, Type.INT8, Type.UINT8)


class Precision(Enum):
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    TF32 = "tf32"
    IEEE = "ieee"

    @property
    def type(self) -> Type:
        """Of the tiles that `tl.dot` takes."""
        return Type.FLOAT32 if self in (Precision.TF32, Precision.IEEE) else Type(self.value)


def _exact_halves(kernel: Kernel) -> list[frozenset[Type]]:
    """For each value, the half types that hold it exactly."""
    found: list[frozenset[Type]] = []
    for instr in kernel.body:
        halves = frozenset[Type]()
        match instr.op:
            case "load":
                halves = _HALVES & {kernel.pointers[instr.pointer]}
            case "narrow":
                halves = frozenset((instr.half,))
            case "cast" if kernel.body[instr.args[0]].type in _SMALL_INTEGERS:
                halves = _HALVES
            case "const" if abs(instr.literal) <= 256 and instr.literal % 1 == 0:
                halves = _HALVES
            case "where" | "neg" | "abs" | "maximum" | "minimum":
                operands = instr.args[instr.op == "where" :]
                halves = _HALVES.intersection(*(found[arg] for arg in operands))
        found.append(halves)
    return found


def _is_rounded(kernel: Kernel, dot: int) -> bool:
    """Whether all that is stored of a result has been rounded to a half type on the way."""
    unrounded = {dot}
    for position, instr in enumerate(kernel.body):
        if instr.op != "narrow" and not unrounded.isdisjoint(instr.args):
            if instr.op == "store":
                return False
            unrounded.add(position)
    return True


def half_precision(kernel: Kernel, dot: int, *operands: int) -> Precision | None:
    """A half type that holds these operands exactly. Tensor cores may truncate their sums, so a
    result that is kept in float32 gets none."""
    exact = _exact_halves(kernel)
    halves = _HALVES.intersection(*(exact[operand] for operand in operands))
    if not halves or not _is_rounded(kernel, dot):
        return None
    return Precision.FLOAT16 if Type.FLOAT16 in halves else Precision.BFLOAT16
