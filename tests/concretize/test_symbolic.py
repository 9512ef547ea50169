"""The normal form against SymPy, and the prover against brute force."""

import random
from itertools import product

import pytest
import sympy

from concretize.symbolic import conditions
from concretize.symbolic.algebra import exact_quotient, factored
from concretize.symbolic.facts import Equalities, Facts
from concretize.symbolic.poly import ZERO, Poly
from concretize.symbolic.symbols import MAX_TERMS, Definition, Symbols

NAMES = "abc"
RING, *GENERATORS = sympy.ring(",".join(NAMES), sympy.ZZ)
POINTS = list(product(range(-3, 5), repeat=3))


def _random(rng, size):
    """One random expression, as a Poly and in SymPy."""
    number, value = rng.randrange(3), rng.randint(-3, 3)
    if size <= 1:
        is_symbol = rng.random() < 0.7
        return (
            (Poly.symbol(number), GENERATORS[number])
            if is_symbol
            else (Poly.of(value), RING(value))
        )
    left = rng.randint(1, size - 1)
    (a, x), (b, y) = _random(rng, left), _random(rng, size - left)
    return rng.choice([(a + b, x + y), (a - b, x - y), (a * b, x * y)])


def _parsed(text):
    return RING(eval(text, dict(zip(NAMES, GENERATORS))))


def _in_sympy(poly):
    return _parsed(poly.format(NAMES.__getitem__))


def _values(poly, points):
    function = eval(f"lambda a, b, c: {poly.format(NAMES.__getitem__)}")
    return [function(*point) for point in points]


@pytest.fixture
def rng():
    return random.Random(0)


def test_arithmetic_and_printing_agree_with_sympy(rng):
    for _ in range(500):
        poly, expected = _random(rng, 7)
        assert _in_sympy(poly) == _parsed(factored(poly, NAMES.__getitem__)) == expected
        assert poly.constant == (int(expected.const()) if expected.is_ground else None)


def test_the_form_is_normal(rng):
    pairs = [_random(rng, 3) for _ in range(200)]
    for (a, x), (b, y) in product(pairs, repeat=2):
        assert (a == b) == (x == y)
        assert a != b or hash(a) == hash(b)


def test_substitution_agrees_with_sympy(rng):
    for _ in range(300):
        (poly, x), (replacement, y) = _random(rng, 6), _random(rng, 3)
        assert _in_sympy(poly.substitute({1: replacement})) == x.compose(GENERATORS[1], y)


def test_an_exact_quotient_is_found_exactly_when_there_is_one(rng):
    for _ in range(500):
        (a, x), (b, y) = _random(rng, 4), _random(rng, 3)
        if b != ZERO:
            assert exact_quotient(a * b, b) == a
            quotient = exact_quotient(a, b)
            assert x % y if quotient is None else quotient * b == a


def test_the_prover_never_claims_what_some_point_refutes(rng):
    def random_test():
        return conditions.Test(
            _random(rng, rng.randint(1, 4))[0], rng.choice([">=", ">=", "==", "!="])
        )

    proved = 0
    for _ in range(300):
        facts, witness, points = Facts(), rng.choice(POINTS), POINTS
        for test in (random_test() for _ in range(16)):
            resolved = test._replace(poly=facts.resolve(test.poly))
            values = _values(test.poly, points)
            assert _values(resolved.poly, points) == values
            low, high = facts.range(resolved.poly)
            assert low <= min(values) <= max(values) <= high
            verdict = facts.verdict(resolved)
            assert verdict is None or set(map(test.holds, values)) == {verdict}
            proved += verdict is not None and test.poly.constant is None
            if verdict is None and test.holds(*_values(test.poly, [witness])):
                facts.assume(test)
                assert facts.verdict(test._replace(poly=facts.resolve(test.poly))) is True
                points = [point for point, value in zip(points, values) if test.holds(value)]
    assert proved > 300  # a prover that never answers would be sound too


def test_a_printed_condition_means_what_it_holds(rng):
    for relation, _ in product([">=", "==", "!="], range(100)):
        test = conditions.Test(_random(rng, 4)[0], relation)
        text = test.format(lambda poly: poly.format(NAMES.__getitem__))
        printed, points = eval(f"lambda a, b, c: {text}"), rng.sample(POINTS, 30)
        assert [printed(*p) for p in points] == [test.holds(v) for v in _values(test.poly, points)]


def test_a_long_sum_stays_small_and_keeps_its_value_and_range():
    symbols, total = Symbols(), ZERO
    for number in range(1000):
        size = symbols.define(Definition("size", (), (number, 0)), number + 1, f"n{number}")
        symbols.facts.narrow(size, 1)
        total = symbols.apply_to_integers("add", total, size)
        assert len(total.terms) <= MAX_TERMS
    assert symbols.value(total) == 500_500
    assert symbols.facts.range(total)[0] == 1000


def test_a_long_chain_of_equalities_resolves_without_recursion():
    facts = Facts()
    for number in reversed(range(5000)):
        facts.assume(*conditions.eq(Poly.symbol(number + 1), Poly.symbol(number) + 1))
    assert facts.resolve(Poly.symbol(5000)) == Poly.symbol(0) + 5000


def test_equalities_that_name_no_symbol_chain_and_survive_a_later_one():
    a, b, c, d, e, f, g = map(Poly.symbol, range(7))
    facts = Facts()
    for left, right in [(b * c, d * e), (d * e, f * g * 2), (b, a)]:
        facts.assume(*conditions.eq(left, right))
    assert not facts.equal(a * c, f * g * 2)
    assert Equalities(facts).hold(a * c, f * g * 2)
    assert not Equalities(facts).hold(a * c, f * g)
