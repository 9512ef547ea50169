"""Why `jit` traces a function again: how the call differs from the closest earlier trace."""

import numbers

from concretize.errors import Source
from fuser.diagnostics import advice
from fuser.diagnostics.events import Cause, Change, NamedValue, Place, Reuse, shortened
from fuser.events.needs import Demands, Difference, FailedBranch, FailedDemand, NewTrace, NotKept

_MAX_CHANGES = 8


def _advice(difference: Difference, old: str, new: str) -> str:
    *_, name, kind, value = difference
    if name is None:
        return ""
    if kind == "tensor":
        differs_in_type = old.partition(",")[0] != new.partition(",")[0] and " of rank " in old
        return advice.TENSOR_TYPE.format(name) if differs_in_type else ""
    if kind == "number":
        return advice.NUMBER_TYPE.format(name) if old in ("int", "float") else ""
    if isinstance(value, str):
        return advice.STRING.format(name)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return advice.CAPTURED_NUMBER.format(name) if is_number else ""


def _signature_change(difference: Difference, source: Source) -> Change:
    label, sides = difference.label, (difference.old, difference.new)
    old, new = ("absent" if side is None else shortened(side) for side in sides)
    return Change(
        subject=f"`{label}`" if difference.name or difference.new is None else label,
        old=old,
        new=new,
        source=Place.of(source),
        values=[NamedValue(name=label, old=old, new=new)],
        advice=_advice(difference, old, new),
    )


def _branch_change(branch: FailedBranch) -> Change:
    text, value, source, before, now = branch
    values = [
        NamedValue(name=name, old=repr(before[name]), new=repr(now[name]))
        for name in now
        if name in before and before[name] != now[name]
    ]
    if isinstance(value, bool):
        new = str(not value)
    else:
        new = repr(now[text]) if text in now else "another value"
    return Change(
        subject=f"`{text}`",
        old=str(value),
        new=new,
        source=Place.of(source),
        values=values,
        advice=advice.BRANCH.format(text) if values else "",
    )


def explain_trace(need: NewTrace) -> Cause:
    match mismatch := need.closest():
        case None:
            return Cause(note="first call")
        case NotKept(reason):
            return Cause(note=f"it {reason}, so its last trace was not kept")
        case FailedDemand(text):
            return Cause(note=f"the closest trace needs that {text}, and the very same one")
        case FailedBranch():
            return Cause(changes=[_branch_change(mismatch)])
    return Cause(changes=[_signature_change(x, need.source) for x in mismatch[:_MAX_CHANGES]])


def reuse_of(demands: Demands) -> Reuse:
    """The branches that it took come first, since they say the most."""
    branches = [f"`{text}` is {value}" for text, value in demands.branches]
    facts = [f"`{label}` is {shortened(fact)}" for label, fact in demands.facts.items()]
    return Reuse(clauses=branches + facts)
