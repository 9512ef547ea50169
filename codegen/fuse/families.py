"""Kernels that differ only in their constants, as an unrolled loop's do, become one kernel that
takes those constants as arguments."""

from collections.abc import Container, Sequence
from dataclasses import replace

from codegen.fuse.lower import Launch
from codegen.kernel.ir import Instr, Kernel, Type
from concretize.symbolic.symbols import Symbols

MAX_SPECIALIZED = 3
"""Up to this many keep their constants, which LLVM and Triton can fold."""


def _without_constants(kernel: Kernel) -> Kernel:
    body = (
        Instr("const", i.type) if i.op == "const" and i.type not in (Type.BOOL, Type.INDEX) else i
        for i in kernel.body
    )
    return replace(kernel, body=tuple(body))


def _generalized(kernel: Kernel, varying: Container[int]) -> Kernel:
    body: list[Instr] = []
    scalars, new = list(kernel.scalars), list[int]()
    for position, instr in enumerate(kernel.body):
        if position in varying:
            passed = Type.FLOAT64 if instr.type.is_float else Type.INT64
            body.append(Instr("scalar", passed, (), len(scalars)))
            scalars.append(passed)
            if instr.type is not passed:
                body.append(Instr("cast", instr.type, (len(body) - 1,)))
        else:
            body.append(instr._replace(args=tuple(new[arg] for arg in instr.args)))
        new.append(len(body) - 1)
    return replace(kernel, scalars=tuple(scalars), body=tuple(body))


def merge_families(launches: Sequence[Launch], symbols: Symbols) -> list[Launch]:
    families: dict[Kernel, list[Kernel]] = {}
    for kernel in dict.fromkeys(launch.bound.kernel for launch in launches):
        families.setdefault(_without_constants(kernel), []).append(kernel)
    merged: dict[Kernel, tuple[Kernel, list[int]]] = {}
    for family in families.values():
        if len(family) > MAX_SPECIALIZED:
            columns = zip(*(kernel.body for kernel in family))
            varying = [position for position, column in enumerate(columns) if len(set(column)) > 1]
            merged |= dict.fromkeys(family, (_generalized(family[0], varying), varying))

    def rebound(launch: Launch) -> Launch:
        bound = launch.bound
        general, varying = merged[bound.kernel]
        constants = (symbols.number(bound.kernel.body[position].literal) for position in varying)
        scalars, passed = (*bound.scalars, *constants), bound.passed + (None,) * len(varying)
        return replace(launch, bound=replace(bound, kernel=general, scalars=scalars, passed=passed))

    return [rebound(launch) if launch.bound.kernel in merged else launch for launch in launches]
