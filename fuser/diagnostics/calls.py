"""The values that an expression depends on, in two remembered calls."""

from collections.abc import Iterable
from typing import NamedTuple

from concretize.graph.ir import Graph
from concretize.symbolic.expr import Expr, parts
from fuser.diagnostics.events import NamedValue
from fuser.events.records import Call, SeenTensor

_MAX_VALUES = 6
_SHOWN_AS = {"size": "size", "stride": "strides", "contiguous": "strides", "address": "address"}


class _Measure(NamedTuple):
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

    def read(self, call: Call) -> object:
        given = call[self.number]
        if not isinstance(given, SeenTensor):
            return given
        if self.what == "size":
            return given.shape[self.axis]
        return given.strides if self.what == "strides" else given.misalignment


def _measures(graph: Graph, roots: Iterable[Expr]) -> set[_Measure]:
    found = set()
    for part in parts(roots):
        if part.op == "input" and graph.inputs[part.attr].shape is None:
            found.add(_Measure(part.attr, "scalar"))
        elif part.op in _SHOWN_AS:
            axis = part.attr if part.op == "size" else 0
            found.add(_Measure(part.args[0].attr, _SHOWN_AS[part.op], axis))
    return found


def compare(graph: Graph, roots: Iterable[Expr], old: Call, new: Call) -> list[NamedValue]:
    """Those that differ, numbers first; or all of them, if none does."""
    ordered = sorted(
        _measures(graph, roots), key=lambda measure: (measure.what != "scalar", measure)
    )
    values = [
        NamedValue(name=m.name(graph), old=repr(m.read(old)), new=repr(m.read(new)))
        for m in ordered
    ]
    return ([value for value in values if value.old != value.new] or values)[:_MAX_VALUES]
