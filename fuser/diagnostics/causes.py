"""From what a miss needs to its level and its cause."""

from fuser.diagnostics import advice
from fuser.diagnostics.events import Cause, Event, Level
from fuser.diagnostics.guards import explain_frame
from fuser.diagnostics.keys import explain_plan
from fuser.diagnostics.traces import explain_trace, reuse_of
from fuser.diagnostics.variants import explain_missing_variant
from fuser.events.needs import (
    LimitReached,
    Need,
    NewFrame,
    NewPlan,
    NewTrace,
    NewVariant,
    Outcome,
    TraceMade,
    WarmKernels,
)
from fuser.events.records import PlanRecord

_LEVELS = {
    NewFrame: Level.DYNAMO_TRACE,
    NewTrace: Level.JIT_TRACE,
    NewPlan: Level.PLAN,
    NewVariant: Level.VARIANT,
    WarmKernels: Level.VARIANT,
}


def level_of(need: Need) -> Level:
    return _LEVELS[type(need)]


def _within_reach(cause: Cause, record: PlanRecord) -> Cause:
    """Nobody can pass other arguments to a part that follows a read, or warm it up."""
    for change in cause.changes if record.follows_read else ():
        change.advice = advice.FROM_DATA
    return cause


def explain(need: Need) -> Cause:
    match need:
        case NewFrame():
            return explain_frame(need)
        case NewTrace():
            return explain_trace(need)
        case NewPlan():
            return _within_reach(explain_plan(need), need.record)
        case NewVariant():
            return _within_reach(explain_missing_variant(need), need.record)
        case WarmKernels():
            return Cause(note="built ahead of any call")


def complete(event: Event, outcome: Outcome | None) -> None:
    """Adds what is known only once the miss is over."""
    match outcome:
        case TraceMade(demands):
            event.reuse = reuse_of(demands())
        case LimitReached(setting, limit):
            event.level, event.advice = Level.RECOMPILE_LIMIT, advice.LIMIT.format(setting)
            event.note = f"Dynamo stops at {limit} traces: calls that match none now run in eager"
