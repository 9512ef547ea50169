"""Why a plan needs another variant of a kernel: which tuning facts differ, and for which input."""

from collections.abc import Callable, Iterator, Sequence

from codegen.plan.ir import Launch
from codegen.plan.tuning import tune, variant_of
from codegen.target import Fact
from concretize.symbolic.expr import TRUE, Expr
from fuser.diagnostics import advice
from fuser.diagnostics.calls import compare
from fuser.diagnostics.conditions import ConditionWriter
from fuser.diagnostics.events import Cause, Change, Place, Reuse
from fuser.events.needs import NewVariant
from fuser.events.records import Call, PlanRecord, remember


def _yes_or_no(value: int) -> str:
    return "yes" if value else "no"


def _alignment(level: int) -> str:
    return "unaligned" if not level else "aligned" if level == 1 else f"aligned at level {level}"


def _bucket(label: int) -> str:
    from codegen.triton import schedule

    names = {
        schedule.FLAT: "flat",
        schedule.LOOPED: "looped",
        schedule.SPLIT: "split",
        schedule.NARROW_LOOPED: "narrow, looped",
        schedule.NARROW_SPLIT: "narrow, split",
        schedule.SECTORS: "few columns, looped",
        schedule.BATCHED: "batched, looped",
        schedule.BATCHED_SECTORS: "batched, few columns, looped",
        schedule.BATCHED_SPLIT: "batched, split",
        schedule.PEELED: "peeled",
        schedule.PEELED_SPLIT: "peeled, split",
    }
    return names.get(label, str(label))


def _product_shape(label: int) -> str:
    from codegen.triton.dots.family import ProductShape

    return ProductShape(label).name.lower().replace("_", " ")


def _row_count(label: int) -> str:
    from codegen.cpu.products.blocks import Rows

    return Rows(label).name.lower()


def _short_axes(count: int) -> str:
    return ("no", "yes", "yes, in small matrices")[count]


def _head_width(limit: int) -> str:
    return f"up to {limit}" if limit else "any"


FACTS: dict[str, tuple[Callable[[int], str], str]] = {
    "many short rows": (_short_axes, advice.VARIANT),
    "columns swept apart": (_yes_or_no, advice.VARIANT),
    "tile width": (_bucket, advice.VARIANT),
    "row length bucket": (_bucket, advice.VARIANT),
    "column length bucket": (_bucket, advice.VARIANT),
    "16-byte alignment": (_alignment, advice.ALIGNMENT),
    "64-bit indices": (_yes_or_no, advice.VARIANT),
    "row count bucket": (_row_count, advice.VARIANT),
    "few columns": (_yes_or_no, advice.VARIANT),
    "few queries": (_yes_or_no, advice.VARIANT),
    "product shape": (_product_shape, advice.VARIANT),
    "head width": (_head_width, advice.VARIANT),
}
"""For each tuning fact that the inputs decide, the words for its values and its advice."""


def _conjuncts(test: Expr) -> list[Expr]:
    found, pending = [], [test]
    while pending:
        part = pending.pop()
        if part.op == "logical_and":
            pending += reversed(part.args)
        elif part is not TRUE:
            found.append(part)
    return found


def _upper_bound(test: Expr) -> tuple[Expr, int] | None:
    """For `left <= n` or `left < n + 1`, that is `left` and `n`."""
    if test.op in ("lt", "le") and (limit := test.args[1].integer) is not None:
        return test.args[0], limit - (test.op == "lt")
    return None


def _none_of(tests: list[Expr]) -> Iterator[Expr]:
    """Failing the largest of a ladder of limits implies failing the others, so only it is said."""
    exceeded: dict[Expr, int] = {}
    for left, limit in filter(None, map(_upper_bound, tests)):
        exceeded[left] = max(limit, exceeded.get(left, limit))
    yield from (left > limit for left, limit in exceeded.items())
    for test in tests:
        bounds = filter(None, map(_upper_bound, _conjuncts(test)))
        if not any(left in exceeded and limit <= exceeded[left] for left, limit in bounds):
            yield ~test


def _when(fact: Expr, value: int) -> list[Expr]:
    """Clauses that all hold exactly when the fact has this value."""
    if fact.op == "constant":
        return []
    if fact.is_test:
        return _conjuncts(fact) if value else list(_none_of([fact]))
    tests, labels, rest = [], [], fact
    while rest.op == "where":
        test, label, rest = rest.args
        tests.append(test)
        labels.append(label.integer)
    tests.append(TRUE)
    labels.append(rest.integer)
    if None in labels or labels.count(value) != 1:  # computed, or reached in several ways
        return [fact.eq(value)]
    rung = labels.index(value)
    return [*_none_of(tests[:rung]), *_conjuncts(tests[rung])]


def explain_variant(record: PlanRecord, launch: Launch, facts: Sequence[Fact], call: Call) -> Cause:
    new = variant_of(facts, call)
    earlier = [(variant_of(facts, old_call), old_call) for old_call in reversed(record.calls)]
    old, old_call = min(earlier, key=lambda pair: sum(a != b for a, b in zip(pair[0], new)))
    writer = ConditionWriter(record.graph, record.key.symbols)
    clauses, changes = writer.reuse(record.key.guard).clauses, []
    for fact, before, after in zip(facts, old, new):
        own = [writer.expression(clause) for clause in _when(fact.expression, after)]
        clauses += own
        if before != after:
            words, template = FACTS.get(fact.name, (str, advice.VARIANT))
            values = compare(record.graph, [fact.expression], old_call, call)
            change = Change(
                subject=f"{fact.name} of {launch.about.name}",
                old=words(before),
                new=words(after),
                source=Place.of(launch.source),
                values=values,
                reuse=" and ".join(own),
                advice=advice.about(template, values[0].name),
            )
            changes.append(change)
    reuse = Reuse(clauses=list(dict.fromkeys(clauses)), where=writer.where)
    if changes:
        return Cause(changes=changes, reuse=reuse)
    # Earlier calls are remembered by their inputs, so a setting cannot be compared.
    if any(fact.expression.op == "tf32" for fact in facts):
        note = f"{launch.about.name} has not been compiled for this setting of TF32"
        return Cause(note=note, advice=advice.TF32, reuse=reuse)
    return Cause(note=f"the general {launch.about.name} has stood in for this variant", reuse=reuse)


def explain_missing_variant(need: NewVariant) -> Cause:
    record, call = need.record, remember(need.inputs)
    launches = tuple(launch for launch in record.plan.launches if launch.kernel == need.kernel)
    tuned = tune(record.plan._replace(steps=launches), lambda device: need.target)
    launch, _, facts = min(tuned, key=lambda one: variant_of(one.facts, call) != need.variant)
    return explain_variant(record, launch, facts, call)
