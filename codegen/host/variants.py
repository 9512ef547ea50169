"""The variant that a launch needs in the call at hand, found without running the plan."""

from collections.abc import Sequence
from typing import Any

from codegen.fuse.lower import Launch
from codegen.program import Program
from codegen.target import Arguments, Target, Variant


def variant_for(program: Program, launch: Launch, inputs: Sequence[Any], target: Target) -> Variant:
    bound, value = launch.bound, program.graph.symbols.value
    addresses = []
    for storage, offset, element, _ in bound.pointers:
        node = program.graph.nodes[storage]
        start = inputs[node.attrs[0]].data_ptr() if node.op == "input" else 0
        addresses.append(start + value(offset) * element.dtype.itemsize)
    columns = addresses, map(value, bound.sizes), map(value, bound.scalars)
    arguments = Arguments(*(tuple(f"({number})" for number in column) for column in columns))
    return tuple(int(eval(fact.expression, {})) for fact in target.facts(bound.kernel, arguments))
