"""torch's SymPy expressions keep their values when they are read."""

import itertools

import pytest
import sympy
from torch.utils._sympy import functions as f

from concretize.symbolic.expr import evaluate, given, parts
from fuser.backend.expressions import UnknownSymbol, read_sympy

a, b = sympy.symbols("a b", integer=True, positive=True)
INPUTS = {a: given(0), b: given(1)}

FOLLOWED = [
    3 * a**2 - a * b + 7,
    f.FloorDiv(a - 5, b) + f.PythonMod(a - 5, b),
    f.Max(a, b, 3) - f.Min(a, 2 * b),
    f.CeilToInt(f.IntTrueDiv(a, b)),
    sympy.Or(sympy.And(a > 2, sympy.Ne(a, b)), b <= 1),
]
THROUGH_SYMPY = [sympy.Piecewise((a, a > b), (2 * b, True)), 2**a + b]


@pytest.mark.parametrize("expression", FOLLOWED + THROUGH_SYMPY, ids=str)
def test_it_gives_what_sympy_does(expression):
    read = read_sympy(expression, INPUTS.get)
    assert any(part.op == "python" for part in parts([read])) == (expression in THROUGH_SYMPY)
    for values in itertools.product(range(1, 7), repeat=2):
        expected = expression.xreplace(dict(zip((a, b), map(sympy.Integer, values))))
        assert sympy.sympify(evaluate([read], values)[0]) == expected


def test_a_known_part_hides_its_symbols_and_an_unknown_one_is_named():
    half = f.FloorDiv(a, 2)
    assert read_sympy(half, {half: given(0)}.get) is given(0)
    with pytest.raises(UnknownSymbol, match="b"):
        read_sympy(half + b, {half: given(0)}.get)
