"""The one expression: its value, its printed forms and its stored form agree."""

import gc
import math
import pickle
import random
import weakref

import pytest
import torch

from concretize.symbolic import conditions
from concretize.symbolic.expr import (
    Expr,
    all_of,
    apply,
    constant,
    evaluate,
    flatten,
    given,
    read,
    substitute,
    unflatten,
)
from concretize.symbolic.operations import NAMESPACE, SCALAR_OPS
from concretize.symbolic.poly import Poly
from concretize.symbolic.printing import Printer, Statements
from concretize.symbolic.symbols import Definition, Symbols

NAMES = "abc"
FAILURES = (ArithmeticError, ValueError, TypeError)
BOUNDED = sorted(SCALAR_OPS.keys() - {"bitwise_left_shift"})


def _random(rng, count):
    """A graph that shares its parts, with each part's value worked out directly."""
    point = [rng.randint(-4, 6) for _ in NAMES]
    made = [(given(n), value) for n, value in enumerate(point)]
    made += [(constant(value), value) for value in (-2, 3, -0.5, 0, True)]
    while len(made) < count:
        op = rng.choice(BOUNDED)
        operands = [rng.choice(made[-6:] + made) for _ in range(SCALAR_OPS[op].arity)]
        try:
            value = SCALAR_OPS[op].evaluate(*(value for _, value in operands))
        except FAILURES:
            continue
        made.append((apply(op, *(expr for expr, _ in operands)), value))
    return point, *zip(*made[-4:])


def _run(roots, inputs):
    lines = []
    writer = Statements(lines.append, NAMES.__getitem__)
    writer.expect(roots)
    names = [writer.variable(root) for root in roots]
    scope = NAMESPACE | dict(zip(NAMES, inputs))
    exec("\n".join(lines), scope)
    return [eval(name, scope) for name in names], lines


def test_every_reading_of_an_expression_gives_its_value():
    rng = random.Random(0)
    for _ in range(1500):
        point, roots, values = _random(rng, 20)
        expected = repr(list(values))  # tells 1 from 1.0 and True
        assert repr(evaluate(roots, point)) == expected
        assert repr(_run(roots, point)[0]) == expected
        printer, scope = Printer(NAMES.__getitem__), NAMESPACE | dict(zip(NAMES, point))
        assert repr([eval(printer.text(root), scope) for root in roots]) == expected
        rows, positions = flatten(roots)
        assert [unflatten(rows)[position] for position in positions] == list(roots)


def test_equal_expressions_are_one_object_and_unequal_constants_are_not():
    assert read("size", 0, 1) * given(2) + 3 is read("size", 0, 1) * given(2) + 3
    assert constant(math.nan) is constant(float("nan"))
    assert len({constant(value) for value in (0, 0.0, -0.0, False, None)}) == 5


def test_an_expression_has_no_truth_value():
    with pytest.raises(TypeError, match="truth value"):
        bool(given(0) < 3)


def test_brackets_appear_only_where_they_matter():
    a, b, c = map(given, range(3))
    text = Printer(NAMES.__getitem__).text
    assert text(a * b + c - (a + 1) // (b * c)) == "a * b + c - (a + 1) // (b * c)"
    assert text(((a < b) | b.eq(2)) & ~(c > 0)) == "(a < b or b == 2) and not c > 0"


def test_statements_compute_a_shared_part_once_and_read_a_shape_once():
    area = read("size", 0, 0) * read("size", 0, 1)
    values, lines = _run([area + 1, area * given(1)], [torch.empty(3, 4), 5])
    assert values == [13, 60]
    assert lines == ["e0 = a.shape", "e1 = e0[0] * e0[1]", "e2 = e1 + 1", "e3 = e1 * b"]


def test_statements_raise_in_the_branch_not_taken_as_evaluating_does():
    root = apply("where", given(0) > 0, 7, 1 + given(0) // given(1))
    for run in (evaluate, _run):
        with pytest.raises(ZeroDivisionError):
            run([root], [1, 0])


def test_substituting_constants_simplifies():
    a, b, c = map(given, range(3))
    roots = [apply("where", a > 4, b * a + c, c), all_of([a > 0, b < c]), a * b]
    assert substitute(roots, {a: constant(1)}) == [c, b < c, b]


def test_a_deep_expression_is_read_stored_and_freed_without_recursion():
    total = given(0)
    for step in range(20_000):
        total = (total + step) % 1009
    expected = evaluate([total], [5])
    assert expected == [(5 + sum(range(20_000))) % 1009] == _run([total], [5])[0]
    assert pickle.loads(pickle.dumps(total)) is total
    first = weakref.ref((given(0) + 1) % 1009), weakref.ref(given(0) % 1009 + 1)
    del total
    gc.collect()
    assert [ref() for ref in first] == [None, None]


def test_a_polynomial_and_a_test_mean_the_same_as_expressions():
    rng = random.Random(1)
    for _ in range(300):
        symbols, point = Symbols(), [rng.randint(-4, 6) for _ in NAMES]
        polys = [symbols.define(Definition("scalar", (), n), point[n], NAMES[n]) for n in range(3)]
        polys += [Poly.of(-3), Poly.of(2)]
        for _ in range(8):
            op = rng.choice(["add", "sub", "mul", "minimum", "lt"])
            polys.append(symbols.apply_to_integers(op, rng.choice(polys), rng.choice(polys)))
        assert evaluate(list(map(symbols.expr, polys)), point) == list(map(symbols.value, polys))
        tests = [conditions.Test(p, relation) for p in polys for relation in (">=", "==", "!=")]
        exprs = list(map(symbols.test, tests))
        assert all(isinstance(expr, Expr) and expr.is_test for expr in exprs)
        assert evaluate(exprs, point) == [test.holds(symbols.value(test.poly)) for test in tests]
