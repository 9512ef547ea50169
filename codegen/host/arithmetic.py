"""The middle of a host function: tests the guard, and computes every number that the steps need.

Python's compiler needs a hundred times a function's size in memory, and slows down with it. So very
long arithmetic is cut into pieces, each a function that is compiled on its own.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from codegen.host.names import bound_name, flag_name, input_name
from concretize.symbolic.expr import Expr
from concretize.symbolic.operations import Binding
from concretize.symbolic.printing import Printer, Statements, as_tuple

LONGEST, PIECE = 8000, 500
"""In operations: the most that stay in the host function, and the length of a piece."""


def _is_literal(part: Expr) -> bool:
    return part.op == "constant" or (part.op == "tuple" and not part.args)


class ArithmeticWriter:
    """`lines` return the code of the first test that fails. After them, each of `wanted` is in the
    variable that it names, and `text` can be used for each of `later`."""

    def __init__(
        self,
        guard: Sequence[Expr],
        wanted: Mapping[Expr, str],
        later: Sequence[Expr],
        takes_flags: bool,
    ) -> None:
        """With `takes_flags`, the check of the inputs asks which are contiguous."""
        self.lines: list[str] = []
        self.pieces: dict[str, str] = {}
        """The source of each function that `lines` call."""
        self.strided: set[int] = set()
        """The inputs whose strides are needed."""
        self.flagged: set[int] = set()
        self._writer = writer = Statements(self.lines.append, input_name)
        self.text = writer.text
        writer.variables |= wanted
        self._order: list[Expr] = []
        """The operations, each after its operands."""
        for part in writer.expect([*guard, *wanted, *later]):
            if name := bound_name(part):
                writer.bind(part, name)
                if part.op == "stride":
                    self.strided.add(part.args[0].attr)
            elif takes_flags and part.op == "contiguous" and part not in wanted:
                writer.bind(part, flag_name(part.args[0].attr))
                self.flagged.add(part.args[0].attr)
            elif _is_literal(part):
                writer.known[part] = Printer.combine(writer, part, [])
            else:
                self._order.append(part)
        self._places = {part: place for place, part in enumerate(self._order)}
        self._tests: dict[int, list[tuple[int, Expr]]] = {}
        """Those that follow each operation, with their codes. -1 is before the first."""
        ready = accumulate((self._places.get(test, -1) for test in guard), max)
        for code, (place, test) in enumerate(zip(ready, guard), 1):
            self._tests.setdefault(place, []).append((code, test))
        if len(self._order) <= LONGEST:
            self._write(range(-1, len(self._order)))
        else:
            self._write_in_pieces([*wanted, *later])

    def _write(self, places: range) -> None:
        known, combine = self._writer.known, self._writer.combine
        for place in places:
            if place >= 0:
                part = self._order[place]
                known[part] = combine(part, [known[arg] for arg in part.args])
            for code, test in self._tests.get(place, ()):
                self.lines.append(f"if not {known[test].within(Binding.NOT)}: return {code}")

    def _taken_by(self, places: range) -> list[Expr]:
        """What these operations and their tests use, but do not compute."""
        used = [arg for part in self._order[places.start : places.stop] for arg in part.args]
        used += [test for place in places for _, test in self._tests.get(place, ())]
        earlier = (
            part for part in dict.fromkeys(used) if self._places.get(part, -1) < places.start
        )
        return [part for part in earlier if not _is_literal(part)]

    def _write_in_pieces(self, kept: Sequence[Expr]) -> None:
        count, variables = len(self._order), self._writer.variables
        spans = [range(start, min(start + PIECE, count)) for start in range(0, count, PIECE)]
        taken = list(map(self._taken_by, spans))
        given: list[list[Expr]] = [[] for _ in spans]
        for part in dict.fromkeys([*kept, *(part for parts in taken for part in parts)]):
            if part in self._places:
                given[self._places[part] // PIECE].append(part)
                variables.setdefault(part, f"n{len(variables)}")
        self._write(range(-1, 0))
        calls, known = self.lines.copy(), self._writer.known
        for number, (span, takes, gives) in enumerate(zip(spans, taken, given)):
            self.lines.clear()
            self._write(span)
            call = f"piece{number}({', '.join(known[part].code for part in takes)})"
            results = as_tuple([variables[part] for part in gives])
            body = [f"def {call}:", *self.lines, f"return {results}\n"]
            self.pieces[f"piece{number}"] = "\n    ".join(body)
            calls += [
                f"found = {call}",
                "if type(found) is int: return found",
                f"{results} = found",
            ]
        self.lines[:] = calls
