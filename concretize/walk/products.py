"""Decisions that only the choice between a generated product and the library needs. They change no
op, so they follow the walk, and are made only where that choice asks for them."""

from dataclasses import replace

from concretize.concrete.concretization import Concretization
from concretize.concrete.ir import Node
from concretize.concrete.key import Field, Key, Kind
from concretize.symbolic.conditions import Clause, Test, gt, le
from concretize.symbolic.poly import Poly
from concretize.walk.determinism import setting_now

Form = tuple[Test, ...]
"""The proportions of a product. It has them if all these tests hold."""


def _is_known(key: Key, clause: Clause) -> bool:
    return any(map(key.symbols.facts.verdict, clause)) or clause in key.guard


def _with_field(
    call: Concretization, matmul: Node, kind: Kind, outcome: str, *clauses: Clause
) -> Concretization:
    key = call.key
    holds = tuple(clause for clause in clauses if not _is_known(key, clause))
    if not holds:
        return call
    # A concrete node knows its line and not its origin, so this is the first matmul on that line.
    places = [(node.op, node.source) for node in call.dynamic.nodes]
    position = places.index(("matmul", matmul.source))
    field = Field(position, kind, None, outcome, holds, "matmul", matmul.source)
    return replace(call, key=replace(key, fields=(*key.fields, field), guard=(*key.guard, *holds)))


def decide_rows(call: Concretization, matmul: Node, rows: Poly, few: int) -> Concretization:
    if call.key.symbols.value(rows) <= few:
        return _with_field(call, matmul, Kind.ROWS, "few", le(rows, few))
    return _with_field(call, matmul, Kind.ROWS, "many", gt(rows, few))


def decide_proportions(call: Concretization, matmul: Node, name: str, form: Form) -> Concretization:
    symbols = call.key.symbols
    if all(test.holds(symbols.value(test.poly)) for test in form):
        return _with_field(call, matmul, Kind.PROPORTIONS, name, *((test,) for test in form))
    fails = tuple(test.negated() for test in form if not symbols.facts.verdict(test))
    return _with_field(call, matmul, Kind.PROPORTIONS, f"not {name}", fails)


def has_proportions(key: Key, form: Form) -> bool:
    """Whether it has them in every call with this key."""
    return all(_is_known(key, (test,)) for test in form)


def decide_determinism(call: Concretization, matmul: Node) -> Concretization:
    return _with_field(call, matmul, Kind.DETERMINISM, *setting_now(call.key.symbols))


def has_few_rows(key: Key, rows: Poly, few: int) -> bool:
    """Whether that is so in every call with this key."""
    return _is_known(key, le(rows, few))
