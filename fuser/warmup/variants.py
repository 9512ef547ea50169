"""Finds the kernel variants that the plans of a survey can ask for."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from codegen.kernel.ir import Kernel
from codegen.plan.ir import Launch
from codegen.plan.tuning import tune
from codegen.target import Target, TargetFor, Variant
from concretize.symbolic.expr import Expr, all_of, evaluate
from fuser.service.building import Identity, Request
from fuser.service.targets import targets_on
from fuser.warmup.space import Search, SearchSpace, no_formula
from fuser.warmup.survey import Found, Reach


def _add_variants(
    known: set[Variant], facts: Sequence[Expr], reach: Reach, space: SearchSpace, why: str
) -> None:
    """Adds the values that the facts take in the reach."""
    if all(fact.op == "constant" for fact in facts):
        known.add(tuple(int(fact.attr) for fact in facts))
        return
    search = Search(space, reach.region)
    for point in itertools.chain([reach.point], search):
        known.add(tuple(map(int, evaluate(facts, point))))
        followed, here = space.hold(facts, point, why)
        for variant in known:
            search.exclude(here & all_of(map(Expr.eq, followed, variant)))


def kernels_of(
    plans: Iterable[Found],
    space: SearchSpace,
    advance: Callable[[], object],
    targets: TargetFor | None = None,
) -> dict[Identity, Request]:
    """Calls `advance` for each plan. The targets are by default those of its devices."""
    requests: dict[Identity, Request] = {}
    variants: dict[tuple[Target, Kernel], set[Variant]] = {}
    for found in plans:
        cache, why = found.plans, no_formula(found.plans.name)
        distinct: dict[tuple[Target, Kernel, tuple[Expr, ...]], Launch] = {}
        for launch, target, tuning in tune(
            found.plan, targets or targets_on(found.device, cache.autotune)
        ):
            facts = tuple(fact.expression for fact in tuning)
            distinct.setdefault((target, launch.kernel, facts), launch)
        for (target, kernel, facts), launch in distinct.items():
            known = variants.setdefault((target, kernel), set())
            for reach in found.reaches:
                _add_variants(known, reach.reader.read(facts), reach, space, why)
            for variant in sorted(known):
                requests.setdefault((target, kernel, variant), Request.of(target, launch, variant))
        advance()
    return requests
