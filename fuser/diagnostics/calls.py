"""The values in a remembered call that a condition depends on."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from concretize.graph.ir import Graph
from concretize.graph.scalars import SCALAR_OPS
from concretize.symbolic.poly import Poly
from concretize.symbolic.symbols import Symbols
from fuser.diagnostics.events import Value
from fuser.events.records import Call

_MAX_VALUES = 6


class Measure(NamedTuple):
    """Something that a user can read off input `number`."""

    number: int
    what: str
    """"scalar", "size", "strides" or "address"."""
    axis: int = 0

    def name(self, graph: Graph) -> str:
        suffixes = {
            "scalar": "",
            "size": f".size({self.axis})",
            "strides": ".stride()",
            "address": ".data_ptr() % 16",
        }
        return graph.inputs[self.number].name + suffixes[self.what]

    def read(self, call: Call) -> Any:
        given: Any = call[self.number]
        if self.what == "scalar":
            return given
        if self.what == "size":
            return given.shape[self.axis]
        return given.strides if self.what == "strides" else given.misalignment


def measures(symbols: Symbols, polys: Iterable[Poly]) -> list[Measure]:
    """What `polys` depend on."""
    found = []
    for op, _, attr in (symbols.definitions[s] for s in symbols.needed(polys)):
        if op == "size":
            found.append(Measure(attr[0], "size", attr[1]))
        elif op == "scalar":
            found.append(Measure(attr, "scalar"))
        elif op in ("stride", "contiguous"):
            found.append(Measure(attr[0] if op == "stride" else attr, "strides"))
    return found


def compare(graph: Graph, wanted: Iterable[Measure], old: Call, new: Call) -> list[Value]:
    """Those that differ, numbers first; or all of them, if none does."""
    ordered = sorted(set(wanted), key=lambda measure: (measure.what != "scalar", measure))
    values = [
        Value(name=m.name(graph), old=repr(m.read(old)), new=repr(m.read(new))) for m in ordered
    ]
    return ([value for value in values if value.old != value.new] or values)[:_MAX_VALUES]


def evaluate(symbols: Symbols, polys: Sequence[Poly], call: Call) -> list[Any]:
    """Sizes or offsets of a plan, in another call that it has served."""
    then = Symbols()
    then.values = list(symbols.values)
    for symbol in symbols.needed(polys):
        op, args, attr = symbols.definitions[symbol]
        if op == "scalar":
            then.values[symbol] = call[attr]
        elif op in ("size", "stride"):
            geometry: Any = call[attr[0]]
            then.values[symbol] = (geometry.shape if op == "size" else geometry.strides)[attr[1]]
        elif op == "alias":
            then.values[symbol] = then.value(args[0])
        elif op in SCALAR_OPS:
            then.values[symbol] = SCALAR_OPS[op].evaluate(*map(then.value, args))
    return [then.value(poly) for poly in polys]
