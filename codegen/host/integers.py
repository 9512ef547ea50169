"""Straight-line Python for a plan's symbols and polynomials, each computed once."""

import math

from concretize.graph.scalars import SCALAR_OPS
from concretize.symbolic.conditions import Clause, format_clause
from concretize.symbolic.poly import Poly
from concretize.symbolic.symbols import Definition, Symbols
from concretize.walk.determinism import SETTING


def input_name(number: int) -> str:
    return f"x{number}"


def input_pointer(number: int) -> str:
    return f"x{number}_pointer"


def _float(value: float) -> str:
    return f"({value!r})" if math.isfinite(value) else f"float('{value}')"


def as_tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


class Integers:
    """Appends to `lines` what each name needs. Sizes and scalar inputs must be bound already."""

    def __init__(self, symbols: Symbols, lines: list[str]) -> None:
        self.symbols, self.lines = symbols, lines
        self._symbols: dict[int, str] = {}
        self._polys: dict[Poly, str] = {}
        self._strided: set[int] = set()

    def _expression(self, definition: Definition) -> str:
        args = [self._name_of_known(arg) for arg in definition.args]
        match definition.op:
            case "stride":
                number, axis = definition.attr
                if number not in self._strided:
                    self._strided.add(number)
                    self.lines.append(f"x{number}_strides = {input_name(number)}.stride()")
                return f"x{number}_strides[{axis}]"
            case "contiguous":
                return f"{input_name(definition.attr)}.is_contiguous()"
            case "deterministic":
                return SETTING
            case "item":
                return f"{input_name(definition.attr)}.item()"
            case "overlap":
                numbers, written = definition.attr
                starts = as_tuple([input_pointer(number) for number in numbers])
                return f"overlapping({starts}, {as_tuple(args)}, {written})"
            case "alias":
                return args[0]
        return SCALAR_OPS[definition.op].template.format(*args)

    def _bind_symbols(self, poly: Poly) -> None:
        definitions, missing = self.symbols.definitions, set()
        pending = list(poly.symbols())
        while pending:
            symbol = pending.pop()
            if symbol not in self._symbols and symbol not in missing:
                missing.add(symbol)
                pending += [s for arg in definitions[symbol].args for s in arg.symbols()]
        for symbol in sorted(missing):  # a definition uses only older symbols
            definition = definitions[symbol]
            if definition.op == "size":
                name = "x{}_size{}".format(*definition.attr)
            elif definition.op == "scalar":
                name = input_name(definition.attr)
            elif definition.op == "literal":
                name = _float(float.fromhex(definition.attr))
            else:
                name = f"s{symbol}"
                self.lines.append(f"{name} = {self._expression(definition)}")
            self._symbols[symbol] = name

    def _name_of_known(self, poly: Poly) -> str:
        if poly.constant is not None:
            return str(poly.constant) if poly.constant >= 0 else f"({poly.constant})"
        if poly.as_symbol is not None:
            return self._symbols[poly.as_symbol]
        if poly not in self._polys:
            self._polys[poly] = f"e{len(self._polys)}"
            self.lines.append(f"{self._polys[poly]} = {poly.format(self._symbols.__getitem__)}")
        return self._polys[poly]

    def name(self, poly: Poly) -> str:
        """A name or a literal."""
        if poly not in self._polys:
            self._bind_symbols(poly)
        return self._name_of_known(poly)

    def names(self, polys: tuple[Poly, ...]) -> str:
        return as_tuple([self.name(poly) for poly in polys])

    def test(self, clause: Clause) -> str:
        for test in clause:
            self._bind_symbols(test.poly)
        return format_clause(clause, lambda poly: poly.format(self._symbols.__getitem__))
