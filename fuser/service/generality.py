"""Chooses the decisions that a graph's next plan leaves open.

Independent decisions multiply, so a graph gets only a few exact plans. After those, whatever has
been seen to change is left open.
"""

from collections import defaultdict
from collections.abc import Callable

from concretize.concrete.concretization import Concretization
from concretize.concrete.key import OPENS_AS, Field, Key, Kind, Question
from fuser.service.turns import LOCK

EXACT_PLANS = 20
"""Enough for every branch of one slice."""
CAUTIOUS_STEPS = 4
"""After opening more decisions so many times, a kind that has changed at one op opens at all."""
_OF_BOUNDS = (Kind.LENGTH, Kind.INDEX)

_Answer = tuple[tuple[Kind, int | None, str], ...]


def _reads_a_number(key: Key, fields: list[Field]) -> bool:
    polys = [test.poly for field in fields for clause in field.condition for test in clause]
    return any(key.symbols.definitions[s].op == "scalar" for s in key.symbols.needed(polys))


class Generality:
    def __init__(self, opens_all_bounds: bool = False) -> None:
        """`opens_all_bounds` is for a caller that knows that the ints will vary."""
        self.opened: frozenset[Question] = frozenset()
        self._opens_all_bounds = opens_all_bounds
        self._keys: set[int] = set()
        """Their hashes, up to the number that ends the exact plans."""
        self._answers: dict[Question, _Answer] = {}
        self._changed: set[Question] = set()
        self._likely: set[Question] = set()
        """Those that may yet change. A slice with constant bounds is not among them."""
        self._steps = 0

    def _observe(self, key: Key) -> None:
        if len(self._keys) <= EXACT_PLANS:
            self._keys.add(hash(key))
        asked: dict[Question, list[Field]] = defaultdict(list)
        for field in key.fields:
            if field.kind in OPENS_AS:
                asked[field.node, OPENS_AS[field.kind]].append(field)
                if field.kind is Kind.SIZE:  # as of a reshape, whose view depends on it
                    asked[field.node, Kind.VIEW].append(field)
        for question, fields in asked.items():
            answer = tuple((field.kind, field.axis, field.outcome) for field in fields)
            if question not in self._answers:
                self._answers[question] = answer
                if question[1] not in _OF_BOUNDS or _reads_a_number(key, fields):
                    self._likely.add(question)
            elif answer != self._answers[question]:
                self._changed.add(question)

    def widens(self, key: Key) -> bool:
        """Takes note of a key that needs a plan. True if more is open than when it was made."""
        self._observe(key)
        if len(self._keys) <= EXACT_PLANS or self._changed <= self.opened:
            return False
        self._steps += 1
        kinds = {kind for _, kind in self._changed} if self._steps > CAUTIOUS_STEPS else set()
        kinds.update(_OF_BOUNDS if self._opens_all_bounds else ())
        self.opened |= self._changed | {q for q in self._likely if q[1] in kinds}
        return True

    def concretize(self, walk: Callable[[frozenset[Question]], Concretization]) -> Concretization:
        """`walk` concretizes one call, with these decisions open."""
        while True:
            call = walk(self.opened)
            with LOCK:
                if not self.widens(call.key):
                    return call
