"""The verifier names what is wrong with a broken kernel, and no back end compiles one."""

from dataclasses import replace

import pytest
import torch

from codegen.cpu.target import host_target
from codegen.kernel.ir import Float, Instr, Kernel, Loop, Reduction, Store, Type, loop_nest
from codegen.kernel.verify import verify
from codegen.triton import interpreter_target
from concretize.errors import CompileError
from tests.codegen.kernel.sketch import ABOUT, Sketch

INDEX, BOOL, FLOAT = Type.INDEX, Type.BOOL, Type.FLOAT32

ROW_SUMS = Kernel(
    loop_nest(1, 1),
    (FLOAT, FLOAT),
    3,
    (),
    (
        Instr("const", INDEX, (), 0),
        Instr("const", INDEX, (), 1),
        Instr("axis", INDEX, (), 0),
        Instr("axis", INDEX, (), 1),
        Instr("size", INDEX, (), 2),
        Instr("affine", INDEX, (0, 2, 4, 3, 1)),
        Instr("load", FLOAT, (5,), 0),
        Instr("exp", FLOAT, (6,)),
        Instr("reduce", FLOAT, (7,), Reduction("sum", (1,))),
        Instr("store", FLOAT, (2, 8), Store(1, (0,))),
    ),
)


def changed(position, **fields):
    body = list(ROW_SUMS.body)
    body[position] = body[position]._replace(**fields)
    return replace(ROW_SUMS, body=tuple(body))


def with_loops(*loops, sizes=3):
    return replace(ROW_SUMS, loops=loops, sizes=sizes)


OUTER, INNER = ROW_SUMS.loops
BROKEN = [
    (with_loops(), "must have axes"),
    (with_loops(Loop((1,)), Loop((0,), 0)), "numbered in order"),
    (with_loops(OUTER, INNER, sizes=1), "no size parameter"),
    (with_loops(OUTER, Loop((1,), 1)), "loop 1 is in no earlier loop"),
    (with_loops(Loop((0,), 0), INNER), "loop 0 is in no earlier loop"),
    (with_loops(Loop((0,), None, 4), INNER), "loop 0 cannot have a bound"),
    (with_loops(OUTER, Loop((1,), 0, 6)), "bound of loop 1 is not an index"),
    (with_loops(OUTER, Loop((1,), 0, 5)), "not known when that loop starts"),
    (replace(ROW_SUMS, scalars=(FLOAT,)), "cannot be passed"),
    (changed(7, op="gelu"), "v7: float32 = gelu v6: there is no such op"),
    (changed(7, attr=3), "attribute is of the wrong kind"),
    (changed(7, args=(8,)), "not an earlier value"),
    (changed(7, args=(-1,)), "not an earlier value"),
    (changed(7, args=(6, 6)), r"should take \[float32\]"),
    (changed(7, op="add", args=(6, 5)), r"should take \[float32, float32\]"),
    (changed(7, op="bitwise_not"), "not defined on float32"),
    (changed(7, op="narrow", attr=Type.FLOAT64), "must round to a half"),
    (changed(6, type=Type.FLOAT16), "no value has a half type"),
    (changed(6, type=Type.FLOAT64), "give float32"),
    (changed(6, args=(5, 4)), r"should take \[index, bool\]"),
    (changed(6, attr=2), "no such pointer"),
    (changed(4, attr=3), "no such size"),
    (changed(3, attr=2), "no such axis"),
    (changed(3, attr=0), "has a position already"),
    (changed(3, op="part", attr=None), "only a back end's own rewrite"),
    (changed(1, attr=Float.of(1.0)), "cannot hold its literal"),
    (changed(1, type=Type.INT8, attr=200), "cannot hold its literal"),
    (changed(5, args=(0, 2, 3)), "must be sizes or constants"),
    (changed(5, args=(0, 2)), r"should take \[index, index, index\]"),
    (changed(8, attr=Reduction("mean", (1,))), "no such reduction"),
    (changed(8, attr=Reduction("sum", (0, 1))), "not those of one loop"),
    (changed(8, op="scan", attr=Reduction("dot", (1,))), "no such reduction"),
    (changed(8, op="scan", attr=Reduction("sum", (0,))), "a scan runs over the inner loop"),
    (changed(9, args=(2, 7)), "an axis that it does not run over"),
    (changed(9, attr=Store(1, ())), "must run over the outer axes"),
    (changed(9, args=(3, 0), type=INDEX), r"should take \[index, float32\]"),
    (replace(ROW_SUMS, body=(*ROW_SUMS.body, ROW_SUMS.body[7])), "follows a store"),
]


@pytest.mark.parametrize(("kernel", "fault"), BROKEN, ids=[fault for _, fault in BROKEN])
def test_a_malformed_kernel_is_refused(kernel, fault):
    with pytest.raises(CompileError, match=fault):
        verify(kernel)


def _columns(k, x):
    return k.reduce("sum", x, "r")


MISPLACED = {
    "neither is inside the other": lambda k, x: k.op("add", k.axis("a"), k.axis("b")),
    "not around this one": lambda k, x: k.reduce("sum", k.cast(k.axis("a"), FLOAT), "c"),
    "it is in a nested loop": lambda k, x: k.builder.add(
        "check", BOOL, k.op("lt", k.axis("a"), 9.0), attr=1
    ),
    "shares its loop with a scan": lambda k, x: k.reduce(
        "sum", k.builder.add("scan", FLOAT, x, attr=Reduction("sum", (1,))), "c"
    ),
    "before the rows are done": lambda k, x: k.op("sub", x, _columns(k, x)),
    "reduces what follows from a column": lambda k, x: k.reduce("sum", _columns(k, x), "c"),
    "needs another kind of reduction": lambda k, x: k.op(
        "add", _columns(k, x), k.reduce("sum", k.cast(k.axis("c"), FLOAT), "c")
    ),
    "follows no column reduction": lambda k, x: k.result("c", k.cast(k.axis("c"), FLOAT)),
    "not defined on bool": lambda k, x: k.reduce("sum", k.op("lt", x, 0.0), "c"),
    "no `amax` of its operand": lambda k, x: k.reduce("exp_sum", x, "c"),
    "before its loop's bound": lambda k, x: k.bound(
        "c", k.cast(k.reduce("sum", x, "c"), Type.INDEX)
    ),
}


@pytest.mark.parametrize("fault", MISPLACED)
def test_a_value_with_no_loop_to_be_computed_in_is_refused(fault):
    k = Sketch("r", "c", "a", ("b", 1), r=2, c=3, a=4, b=5)
    x = k.load(torch.ones(2, 3), "rc")
    verify(k.kernel)
    MISPLACED[fault](k, x)
    with pytest.raises(CompileError, match=fault):
        verify(k.kernel, rewritten=True)


@pytest.mark.parametrize("target", [host_target, interpreter_target])
def test_each_back_end_verifies_before_it_compiles(target):
    variant = target().general(ROW_SUMS)
    assert target().compile(ROW_SUMS, variant, ABOUT).source
    with pytest.raises(CompileError, match="malformed"):
        target().compile(changed(9, args=(2, 7)), variant, ABOUT)


def test_kernels_that_differ_only_in_their_loops_print_differently():
    """The text is the key of the disk cache."""
    kernels = [
        ROW_SUMS,
        with_loops(OUTER, Loop((1,), 0, 4)),
        with_loops(OUTER, INNER, Loop((2,), 0)),
        with_loops(OUTER, INNER, Loop((2,), 1)),
        changed(9, attr=Store(1, (0, 1))),
        changed(9, attr=Store(1, (0,), in_place=True)),
    ]
    assert len({str(verify(kernel)) for kernel in kernels}) == len(kernels)
