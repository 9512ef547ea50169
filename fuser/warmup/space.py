"""The points of the ranges, and the search for one that nothing covers yet."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from math import prod

import z3

from concretize.errors import LimitError
from concretize.symbolic.expr import Expr, all_of, constant, substitute
from fuser.warmup.formulas import Formula, Formulas
from fuser.warmup.ranges import Point, Range

MAX_POINTS = 16_384
"""The most points that are tried one by one, where the solver cannot follow the program."""

_Box = dict[Range, tuple[int, int]]

_SMALL = 64
_EFFORT = 300_000
"""In z3's own units, a fraction of a second. It counts steps, so a search is repeatable."""


class SearchSpace:
    def __init__(self, names: Mapping[Range, str]) -> None:
        self.names = names
        """What the user would call each range: where it is first used."""
        self.formulas = Formulas(names)

    def at(self, point: Point, ranges: Collection[Range]) -> Expr:
        """That these ranges are as at `point`."""
        return all_of(r.expr.eq(point[r]) for r in self.names if r in ranges)

    def hold(
        self, roots: Sequence[Expr], point: Point, why: str | None, also: Iterable[Range] = ()
    ) -> tuple[list[Expr], Expr]:
        """Makes `roots` fit for the solver, by *holding* at `point` each range that it cannot
        follow, and `also` these. That is slower, and still complete. Gives the new roots, and the
        condition under which they equal the old. With `why`, too many points are refused."""
        held = {*self.formulas.unfollowed(roots, point), *also}
        if not held:
            return list(roots), self.at(point, held)
        if why is not None:
            self.limit_points(held, why)
        return substitute(roots, {r.expr: constant(point[r]) for r in held}), self.at(point, held)

    def region(
        self, condition: Expr, point: Point, why: str | None, also: Iterable[Range] = ()
    ) -> Expr:
        """Points at which `condition` is sure to be true, as it is at `point`."""
        (followed,), here = self.hold([condition], point, why, also)
        return followed & here

    def limit_points(self, held: Collection[Range], why: str) -> None:
        if (count := prod(r.ranks[1] - r.ranks[0] + 1 for r in held)) > MAX_POINTS:
            listed = " and ".join(f"`{name}`" for r, name in self.names.items() if r in held)
            if any(r.has_floats for r in held):
                raise LimitError(
                    f"warm_up would have to try each value of {listed}, since {why}. Give a float "
                    "there in place of a Range, and warm up once for each that you use."
                )
            raise LimitError(
                f"warm_up must try each value of {listed}, since {why}. That is {count:,} calls, "
                f"and the limit is {MAX_POINTS:,}. Narrow these ranges."
            )

    def typical(self) -> list[Expr]:
        """Where to trace, best first: small values that are neither 0, 1 nor equal by chance."""
        ints = [r for r in self.names if not r.has_floats]
        small = all_of(r.expr <= max(r.low, 2) + _SMALL for r in ints)
        plain = small & all_of(r.expr >= min(r.high, 2) for r in ints)
        plain &= all_of(r.expr >= r.low * 0.6 + r.high * 0.4 for r in self.names if r.has_floats)
        pairs = combinations([constant(0), *(r.expr for r in ints)], 2)
        return [plain & all_of(a.ne(b) for a, b in pairs), plain, small]

    def describe(self, point: Point) -> str:
        return ", ".join(f"{self.names[r]} = {value}" for r, value in point.items())


def no_formula(function: str) -> str:
    """A reason to hold a range."""
    return f"`{function}` computes with it in a way that has no formula"


class Search:
    """Gives points of `within` until all of it is excluded. The caller excludes each that it gets.

    Products of ranges can defeat the solver. The box that it was asked about is then halved, if
    need be down to single points, so the search is complete whatever the solver can decide.
    """

    def __init__(self, space: SearchSpace, within: Expr) -> None:
        self._variables, self._truth = space.formulas.variables, space.formulas.truth
        self._solver = z3.SimpleSolver()
        self._boxes: list[_Box] = [{r: r.ranks for r in space.names}]
        self._solver.add(self._truth(within), *self._inside(self._boxes[0]))
        self._excluded: set[Expr] = set()
        self.preferences: Sequence[Expr] = ()
        """Each is tried in turn before any other point is."""

    def _inside(self, box: _Box) -> list[Formula]:
        ends = ((self._variables[r], *ranks) for r, ranks in box.items())
        return [z3.And(variable >= low, variable <= high) for variable, low, high in ends]

    def exclude(self, region: Expr) -> None:
        if region not in self._excluded:
            self._excluded.add(region)
            self._solver.add(self._truth(~region))

    def _latest(self) -> Point:
        model = self._solver.model()
        return {
            r: r.value_at(model.eval(v, model_completion=True).as_long())
            for r, v in self._variables.items()
        }

    def _finds(self, assumptions: list[Formula], effort: int = _EFFORT) -> bool | None:
        self._solver.set("rlimit", effort)
        verdict = self._solver.check(*assumptions)
        if verdict == z3.unknown and "interrupt" in self._solver.reason_unknown():
            raise KeyboardInterrupt  # z3 catches the signal while it runs
        return None if verdict == z3.unknown else bool(verdict == z3.sat)

    def __iter__(self) -> Iterator[Point]:
        while self._boxes:
            box = self._boxes[-1]
            wide = [r for r, (low, high) in box.items() if low < high]
            inside = self._inside(box)
            preferred = any(self._finds([*inside, self._truth(wish)]) for wish in self.preferences)
            found = preferred or self._finds(inside, _EFFORT if wide else 0)
            if found:
                yield self._latest()
                continue
            self._boxes.pop()
            if found is None:
                widest = max(wide, key=lambda r: box[r][1] - box[r][0])
                low, high = box[widest]
                middle = (low + high) // 2
                self._boxes += [box | {widest: (middle + 1, high)}, box | {widest: (low, middle)}]
