"""The points of the ranges, and the search for one that nothing covers yet."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod

import z3

from fuser.warmup.quantities import Formula, Quantity
from fuser.warmup.ranges import Range

Point = dict[Range, int]
_Box = dict[Range, tuple[int, int]]

_SMALL = 64
_EFFORT = 300_000
"""In z3's own units, a fraction of a second. It counts steps, so a search is repeatable."""


class Space:
    def __init__(self, names: Mapping[Range, str]) -> None:
        self.names = names
        """What the user would call each range: where it is first used."""
        self.variables = {r: z3.Int(f"r{number}") for number, r in enumerate(names)}

    def at(self, point: Point, ranges: Iterable[Range]) -> Formula:
        """That these ranges are as at `point`."""
        chosen = set(ranges)
        return z3.And([v == point[r] for r, v in self.variables.items() if r in chosen])

    def region(self, condition: Quantity, point: Point) -> Formula:
        """Points where `condition` is sure to hold."""
        return z3.And(condition.truth, self.at(point, condition.held))

    def typical(self) -> list[Formula]:
        """Where to trace, best first: small values that are neither 0, 1 nor equal by chance."""
        variables = self.variables
        small = z3.And([v <= max(r.low, 2) + _SMALL for r, v in variables.items()])
        plain = z3.And(small, *(v >= min(r.high, 2) for r, v in variables.items()))
        return [z3.And(plain, z3.Distinct(z3.IntVal(0), *variables.values())), plain, small]

    def describe(self, point: Point) -> str:
        return ", ".join(f"{self.names[r]} = {value}" for r, value in point.items())

    @staticmethod
    def size(ranges: Iterable[Range]) -> int:
        return prod(r.high - r.low + 1 for r in ranges)


class Search:
    """Gives points of `within` until all of it is excluded. The caller excludes each that it gets.

    Products of ranges can defeat the solver. The box that it was asked about is then halved, if
    need be down to single points, so the search is complete whatever the solver can decide.
    """

    def __init__(self, space: Space, within: Formula) -> None:
        self._variables, self._solver = space.variables, z3.SimpleSolver()
        self._solver.add(within, *self._inside({r: (r.low, r.high) for r in space.variables}))
        self._boxes: list[_Box] = [{r: (r.low, r.high) for r in space.variables}]
        self.preferences: Sequence[Formula] = ()
        """Each is tried in turn before any other point is."""

    def _inside(self, box: _Box) -> list[Formula]:
        return [z3.And(box[r][0] <= v, v <= box[r][1]) for r, v in self._variables.items()]

    def exclude(self, region: Formula) -> None:
        self._solver.add(z3.Not(region))

    def value(self, formula: Formula) -> int:
        """At the latest point."""
        return int(self._model.eval(formula, model_completion=True).as_long())

    def _finds(self, assumptions: list[Formula], effort: int = _EFFORT) -> bool | None:
        self._solver.set("rlimit", effort)
        verdict = self._solver.check(*assumptions)
        if verdict == z3.sat:
            self._model = self._solver.model()
        elif verdict == z3.unknown and "interrupt" in self._solver.reason_unknown():
            raise KeyboardInterrupt  # z3 catches the signal while it runs
        return None if verdict == z3.unknown else bool(verdict == z3.sat)

    def __iter__(self) -> Iterator[Point]:
        while self._boxes:
            box = self._boxes[-1]
            wide = [r for r, (low, high) in box.items() if low < high]
            inside = self._inside(box)
            preferred = any(self._finds([*inside, wish]) for wish in self.preferences)
            found = preferred or self._finds(inside, _EFFORT if wide else 0)
            if found:
                yield {r: self.value(variable) for r, variable in self._variables.items()}
                continue
            self._boxes.pop()
            if found is None:
                widest = max(wide, key=lambda r: box[r][1] - box[r][0])
                low, high = box[widest]
                middle = (low + high) // 2
                self._boxes += [box | {widest: (middle + 1, high)}, box | {widest: (low, middle)}]
