"""The tuning facts of a launch, and the variant of its kernel that they choose in a call."""

from collections.abc import Sequence
from typing import NamedTuple

from codegen.plan.ir import Launch, Plan
from codegen.target import Arguments, Fact, Target, TargetFor, Variant
from concretize.collector import collector_paused
from concretize.symbolic.expr import TRUE, Expr, evaluate, read, where


def _arguments(plan: Plan, launch: Launch) -> Arguments[Expr]:
    """Over the plan's inputs, so that they are known before anything is allocated. The plan's own
    buffers count as starting at 0, since each is aligned as well as any fact asks."""
    addresses = []
    for buffer, offset in launch.pointers:
        number = plan.buffers[buffer].input
        addresses.append(offset if number is None else read("address", number) + offset)
    sizes, rank = launch.sizes, launch.kernel.rank
    if launch.when is not TRUE:  # a launch that is skipped still asks for a variant that exists
        sizes = (*(where(n > 0, n, 1) for n in sizes[:rank]), *sizes[rank:])
    return Arguments(tuple(addresses), sizes, launch.scalars)


class Tuned(NamedTuple):
    """A launch on one back end."""

    launch: Launch
    target: Target
    facts: tuple[Fact, ...]


@collector_paused()
def tune(plan: Plan, target_for: TargetFor) -> list[Tuned]:
    """Only the devices that run a kernel are asked for, so that no other back end is imported."""
    known: dict[object, tuple[Target, tuple[Fact, ...]]] = {}
    tuned = []
    for launch in plan.launches:
        key = launch.device, launch.kernel, (arguments := _arguments(plan, launch))
        if key not in known:
            target = target_for(launch.device)
            known[key] = target, target.facts(launch.kernel, arguments)
        tuned.append(Tuned(launch, *known[key]))
    return tuned


def variant_of(
    facts: Sequence[Fact], inputs: Sequence[object], known: dict[Expr, object] | None = None
) -> Variant:
    """Launches of one call can share `known`, so that nothing is computed twice."""
    return tuple(map(int, evaluate([fact.expression for fact in facts], inputs, known)))
