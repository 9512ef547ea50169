"""Why a plan needs another variant of a kernel: which tuning facts differ, and for which input."""

import ast
import re
from collections.abc import Callable, Iterator

from codegen.fuse.lower import Launch
from codegen.program import Program, build_program
from codegen.target import Arguments, Target, TextFact, Variant
from concretize.symbolic.poly import ZERO, Poly
from concretize.walk.walk import concretize
from fuser.diagnostics import advice
from fuser.diagnostics.calls import Measure, compare, evaluate, measures
from fuser.diagnostics.conditions import Writer
from fuser.diagnostics.events import Cause, Change, Place, Reuse
from fuser.events.needs import NewVariant
from fuser.events.records import Call, PlanRecord, remember

_ARGUMENT = re.compile(r"\ba\d+\b")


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


FACTS: dict[str, tuple[Callable[[int], str], str]] = {
    "many short rows": (_yes_or_no, advice.VARIANT),
    "tile width": (_bucket, advice.VARIANT),
    "row length bucket": (_bucket, advice.VARIANT),
    "column length bucket": (_bucket, advice.VARIANT),
    "16-byte alignment": (_alignment, advice.ALIGNMENT),
    "64-bit indices": (_yes_or_no, advice.VARIANT),
}
"""For each tuning fact, the words for its values and its advice."""


class LaunchFacts:
    """One launch's facts, over placeholders that stand for its arguments in any call."""

    def __init__(
        self, record: PlanRecord, program: Program, launch: Launch, target: Target
    ) -> None:
        self.launch, self._record, self._symbols = launch, record, program.graph.symbols
        self._arguments: dict[str, tuple[Poly, int | None]] = {}
        """A number, and the input whose address is added to it, if any."""
        bound, pointers = launch.bound, []
        for storage, offset, element, _ in bound.pointers:
            node = program.graph.nodes[storage]
            base = node.attrs[0] if node.op == "input" else None
            pointers.append(self._placeholder(offset * element.dtype.itemsize, base))
        sizes, scalars = (tuple(map(self._placeholder, p)) for p in (bound.sizes, bound.scalars))
        self.facts = target.facts(bound.kernel, Arguments(tuple(pointers), sizes, scalars))

    def _placeholder(self, poly: Poly, base: int | None = None) -> str:
        if base is None and poly.constant is not None:
            return f"({poly.constant})"
        names = {argument: name for name, argument in self._arguments.items()}
        name = names.get((poly, base), f"a{len(names)}")
        self._arguments[name] = poly, base
        return name

    def variant(self, call: Call) -> Variant:
        values = evaluate(self._symbols, [poly for poly, _ in self._arguments.values()], call)
        scope = {
            name: value + (0 if base is None else call[base].misalignment)
            for (name, (_, base)), value in zip(self._arguments.items(), values)
        }
        return tuple(int(eval(fact.expression, {}, scope)) for fact in self.facts)

    def measures(self, expression: str) -> list[Measure]:
        used = [self._arguments[name] for name in _ARGUMENT.findall(expression)]
        addresses = [Measure(base, "address") for _, base in used if base is not None]
        return measures(self._symbols, [poly for poly, _ in used]) + addresses

    def in_users_names(self, expression: str, writer: Writer) -> str:
        def name(found: re.Match[str]) -> str:
            poly, base = self._arguments[found[0]]
            if base is None:
                return writer.atom(poly)
            address = f"{self._record.graph.inputs[base].name}.data_ptr()"
            return address if poly == ZERO else f"({address} + {writer.atom(poly)})"

        return _ARGUMENT.sub(name, expression)


def _conjuncts(test: ast.expr) -> list[ast.expr]:
    is_and = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
    return test.values if is_and else [test]  # type: ignore[attr-defined]


def _upper_bound(test: ast.expr) -> tuple[str, int] | None:
    """For `left <= n` or `left < n + 1`, the text of `left`, and `n`."""
    match test:
        case ast.Compare(left, [ast.Lt() | ast.LtE() as op], [ast.Constant(int(limit))]):
            return ast.unparse(left), limit - isinstance(op, ast.Lt)
    return None


def _none_of(tests: list[ast.expr]) -> Iterator[str]:
    """Failing the largest of a ladder of limits implies failing the others, so only it is said."""
    exceeded: dict[str, int] = {}
    for left, limit in filter(None, map(_upper_bound, tests)):
        exceeded[left] = max(limit, exceeded.get(left, limit))
    yield from (f"{left} > {limit}" for left, limit in exceeded.items())
    for test in tests:
        bounds = filter(None, map(_upper_bound, _conjuncts(test)))
        if not any(left in exceeded and limit <= exceeded[left] for left, limit in bounds):
            yield f"not ({ast.unparse(test)})"


def _all_of(test: ast.expr) -> Iterator[str]:
    for part in _conjuncts(test):
        is_simple = isinstance(part, ast.Compare | ast.UnaryOp)
        yield ast.unparse(part) if is_simple else f"({ast.unparse(part)})"


def when(fact: TextFact, value: int) -> list[str]:
    """Clauses that all hold exactly when the fact has this value."""
    tree, ways = ast.parse(fact.expression, mode="eval").body, []
    failed: list[ast.expr] = []
    if isinstance(tree, ast.BoolOp | ast.Compare):
        return list(_all_of(tree) if value else _none_of([tree]))
    try:
        while isinstance(tree, ast.IfExp):
            if ast.literal_eval(tree.body) == value:
                ways.append([*_none_of(failed), *_all_of(tree.test)])
            failed, tree = [*failed, tree.test], tree.orelse
        if ast.literal_eval(tree) == value:
            ways.append(list(_none_of(failed)))
    except ValueError:  # its values are computed, not listed
        ways = []
    return ways[0] if len(ways) == 1 else [f"({fact.expression}) == {value}"]


def explain_variant(record: PlanRecord, facts: LaunchFacts, call: Call) -> Cause:
    new = facts.variant(call)
    earlier = [(facts.variant(old_call), old_call) for old_call in reversed(record.calls)]
    old, old_call = min(earlier, key=lambda pair: sum(a != b for a, b in zip(pair[0], new)))
    writer = Writer(record.graph, record.key.symbols)
    clauses, changes = writer.reuse(record.key.guard).clauses, []
    for fact, before, after in zip(facts.facts, old, new):
        own = [facts.in_users_names(clause, writer) for clause in when(fact, after)]
        clauses += own
        if before != after:
            words, template = FACTS.get(fact.name, (str, advice.VARIANT))
            values = compare(record.graph, facts.measures(fact.expression), old_call, call)
            change = Change(
                subject=f"{fact.name} of {facts.launch.about.name}",
                old=words(before),
                new=words(after),
                source=Place.of(facts.launch.source),
                values=values,
                reuse=" and ".join(own),
                advice=template.format(values[0].name),
            )
            changes.append(change)
    note = "" if changes else f"the general {facts.launch.about.name} has stood in for this variant"
    reuse = Reuse(clauses=list(dict.fromkeys(clauses)), where=writer.where)
    return Cause(changes=changes, note=note, reuse=reuse)


def explain_missing_variant(need: NewVariant) -> Cause:
    # Lowering again, when someone asks, is better than keeping every plan's program.
    record, call = need.record, remember(need.inputs)
    program = build_program(concretize(record.graph, need.inputs).graph)
    launches = (launch for launch in program.launches if launch.bound.kernel == need.kernel)
    candidates = [LaunchFacts(record, program, launch, need.target) for launch in launches]
    facts = min(candidates, key=lambda facts: facts.variant(call) != need.variant)
    return explain_variant(record, facts, call)
