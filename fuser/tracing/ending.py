"""The end of a trace: its outputs and writes, and the statements that run its fusion."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from concretize.symbolic.expr import Expr
from concretize.symbolic.overlap import overlaps_itself, shared_storages
from fuser.builder.values import GraphValue, Tensor
from fuser.service.parts import PartedPlans, plans_for
from fuser.torch_private import modes
from fuser.tracing.differentiated import Differentiated
from fuser.tracing.effects import unmade
from fuser.tracing.entry import Entry
from fuser.tracing.forms import Form, form_of
from fuser.tracing.gradients import differentiate
from fuser.tracing.hazards import write_shows
from fuser.tracing.lasting import is_new_leaf
from fuser.tracing.numbers import SYMBOLIC, number, numpy_type
from fuser.tracing.places import Family, Place
from fuser.tracing.state import Link, State
from fuser.tracing.structure import result_code
from fuser.tracing.subject import Subject
from fuser.tracing.tensor import Traced
from fuser.tracing.tracer import Tracer

_ALWAYS_EAGER = "it uses streams, views or gradients in a way that a fusion cannot follow"
_SOMETIMES_EAGER = "it writes memory that its inputs share in this call"
_NO_FORM = Form("other", "a NumPy scalar, or a view that a tensor picks")


@dataclass(frozen=True, eq=False)
class Outline:
    """What warm-up and export need to know of a trace."""

    guards: tuple[Expr, ...]
    origins: tuple[str | Expr, ...]
    """For each input of the fusion, the variable of its link, or what computes it."""
    device: torch.device
    gradients: Differentiated | None
    result: Form
    """A leaf is an "output" of the fusion, by position, or a link that was "given", by variable."""
    assigned: tuple[tuple[str, Link], ...]
    """The name of what each call assigns, and what holds that."""
    eager_because: str | None
    """Why every call runs eagerly."""
    written: tuple[str, ...]
    hazards: tuple[tuple[str, int], ...]
    """Variables, each with how many of the first in this list are written before its last use."""


class Ending:
    """Adds a trace's outputs and writes, and gives the statements that run it."""

    def __init__(self, subject: Subject, state: State, tracer: Tracer, result: object) -> None:
        self._subject, self._tracer, ops = subject, tracer, tracer.ops
        self._constant, self._has_hooks = state.constant, "register_hook" in state.names
        self._is_eager = state.orders_work or tracer.touches_lasting
        """Whether no fusion can do what the function does, so that every call runs eagerly."""
        self._effects = state.effects
        self._links = {traced.place: link for link, traced in tracer.inputs.items()}
        self._written: list[Link] = []
        self._returned: dict[int, tuple[int, Any]] = {}
        self._leaf_forms: dict[int, Form] = {}
        ops.recorder.source = subject.source
        self._result = result_code(result, self._leaf, state, subject.source)
        self._form = form_of(result, partial(self._leaf_form, state))
        items = [item for _, item in self._returned.values()]
        self.result_count = len(items)
        for item in items:  # so that every doubt that matters is settled first
            tracer.value(item)
            if isinstance(item, Traced) and item.place.family.origin and item.place.family.clock:
                tracer.memory.settle(item.place.family)
        self._hazards = tracer.memory.hazards.copy()
        self._copies: dict[Link, int] = {}
        places = [item.place for item in items if isinstance(item, Traced)]
        self._is_eager |= self._shares_a_pick(places) or self._needs_complex_memory(places)
        writes, viewed = {}, {place.lineage()[-1] for place in places}
        for link, traced in tracer.inputs.items():
            family = traced.place.family
            before = family.given
            if (
                before is not None
                and family.clock
                and (after := tracer.value(traced)) is not before
            ):
                self._written.append(link)
                if traced.grad_fn is tracer.histories[link]:
                    writes[before] = after
                else:  # autograd must see this write
                    self._copies[link] = len(items)
                    self._is_eager |= traced.place in viewed
                    items.append(traced)
        outputs = [self._output(item) for item in items]
        for link, position in self._copies.items():
            outputs[position] = ops.set(tracer.value(tracer.inputs[link]))
        self._is_eager |= tracer.autograd and tracer.memory.writes_across_picks
        self._run = None
        self._gradients: Differentiated | None = None
        # An optimizer's step takes tensors that require a gradient, and gives none.
        self._only_updates = bool(tracer.leaves and writes) and not any(
            isinstance(item, Traced) and item.requires_grad for item in items
        )
        if tracer.leaves and not self._only_updates:
            forward_writes = tracer.writes_to_inputs()
            program = self._gradients = differentiate(tracer, state, items, outputs, writes)
            self.plans, self._run = program.forward, program.run
            self._is_eager |= tracer.lacks_derivative or tracer.writes_to_inputs() > forward_writes
            # The backward pass may read any input, and does so after every write.
            for traced in tracer.inputs.values() if writes else ():
                assert traced.place.family.input is not None
                self._hazards.use(traced.place.family.input)
        else:
            tracer.generators.finish(state)
            for output in outputs:
                tracer.recorder.output(output)
            for before, after in writes.items():
                tracer.recorder.write(before, after)
            graph = tracer.recorder.finish()
            self.plans = plans_for(graph, tracer.name, default_device=tracer.device)

    def _shares_a_pick(self, places: list[Place]) -> bool:
        """Whether the caller could tell that a fusion gives `x[t]` as a copy."""
        for place in places:
            if _may_be_picked(place):
                self._tracer.memory.settle(place.family)
        lineages = [place.lineage() for place in places]
        sharers = Counter(lineage[-1] for lineage in lineages)
        return any(
            (sharers[root] > 1 or root is root.family.origin) and any(x.picked for x in views)
            for *views, root in lineages
        )

    def _needs_complex_memory(self, places: list[Place]) -> bool:
        """A fusion holds each complex tensor, and each view of one, as a contiguous copy."""
        memory, sharers = self._tracer.memory, Counter(place.family for place in places)
        views = (p for p in places if p.family.has_complex_views and p is not p.family.origin)
        if any(p.family.input is not None or sharers[p.family] > 1 for p in views):
            return True
        tensors = (node for node in self._tracer.recorder.nodes if memory.asked_for_layouts)
        return memory.skipped_a_write or any(node.dtype.is_complex for node in tensors)

    def _link_of(self, place: Place) -> Link | None:
        if len(self._links) < len(self._tracer.inputs):  # a tensor that was only returned
            link, traced = next(reversed(self._tracer.inputs.items()))
            self._links[traced.place] = link
        return self._links.get(place)

    def _leaf(self, item: object) -> str | None:
        tracer = self._tracer
        if not isinstance(item, (torch.Tensor, *SYMBOLIC)):
            return None
        identity, item = id(item), tracer.lifted(item)
        link = self._link_of(item.place) if isinstance(item, Traced) else None
        if link is None and isinstance(item, Traced):
            self._is_eager |= is_new_leaf(item)
        if link is None and (view := self._real_view(item)):
            return view
        if link is None or not tracer.autograd:  # `definition` should still give it
            position, _ = self._returned.setdefault(id(item), (len(self._returned), item))
        if link is not None:
            self._leaf_forms[identity] = Form("given", link.variable)
            return link.variable
        kind, code = numpy_type(item), f"outputs[{position}]"
        self._leaf_forms[identity] = _NO_FORM if kind else Form("output", position)
        return f"{self._constant(kind)}({code})" if kind else code

    def _leaf_form(self, state: State, item: object) -> Form | None:
        if isinstance(item, (torch.Tensor, *SYMBOLIC)):
            return self._leaf_forms.get(id(item), _NO_FORM)
        link = state.link_of(item)
        return Form("other", f"`{link.name}`") if link and not link.is_argument else None

    def _real_view(self, item: object) -> str | None:
        """Code that takes it from the real input: where that is written, so that autograd knows
        it for a view of that, and where a fusion would give a copy."""
        tracer = self._tracer
        if not isinstance(item, Traced) or self._has_hooks:
            return None
        family = item.place.family
        if not (family.origin and ((tracer.leaves and family.clock) or _may_be_picked(item.place))):
            return None
        tracer.memory.settle(family)
        *views, root = item.place.lineage()
        calls = [view.call for view in reversed(views) if view.call]
        if root is not family.origin or len(calls) < len(views) or not views:
            return None
        if item.requires_grad and any(call.op is torch.ops.aten.detach.default for call in calls):
            return None  # it has been given a gradient of its own
        code = self._links[root].variable
        for op, operands, options, part in calls:
            listed = [code, *map(self._operand, operands), f"**{self._constant(options)}"]
            code = f"{self._constant(op)}({', '.join(listed)}){'' if part is None else [part]}"
        return code

    def _operand(self, operand: object) -> str:
        tracer, given = self._tracer, operand
        if isinstance(operand, list | tuple):
            return f"[{', '.join(map(self._operand, operand))}]"
        if isinstance(operand, Tensor):  # a copy, since the index may be written later
            device = tracer.calls.of(operand)
            assert isinstance(device, torch.device), "only attention's seeds are on none"
            given = tracer.wrap(Place(tracer.ops.set(operand), Family()), device)
        elif isinstance(operand, GraphValue):
            given = number(tracer.sizes.of(operand))
        return self._leaf(given) or self._constant(given)

    def _output(self, item: object) -> GraphValue:
        if isinstance(item, Traced):
            value, recorder = self._tracer.memory.as_output(item.place), self._tracer.recorder
            if value.position not in self._tracer.unwritten:
                return value
            is_read = any(value.position in n.args and n.op != "size" for n in recorder.nodes)
            return value if is_read else recorder.tensor("blank", [value])
        scalar: GraphValue = self._tracer.recorder.value(self._tracer.value(item))
        return scalar

    def _input_code(self, entry: Entry, links: dict[int | None, Link], node: int) -> str:
        tracer = self._tracer
        if node not in links:
            return entry.term(tracer.sizes.computed[node])
        return links[node].variable

    def _check_current_gpu(self, entry: Entry) -> None:
        """What "cuda" means. Torch resolves it before a trace can see that it was used."""
        devices = {self._tracer.device, *(node.device for node in self._tracer.recorder.nodes)}
        if (
            any(getattr(d, "type", None) == "cuda" for d in devices)
            and torch.cuda.device_count() > 1
        ):
            index, read = torch.cuda.current_device(), entry.constant(torch.cuda.current_device)
            entry.check(f"{read}() == {index}", f"the current device is cuda:{index}")

    def _check_grad_mode(self, entry: Entry) -> None:
        """Such a function may give gradients under `no_grad`, but not in inference mode."""
        mode, read = torch.is_inference_mode_enabled(), torch.is_inference_mode_enabled
        entry.check(f"{entry.constant(read)}() is {mode}", f"inference mode is {mode}")
        for link in self._tracer.inputs:
            flag = link.value.requires_grad
            entry.check(
                f"{link.variable}.requires_grad is {flag}", f"`{link.name}.requires_grad` is {flag}"
            )

    def statements(self, entry: Entry) -> list[str]:
        tracer = self._tracer
        links = {traced.place.family.input: link for link, traced in tracer.inputs.items()}
        nodes = [spec.node for spec in tracer.recorder.graph.inputs]
        passed = [node for node in nodes if node in links or node in tracer.sizes.computed]
        inputs = "(" + "".join(f"{self._input_code(entry, links, n)}, " for n in passed) + ")"
        computed = tracer.sizes.computed
        origins = tuple(links[n].variable if n in links else computed[n].expression for n in passed)
        guards = tuple(guard.test for guard in tracer.terms.guards.values())
        self.outline = Outline(
            guards,
            origins,
            tracer.device,
            self._gradients,
            self._form,
            tuple((effect.name, effect.holder) for effect in self._effects),
            _ALWAYS_EAGER if self._is_eager else None,
            tuple(link.variable for link in self._written),
            tuple((links[node].variable, n) for node, n in self._hazards.involved().items()),
        )
        self._check_current_gpu(entry)
        if tracer.enables_grad:
            self._check_grad_mode(entry)
        tests, is_whole = self._eager_tests(entry, links), not isinstance(self.plans, PartedPlans)
        if self._run or self._is_eager or not is_whole:
            entry.check_tensors_now()
        elif tests:  # which a plan's own guard may spare the call
            attempt = f"outputs = {entry.constant(self.plans)}.recent_apart({inputs})"
            run = [*self._in_modes(entry, [attempt]), "if type(outputs) is not list:"]
            rest = [*entry.late_checks(), *self._unless_eager(entry, tests, inputs)]
            return [*run, *(f"    {line}" for line in rest), f"return {self._result}"]
        return [*self._unless_eager(entry, tests, inputs), f"return {self._result}"]

    def _unless_eager(self, entry: Entry, tests: list[str], inputs: str) -> list[str]:
        if self._run:
            run = [f"outputs = {entry.constant(self._run)}({inputs})"]
        else:
            run = entry.run_plans(self.plans, inputs)
        run = self._in_modes(entry, run)
        if tests:
            reason = entry.constant(_ALWAYS_EAGER if self._is_eager else _SOMETIMES_EAGER)
            eager = f"{entry.constant(self._subject.call_eagerly)}({reason}, {entry.parameters})"
            run.insert(0, f"if {' or '.join(tests)}: return {eager}")
        return run

    def _in_modes(self, entry: Entry, run: list[str]) -> list[str]:
        if modes.autocast_active():  # its casts are in the graph already
            run = ["with without_autocast():", *(f"    {line}" for line in run)]
        run += [f"{link.variable}.copy_(outputs[{n}])" for link, n in self._copies.items()]
        if self._only_updates or (self._run and not torch.is_grad_enabled()):
            mode = entry.constant(torch.no_grad if self._only_updates else torch.enable_grad)
            run = [f"with {mode}():", *(f"    {line}" for line in run)]
        if self._effects:
            note = entry.constant(unmade(self._effects[0].name))
            handler = ["except Exception as error:", f"    error.add_note({note})", "    raise"]
            run = ["try:", *(f"    {line}" for line in run), *handler]
        return run

    def _eager_tests(self, entry: Entry, links: dict[int | None, Link]) -> list[str]:
        """Each holds for calls that the fusion cannot serve."""
        if self._is_eager:
            return ["True"]
        repeats, inputs = entry.constant(overlaps_itself), self._tracer.inputs
        tests = [
            f"not {v}.is_contiguous() and {repeats}({v}.shape, {v}.stride())"
            for v in (link.variable for link in self._written)
        ]
        if self._hazards.uses:
            involved = self._hazards.involved()
            shows = write_shows(list(involved.values()))
            tensors = "".join(f"{links[node].variable}, " for node in involved)
            tests.append(f"{entry.constant(shows)}(({tensors}))")
        if self._copies and len(inputs) > 1:
            written = "".join(f"{link.variable}, " for link in self._copies)
            others = "".join(f"{x.variable}, " for x in inputs if x not in self._copies)
            tests.append(f"{entry.constant(_share_storage)}(({written}), ({others}))")
        return tests


def _may_be_picked(place: Place) -> bool:
    while not place.picked and place.source:
        place = place.source[0]
    return place.picked


def _share_storage(written: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    """To autograd, a write changes every view of the same base, even one that it does not touch."""
    return any(group[0] < len(written) for group in shared_storages([*written, *others]))
