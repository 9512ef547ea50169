"""`fd.explain`: what a call would do, found without compiling or changing any cache."""

from collections import Counter
from collections.abc import Sequence

import torch
from pydantic import Field

from codegen.fuse.lower import LoweredSegment
from codegen.fuse.lowered import Lowered
from codegen.plan.tuning import tune
from concretize.concrete.concretization import Concretization
from concretize.concrete.ir import Node
from concretize.concrete.printing import node_lines
from concretize.errors import Source
from concretize.walk.inputs import plain_inputs
from fuser.diagnostics.conditions import ConditionWriter
from fuser.diagnostics.events import Cause, Graphs, Model, Place, counted, printable
from fuser.diagnostics.keys import explain_plan
from fuser.diagnostics.pictures import aten_name, picture, step_name
from fuser.diagnostics.variants import explain_variant
from fuser.service.building import requests_for
from fuser.service.parts import Plans
from fuser.service.plans import PlanCache, standing_for
from fuser.service.products import Choices, ProductChoice, ProductRule, choose_product, plan_for
from fuser.service.service import SERVICE
from fuser.service.targets import targets_on

_NO_OPS = ("input", "scalar", "result")
_ATTENTION = ("aten.scaled_dot_product_", "aten._scaled_dot_product_")


class Item(Model):
    source: Place
    text: str


class Explanation(Model):
    function: str
    hit: bool
    """Whether the call would run at once."""
    kernels_needed: int
    """Those that are not in memory, and would be compiled or loaded from disk."""
    cause: Cause
    """Why it would miss, and the condition under which its plan is reused."""
    branches: list[Item]
    rewrites: list[Item]
    segments: list[Item]
    refusals: list[Item]
    aten: list[Item]
    products: list[Item] = Field(default_factory=list)
    """For each matmul and attention, whether it is generated or a library call, and why."""
    graphs: Graphs

    def __str__(self) -> str:
        missing = f"would miss, and needs {counted(self.kernels_needed, 'new kernel')}"
        lines = [f"{self.function}: this call {'would hit' if self.hit else missing}"]
        lines += [f"  {line}" for line in self.cause.lines()]
        sections = {
            "branches": self.branches,
            "rewrites": self.rewrites,
            "segments": self.segments,
            "fusions refused": self.refusals,
            "left to ATen": self.aten,
        }
        sections |= {"matrix products": self.products} if self.products else {}
        for title, items in sections.items():
            lines.append(f"{title}:" if items else f"{title}: none")
            previous = None
            for item in items:
                lines += [f"  {item.source}"] if item.source != previous else []
                lines.append(f"    {item.text}")
                previous = item.source
        return printable("\n".join([*lines, str(self.graphs)]))

    __repr__ = __str__


def _item(source: Source, text: str) -> Item:
    return Item(source=Place.of(source), text=text)


def _branches(call: Concretization) -> list[Item]:
    writer, names = (
        ConditionWriter(call.dynamic, call.key.symbols),
        {s.node: s.name for s in call.dynamic.inputs},
    )
    return [
        _item(
            field.source,
            f"{names.get(field.node, field.op)}, {field.subject}: {field.outcome}"
            f"   ({writer.text(field.condition)})",
        )
        for field in call.key.fields
    ]


def _rewrites(call: Concretization) -> list[Item]:
    """A concrete node knows its line and not its origin, so the ops of each line are compared."""
    before: dict[Source, Counter[str]] = {}
    after: dict[Source, Counter[str]] = {}
    for node in call.dynamic.nodes:
        if node.op not in _NO_OPS and (node.rank is not None or node.op == "call"):
            before.setdefault(node.source, Counter())[node.op] += 1
    for made in call.graph.nodes:
        if made.op not in _NO_OPS:
            after.setdefault(made.source, Counter())[made.op] += 1
    items = []
    for source, old in before.items():
        new = after.get(source, Counter())
        if gone := ", ".join(old - new):
            items.append(_item(source, f"{gone} -> {', '.join(new - old) or 'removed'}"))
    return items


def _segments(lowered: Lowered) -> list[Item]:
    nodes, items = lowered.graph.nodes, []
    for number, step in enumerate(lowered.steps, 1):
        if isinstance(step, LoweredSegment):
            ops = dict.fromkeys(nodes[p].op for p in step.covered if nodes[p].op not in _NO_OPS)
            items.append(
                _item(step.source, f"{number}. {step_name(lowered, step)}: {', '.join(ops)}")
            )
    return items


def _library_attention(query: Node, own: torch.device) -> ProductChoice:
    """Tracing has made this choice, so it is no longer a matmul."""
    device = query.device if isinstance(query.device, torch.device) else own
    choice = choose_product(query.dtype, device)
    reason = "it has dropout, a gradient or operands that only the library takes"
    return ProductChoice(False, reason) if choice.generated else choice


def _products(call: Concretization, made: Choices, device: torch.device) -> list[Item]:
    nodes, choices = call.graph.nodes, list(made.values())
    choices += [
        (node.source, _library_attention(nodes[node.args[0]], device))
        for node in nodes
        if node.op == "call" and str(node.attrs.call).startswith(_ATTENTION)
    ]
    return [
        _item(source, f"{'a kernel' if generated else 'a library call'}: {reason}")
        for source, (generated, reason) in dict.fromkeys(choices)
    ]


def _refusals(lowered: Lowered, input_names: Sequence[str]) -> list[Item]:
    nodes, names = lowered.graph.nodes, node_lines(lowered.graph, input_names)[1]
    found = [
        (stage, f"is not in step {step + 1}, {step_name(lowered, lowered.steps[step])}: {reason}")
        for stage, step, reason in lowered.refusals
    ]
    outputs = {output.root for output in lowered.graph.outputs}
    found += [
        (stage, f"goes through memory: {lowered.memory.stages[stage]}")
        for launch in lowered.launches
        for stage in launch.stored
        if stage not in outputs
    ]
    return [_item(nodes[p].source, f"{names[p]} ({nodes[p].op}) {why}") for p, why in sorted(found)]


def explain(plans: Plans, inputs: Sequence[object]) -> Explanation:
    graph, inputs = plans.graph, plain_inputs(plans.graph, inputs)
    call = plans.concretize(inputs)
    assert isinstance(plans, PlanCache), "a graph that has parts has no one key"
    device = plans.device_of(call, call.device and standing_for(call.device))
    record = plans.record_of(call, inputs, device)
    plan = plans.find(record)
    made = plan.products if plan else None
    record.plan, lowered, products = plan_for(call, ProductRule(device), plans.owns_inputs, made)
    tuned = tune(record.plan, targets_on(record.device, plans.autotune))
    requests = requests_for(tuned, inputs)
    with SERVICE.lock:
        kernels = SERVICE.kernels
        needed = {request.identity for request in requests if not kernels.holds(request)}
        cause = explain_plan(plans.need_of(record))
        lacking = [
            launch
            for launch, request in zip(tuned, requests)
            if plan and request.variant not in plan.variants[request.target, request.kernel]
            if not kernels.pinned(request)
        ]
    hit = plan is not None and not lacking
    if hit:
        cause = Cause(reuse=cause.reuse)
    elif plan:
        cause = explain_variant(plan.record, lacking[0].launch, lacking[0].facts, record.calls[0])
    library = [step for step in lowered.steps if isinstance(step, int)]
    return Explanation(
        function=plans.name,
        hit=hit,
        kernels_needed=0 if hit else len(needed),
        cause=cause,
        branches=_branches(call),
        rewrites=_rewrites(call),
        segments=_segments(lowered),
        refusals=_refusals(lowered, [spec.name for spec in graph.inputs]),
        aten=[
            _item(node.source, name)
            for node in (lowered.graph.nodes[step] for step in library)
            if (name := aten_name(node))
        ],
        products=_products(call, products, device),
        graphs=picture(graph, lowered, limit=None),
    )
