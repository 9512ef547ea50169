"""The SymPy rules of slices and pads against Python's own, and the shapes that they give users."""

from itertools import product

import pytest
import sympy
import torch

import fuser
from concretize.walk import bounds

SPREAD = range(-6, 7)


@pytest.mark.parametrize("step", [1, -2])
def test_a_slice_with_its_branches_left_in_is_pythons(step):
    direction = bounds.FORWARD if step > 0 else bounds.BACKWARD
    rule = sympy.lambdify(bounds.SLICE.symbols, [r.expression for r in direction[1:3]], "math")
    for a, b, n in product(SPREAD, SPREAD, range(1, 5)):
        assert rule(a, b, step, n) == [*slice(a, b, step).indices(n)[:2]]


@pytest.mark.parametrize("rule", [*bounds.FORWARD[1:3], *bounds.BACKWARD[1:3]])
def test_exactly_one_branch_of_a_bound_holds(rule):
    holds = sympy.lambdify(bounds.SLICE.symbols, list(rule.conditions.values()), "math")
    for i, n in product(SPREAD, range(1, 5)):
        assert holds(i, i, 1, n) == [name == rule.choose([i, i, 1, n]) for name in rule.conditions]


def test_exactly_one_branch_of_a_pad_holds_and_gives_eagers_extent():
    rule = bounds.PADDED
    holds = sympy.lambdify(bounds.PAD.symbols, list(rule.conditions.values()), "math")
    for left, right, n in product(SPREAD, SPREAD, range(4)):
        if min(n + left, n + right, n + left + right) >= 0:
            branch = rule.choose([left, right, n])
            assert holds(left, right, n) == [name == branch for name in rule.conditions]
            padded = torch.nn.functional.pad(torch.ones(n), (left, right))
            assert bounds.decided_pad(branch).at([left, right, n]) == len(padded)


def sliced(count=1):
    with fuser.FusionDefinition() as fd:
        x = y = fd.define_tensor([-1, -1], name="x")
        a, b, step = (fd.define_scalar(dtype=torch.int64, name=n) for n in ("a", "b", "step"))
        for _ in range(count):
            y = y[:, a:b:step]
        for output in (y * 2, fd.ops.pad(x, [a, 1]).size(1), fd.ops.reshape(x[1:], [-1])):
            fd.add_output(output)
    return fd


def test_sympy_works_once_for_each_branch_however_many_slices():
    bounds.decided_slice.cache_clear()
    sliced(200).concretize([torch.empty(3, 900, device="meta"), 1, -1, 1])
    assert bounds.decided_slice.cache_info().misses == 2


ROWS, COLUMNS, A, B, STEP = map(sympy.Symbol, ("x.size(0)", "x.size(1)", "a", "b", "step"))


@pytest.mark.parametrize(
    ("arguments", "extent"),
    [
        ((2, -1, 1), COLUMNS + B - A),
        ((2, 9, 1), B - A),
        ((-9, -1, 1), B - A),
        ((0, 99, 1), COLUMNS),
        ((5, 2, 1), 0),
        ((5, 6, 1), 1),
        ((2, 99, 3), sympy.floor((COLUMNS - A + STEP - 1) / STEP)),
    ],
)
def test_shapes_are_sympy_expressions_in_the_users_names(arguments, extent):
    shapes = sliced().concretize([torch.empty(8, 64, device="meta"), *arguments]).shapes
    assert shapes[0][1] == extent and isinstance(shapes[0][1], sympy.Expr)
    assert shapes[1:] == [(), (ROWS * COLUMNS - COLUMNS,)]


def test_the_shape_of_a_long_chain_is_shallow():
    call = sliced(40).concretize([torch.empty(2, 2**50, device="meta"), 1, -1, 2])
    assert sympy.count_ops(call.shapes[0][1]) < 20_000
