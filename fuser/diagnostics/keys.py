"""Why a call needs a new plan: how its key differs from the closest earlier one."""

from collections import Counter
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from concretize.concrete.key import Field, Kind
from concretize.errors import UNKNOWN_SOURCE, Source
from concretize.graph.ir import Graph
from fuser.diagnostics import advice
from fuser.diagnostics.calls import compare
from fuser.diagnostics.conditions import ConditionWriter
from fuser.diagnostics.events import Cause, Change, NamedValue, Place
from fuser.events.needs import NewPlan
from fuser.events.records import PlanRecord

MANY_PLANS = 64
"""Every branch of one slice together makes fewer plans than this."""
_MAX_CHANGES = 8

Slot = tuple[int, Kind, int | None, int]
"""What a field decides. The last number counts an op's repeats of the same question."""


_slots = WeakKeyDictionary[PlanRecord, dict[Slot, Field]]()


def _fields(record: PlanRecord) -> dict[Slot, Field]:
    if record not in _slots:
        repeats: Counter[tuple[int, Kind, int | None]] = Counter()
        fields = {}
        for field in record.key.fields:
            question = field.node, field.kind, field.axis
            fields[*question, repeats[question]] = field
            repeats[question] += 1
        _slots[record] = fields
    return _slots[record]


def source_of(graph: Graph) -> Source:
    return graph.nodes[0].source if graph.nodes else UNKNOWN_SOURCE


def _distance(old: PlanRecord, new: PlanRecord) -> int:
    before, after = _fields(old), _fields(new)
    agreed = sum(slot in after and after[slot].outcome == x.outcome for slot, x in before.items())
    return len(before.keys() | after.keys()) - agreed + (old.device != new.device)


def _differing(old: PlanRecord, new: PlanRecord) -> list[tuple[Field | None, Field | None]]:
    """A field that only one key has is mostly a consequence of an earlier difference, so it counts
    only where the keys first part."""
    decided = _fields(old)
    pairs: list[tuple[Field | None, Field | None]] = [
        (decided[slot], field)
        for slot, field in _fields(new).items()
        if slot in decided and decided[slot].outcome != field.outcome
    ]
    parting = next(((a, b) for a, b in zip(old.key.fields, new.key.fields) if a != b), None)
    if parting and not any(field and field.node == parting[1].node for _, field in pairs):
        before, after = parting
        if before.subject == after.subject:
            return [parting, *pairs]
        return [(before, None) if before.outcome == "empty" else (None, after), *pairs]
    return pairs


def _values(
    old: PlanRecord, new: PlanRecord, before: Field | None, after: Field | None
) -> list[NamedValue]:
    if before and after and after.kind is Kind.OVERLAP:
        inputs = new.graph.inputs
        shared = [_overlapping(record, field) for record, field in ((old, before), (new, after))]
        old_names, new_names = (f"[{', '.join(inputs[n].name for n in ns)}]" for ns in shared)
        return [NamedValue(name="overlapping inputs", old=old_names, new=new_names)]
    sides = (old, before), (new, after)
    wanted = [record.key.symbols.condition(field.condition) for record, field in sides if field]
    return compare(new.graph, wanted, old.calls[0], new.calls[0])


def _overlapping(record: PlanRecord, field: Field) -> list[int]:
    symbols, (symbol,) = record.key.symbols, field.condition[0][0].poly.symbols()
    numbers, _ = symbols.definitions[symbol].attr
    return [n for bit, n in enumerate(numbers) if symbols.values[symbol] >> bit & 1]


def _advice(need: NewPlan, field: Field, outcomes: Sequence[str], names: Sequence[str]) -> str:
    template = advice.FOR_FIELD[field.kind]
    if field.kind is Kind.LAYOUT:
        names = [spec.name for spec in need.record.graph.inputs if spec.node == field.node]
    elif field.kind in (Kind.LENGTH, Kind.SIZE):
        special = [text for outcome, text in advice.FOR_OUTCOME.items() if outcome in outcomes]
        template = special[-1] if special else template
    if need.number >= MANY_PLANS and template in advice.BY_WARM_UP:
        return advice.MULTIPLYING
    return advice.about(template, *names)


def _change(
    old: PlanRecord,
    need: NewPlan,
    before: Field | None,
    after: Field | None,
    writer: ConditionWriter,
) -> Change:
    field = after or before
    assert field is not None
    outcomes = [side.outcome if side else f"not {field.outcome}" for side in (before, after)]
    values = _values(old, need.record, before, after)
    return Change(
        subject=field.subject,
        old=outcomes[0],
        new=outcomes[1],
        source=Place.of(field.source),
        values=values,
        reuse=writer.text(after.condition) if after else "",
        advice=_advice(need, field, outcomes, [value.name for value in values[:2]]),
    )


def _what_is_open(record: PlanRecord) -> str:
    subjects: dict[Source, dict[str, None]] = {}
    for field in record.key.left_open:
        subjects.setdefault(field.source, {})[f"{field.op}'s {field.subject}"] = None
    lines = [f"{', '.join(named)} ({source})" for source, named in subjects.items()]
    if len(lines) > _MAX_CHANGES:
        lines[_MAX_CHANGES:] = [f"more, on {len(lines) - _MAX_CHANGES} other lines"]
    return f"a general plan, which leaves open and computes on each call: {'; '.join(lines)}"


def explain_plan(need: NewPlan) -> Cause:
    """Of equally close keys, the most recently used is taken."""
    new, earlier = need.record, need.earlier()
    writer = ConditionWriter(new.graph, new.key.symbols)
    cause = Cause(reuse=writer.reuse(new.key.guard))
    if need.was_evicted:
        cause.note, cause.advice = "this plan was built before, and evicted", advice.EVICTED
        return cause
    if new.key.left_open:
        cause.note = _what_is_open(new)
        # Against a key that decides more, what is now open would count as changes.
        earlier = [record for record in earlier if record.key.left_open == new.key.left_open]
    if not earlier:
        cause.note = cause.note or "first call of this graph"
        return cause
    old = min(earlier, key=lambda record: _distance(record, new))
    pairs = _differing(old, new)
    cause.changes = [_change(old, need, *pair, writer) for pair in pairs[:_MAX_CHANGES]]
    if len(pairs) > _MAX_CHANGES:
        cut = f"{len(pairs)} decisions changed; these come first"
        cause.note = f"{cause.note}. {cut}" if cause.note else cut
    if old.device != new.device:
        place = Place.of(source_of(new.graph))
        moved = Change(subject="device", old=str(old.device), new=str(new.device), source=place)
        cause.changes.insert(0, moved)
    return cause
