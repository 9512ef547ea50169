"""`warm_up`. The solver is imported only when it is called."""

from dataclasses import dataclass

MAX_PLANS = 512


@dataclass(frozen=True)
class Warmed:
    """What the ranges reach, whether or not it had been built before."""

    plans: int
    kernels: int
    """Counting each variant."""


def warm_up(
    subject: object, /, *args: object, max_plans: int = MAX_PLANS, **kwargs: object
) -> Warmed:
    """Compiles all that `subject` needs for any call in these ranges, and never evicts it.

    `subject` is a `FusionDefinition`, a `jit` function, a loaded program or the result of
    `torch.compile`. The other arguments are those of a call, with a `Range` for each number that
    varies and a `TensorSpec` for each such tensor. Calls in range that would raise are passed over.
    If the ranges reach more than `max_plans` plans, it raises before compiling, and names the
    inputs that multiply them.
    """
    from fuser.warmup.steps import warm

    return Warmed(*warm(subject, args, kwargs, max_plans))
