"""The middle of a host function: tests the guard, and computes every number that the steps need.

Python's compiler needs a hundred times a function's size in memory, and slows down with it. So very
long arithmetic is cut into pieces, each a function that is compiled on its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from codegen.host.inputs import refuse_unless
from codegen.host.names import bound_name, input_name
from concretize.symbolic.expr import Expr, parts
from concretize.symbolic.printing import Printer, Statements, Text, as_tuple

PIECE = 4000
"""In operations."""


@dataclass
class _Piece:
    roots: list[tuple[int, Expr]] = field(default_factory=list)
    """Each with its position among all the roots."""
    size: int = 0
    takes: dict[Expr, None] = field(default_factory=dict)
    gives: dict[Expr, None] = field(default_factory=dict)


def _cut(roots: Sequence[Expr], bound: Iterable[Expr], kept: Iterable[Expr]) -> list[_Piece]:
    """What is `bound` is there from the start, and what is `kept` is needed after the end."""
    outside, pieces = _Piece(), [_Piece()]
    homes = dict.fromkeys(bound, outside)
    for position, root in enumerate(roots):
        if pieces[-1].size >= PIECE:
            pieces.append(_Piece())
        piece, fresh = pieces[-1], parts([root], homes)
        piece.roots.append((position, root))
        piece.size += len(fresh)
        homes |= dict.fromkeys(fresh, piece)
        for used in [root, *(arg for part in fresh for arg in part.args)]:
            if homes[used] is not piece and used.op != "constant":
                piece.takes[used] = homes[used].gives[used] = None
    for root in kept:
        homes[root].gives[root] = None
    return pieces


class Arithmetic(Statements):
    """`lines` return the code of the first test that fails. After them, each of `wanted` is in the
    variable that it names, and `text` can be used for each of `later`."""

    def __init__(
        self, guard: Sequence[Expr], wanted: Mapping[Expr, str], later: Sequence[Expr]
    ) -> None:
        self.lines: list[str] = []
        self.pieces: dict[str, str] = {}
        """The source of each function that `lines` call."""
        super().__init__(self.lines.append, input_name)
        self._variables, self._tests = dict(wanted), len(guard)
        roots = [*guard, *wanted, *later]
        self.expect(roots)
        bound = {part: name for part in self._uses if (name := bound_name(part))}
        self.strided = {part.args[0].attr for part in bound if part.op == "stride"}
        """The inputs whose strides are needed."""
        for part, name in bound.items():
            self.bind(part, name)
        if len(self._uses) - len(bound) <= 2 * PIECE:
            self._write(enumerate(roots))
            return
        pieces = _cut(roots, bound, roots[len(guard) :])
        for piece in pieces:
            for part in piece.gives:
                self._variables.setdefault(part, f"n{len(self._variables)}")
        calls = [line for piece in pieces for line in self._write_apart(piece)]
        self.lines += calls

    def combine(self, part: Expr, operands: list[Text]) -> Text:
        if part in self._variables:
            code = Printer.combine(self, part, operands).code
            self.lines.append(f"{self._variables[part]} = {code}")
            return Text(self._variables[part])
        return (
            Text("()") if part.op == "tuple" and not operands else super().combine(part, operands)
        )

    def _write(self, roots: Iterable[tuple[int, Expr]]) -> None:
        for position, root in roots:
            code = self.text(root)
            if position < self._tests:
                self.lines.append(refuse_unless(code, position + 1))

    def _write_apart(self, piece: _Piece) -> list[str]:
        """Gives the lines that call it."""
        self._write(piece.roots)
        name = f"piece{len(self.pieces)}"
        call = f"{name}({', '.join(map(self.text, piece.takes))})"
        gives = as_tuple(list(map(self.text, piece.gives)))
        self.pieces[name] = "\n    ".join([f"def {call}:", *self.lines, f"return {gives}\n"])
        self.lines.clear()
        return [f"found = {call}", "if type(found) is int: return found", f"{gives} = found"]
