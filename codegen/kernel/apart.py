"""A kernel with column reductions as two flat ones, which each read the data.

Partial results pay where many rows share them and they stay in the cache. For other sizes, a back
end can sweep the rows and then the columns.
"""

from dataclasses import replace
from functools import lru_cache

from codegen.kernel.analysis import Analysis
from codegen.kernel.ir import Instr, Kernel, loop_nest
from codegen.kernel.liveness import keeping
from codegen.kernel.partials import Piece
from codegen.kernel.verify import verify


def _transposed(kernel: Kernel) -> Piece:
    """With its outer and inner loops exchanged."""
    order = kernel.inner_axes + kernel.outer_axes
    loops = loop_nest(kernel.inner, kernel.outer)

    def moved(instr: Instr) -> Instr:
        match instr.op:
            case "axis":
                return instr._replace(attr=order.index(instr.number))
            case "size" if instr.number < len(order):
                return instr._replace(attr=order.index(instr.number))
            case "reduce":
                return instr._replace(attr=instr.reduction._replace(axes=loops[1].axes))
            case "store":
                return instr._replace(attr=instr.store._replace(axes=loops[0].axes))
        return instr

    swapped = replace(kernel, loops=loops, body=tuple(map(moved, kernel.body)))
    return Piece(verify(swapped), (*order, *range(len(order), kernel.sizes)))


@lru_cache(maxsize=256)
def apart(kernel: Kernel) -> tuple[Piece, Piece] | None:
    """Its rows and its columns, unless the columns need what the rows compute or overwrite."""
    if kernel.is_flat or len(kernel.loops) > 2 or kernel.bounds:
        return None
    analysis = Analysis(kernel)
    overwrites = any(
        store.in_place or store.accumulate or store.scattered for store in kernel.stores
    )
    waiting, effects = analysis.after_columns, analysis.find("check", "store")
    columns = keeping(kernel, (effect for effect in effects if effect in waiting))
    reduced = {i.reduction.axes for i in columns.body if i.op in ("reduce", "scan")}
    if overwrites or reduced != {kernel.outer_axes}:
        return None
    rows = keeping(kernel, (effect for effect in effects if effect not in waiting))
    return Piece(verify(rows), tuple(range(kernel.sizes))), _transposed(columns)
