"""Lowers the stages whose inner loop runs over a range that the kernel loads for each row."""

from codegen.fuse.draft import Argument, Draft, Failure
from codegen.fuse.evaluate import Evaluator, Point
from codegen.fuse.index import Index
from codegen.kernel.ir import Type
from concretize.concrete.ir import Node
from concretize.errors import OutOfRangeError
from concretize.symbolic.poly import ONE

_PROBLEMS = {
    "ragged_reduce": "offsets must ascend and stay inside the axis, and lengths must add up to it",
    "ragged_number": "repeats cannot be negative, and must add up to `output_size`",
}


def _ascend(draft: Draft, *values: int) -> int:
    ok, *others = (draft.add("le", Type.BOOL, a, b) for a, b in zip(values, values[1:]))
    for test in others:
        ok = draft.add("bitwise_and", Type.BOOL, ok, test)
    return ok


def position_in_range(evaluator: Evaluator, node: Node, row: Point, step: Index) -> Index:
    """Where the inner loop's `step` falls on the axis. It also gives that loop its bound: a range
    that fails its check is empty, so it touches no memory."""
    draft = evaluator.draft
    start, stop = (
        draft.cast(evaluator.run(evaluator.fetch(arg, row)), Type.INT64) for arg in node.args[-2:]
    )
    zero = draft.const(0, Type.INT64)
    limit = draft.add("scalar", Type.INT64, attr=Argument(node.params[0]))
    ok = _ascend(draft, zero, start, stop, limit)
    draft.check(ok, None, Failure(OutOfRangeError, _PROBLEMS[node.op], node.source))
    first, draft.bound = (
        draft.add("cast", Type.INDEX, draft.add("where", Type.INT64, ok, value, zero))
        for value in (start, draft.add("sub", Type.INT64, stop, start))
    )
    return draft.algebra.combine([(Index.of(first), ONE), (step, ONE)])
