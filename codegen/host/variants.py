"""A launch's tuning facts over the plan's inputs, and their values in one call."""

from collections.abc import Sequence

from codegen.fuse.lower import Launch
from codegen.program import Program
from codegen.target import Arguments, Fact, Target, Variant
from concretize.symbolic.expr import evaluate, read


def facts_of(program: Program, launch: Launch, target: Target) -> tuple[Fact, ...]:
    bound, expr = launch.bound, program.graph.symbols.expr
    addresses = []
    for buffer in bound.pointers:
        node = program.graph.nodes[buffer.storage]
        offset = expr(buffer.offset * buffer.element.dtype.itemsize)
        addresses.append(
            read("address", node.attrs.number) + offset if node.op == "input" else offset
        )
    sizes, scalars = (tuple(map(expr, part)) for part in (bound.sizes, bound.scalars))
    return target.tuning_facts(bound.kernel, Arguments(tuple(addresses), sizes, scalars))


def variant_of(facts: Sequence[Fact], inputs: Sequence[object]) -> Variant:
    return tuple(map(int, evaluate([fact.expression for fact in facts], inputs)))


def variant_for(
    program: Program, launch: Launch, inputs: Sequence[object], target: Target
) -> Variant:
    return variant_of(facts_of(program, launch, target), inputs)
