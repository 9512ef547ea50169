"""The second half of a host function: allocate, launch, call libraries, free, return."""

from collections.abc import Sequence
from typing import Any

import torch

from codegen.fuse.lower import Launch
from codegen.host.integers import Integers, as_tuple, input_name, input_pointer
from codegen.host.placement import Placement
from codegen.host.runtime import HUGE_BUFFER, allocator, constant_name
from codegen.kernel.ir import Kernel
from codegen.program import Program
from codegen.target import Arguments, Target
from concretize.concrete.ir import Node, Output
from concretize.concrete.layout import same_layout
from concretize.graph.ir import OPAQUE
from concretize.symbolic.poly import ONE, ZERO

_RESULT_FACTS = ("shape", "stride()", "dtype", "device", "data_ptr() % 16")


class StepWriter:
    """Integers go to `integers.lines`, which run before any of the `lines` here."""

    def __init__(self, program: Program, placement: Placement, integers: Integers) -> None:
        self.program, self.placement, self.integers = program, placement, integers
        self.nodes, self.locations = program.graph.nodes, program.memory.locations
        self.symbols = program.graph.symbols
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self.variants: dict[tuple[tuple[Target, Kernel], str], str] = {}
        """The name of the loaded kernel, for each kernel and text of its facts."""
        self.titles: dict[str, str] = {}
        """What the profiler calls each loaded kernel."""
        self.gpus = placement.gpus(program)
        """The first must be current when `lines` start."""
        self.prologue: list[str] = []
        """The lines that come before these."""
        self._current = self.gpus[0] if self.gpus else None
        self._prepared: torch.device | None = None
        """The device whose target's prologue ran last."""
        self._results: dict[int, list[int]] = {}
        for position, node in enumerate(self.nodes):
            if node.op == "result":
                self._results.setdefault(node.args[0], []).append(position)

    def _constant(self, hint: str, value: Any) -> str:
        name = f"{hint}{len(self.constants)}"
        self.constants[name] = value
        return name

    def _named(self, value: torch.dtype | torch.device) -> str:
        self.constants[constant_name(value)] = value
        return constant_name(value)

    def _device(self, position: int) -> torch.device:
        return self.placement.device(self.nodes[position].device)

    def _enter(self, device: torch.device) -> None:
        """Allocations and launches go to the current GPU."""
        if device.type == "cuda" and device != self._current:
            self.lines.append(f"enter_device({device.index})")
            self._current = device

    def _prepare(self, target: Target, device: torch.device) -> None:
        self._enter(device)
        lines, names = target.prologue(device.index)
        self.constants |= names
        if lines and device != self._prepared:
            (self.prologue if self._prepared is None else self.lines).extend(lines)
            self._prepared = device

    def _tensor(self, storage: int) -> str:
        node = self.nodes[storage]
        return input_name(node.attrs[0]) if node.op == "input" else f"t{storage}"

    def _pointer(self, storage: int) -> str:
        node = self.nodes[storage]
        return input_pointer(node.attrs[0]) if node.op == "input" else f"t{storage}_pointer"

    def _geometry(self, position: int) -> str:
        strides = self.locations[position].layout.strides
        return f"{self.integers.names(self.nodes[position].shape)}, {self.integers.names(strides)}"

    def _allocate(self, storage: int) -> None:
        node, tensor, pointer = self.nodes[storage], self._tensor(storage), self._pointer(storage)
        device, dtype = self._device(storage), self._named(node.dtype)
        is_own = device == self.placement.own
        allocate = "allocate" if is_own else f"allocate_on_{constant_name(device)}"
        self.constants[allocate] = allocator(device)
        self._enter(device)
        self.lines.append(f"{tensor} = {allocate}({self._geometry(storage)}, {dtype})")
        self.lines.append(f"{pointer} = {tensor}.data_ptr()")
        count, limit = self.symbols.product(node.shape), HUGE_BUFFER // node.dtype.itemsize
        if device.type == "cpu" and (count.constant is None or count.constant >= limit):
            name = " * ".join(self.integers.name(n) for n in node.shape if n != ONE)
            size = f"{name} * {node.dtype.itemsize}"
            self.lines.append(f"if {name} >= {limit}: use_huge_pages({pointer}, {size})")

    def _launch(self, launch: Launch) -> None:
        bound, name = launch.bound, self.integers.name
        target = self.placement.target(self.program, launch)
        self._prepare(target, self.placement.device(self.program.device_of(launch)))
        for stage in launch.stored:
            if self.locations[stage].storage == stage:
                self._allocate(stage)
        pointers, early = [], []
        for number, (storage, offset, element, _) in enumerate(bound.pointers):
            shift = "" if offset == ZERO else " + " + name(offset * element.dtype.itemsize)
            pointers.append(
                f"({self._pointer(storage)}{shift})" if shift else self._pointer(storage)
            )
            is_input = self.nodes[storage].op == "input"
            early.append(pointers[number] if is_input else f"(0{shift})")
        sizes, scalars = tuple(map(name, bound.sizes)), tuple(map(name, bound.scalars))
        facts = target.facts(bound.kernel, Arguments(tuple(early), sizes, scalars))
        variant = as_tuple([fact.expression for fact in facts])
        wanted = (target, bound.kernel), variant
        loaded = self.variants.setdefault(wanted, f"kernel{len(self.variants)}")
        self.titles.setdefault(loaded, launch.about.name)
        call = target.launch(bound.kernel, loaded, Arguments(tuple(pointers), sizes, scalars))
        failures = self._constant("failures", bound.failures) if bound.failures else "()"
        self.lines.append(
            f"if failed := {call}: raise failure({failures}, failed)  # {launch.about.name}"
        )

    def _scalar(self, node: Node) -> str:
        name = self.integers.name(node.params[0])
        return {torch.bool: "bool({})", torch.int64: "int({})"}.get(node.dtype, "{}").format(name)

    def _operand(self, position: int) -> str:
        node = self.nodes[position]
        if node.op == "scalar":
            return self._scalar(node)
        _, storage, layout = self.locations[position]
        own = self.locations[storage].layout
        if node.shape == self.nodes[storage].shape and same_layout(
            node.shape, layout, own, self.symbols
        ):
            return self._tensor(storage)
        offset = self.integers.name(layout.offset)
        return f"reinterpret({self._tensor(storage)}, {self._geometry(position)}, {offset})"

    def _matmul(self, position: int) -> None:
        node = self.nodes[position]
        a, b, *bias = map(self._operand, node.args)
        left, right = (self.nodes[arg].shape for arg in node.args[:2])
        if bias:
            call = f"torch.addmm({bias[0]}, {a}, {b})"
        elif len(left) == len(right) in (2, 3) and left[:-2] == right[:-2]:
            call = f"torch.{'mm' if len(left) == 2 else 'bmm'}({a}, {b})"
        else:
            call = f"torch.matmul({a}, {b}).contiguous()"
        self.lines += [f"t{position} = {call}", f"t{position}_pointer = t{position}.data_ptr()"]

    def _transfer(self, position: int) -> None:
        node, tensor = self.nodes[position], f"t{position}"
        source, to_gpu = self._operand(node.args[0]), self._device(position).type == "cuda"
        self._allocate(position)
        if not node.shape and self._device(node.args[0]).type == "cpu":
            self.lines.append(f"{tensor}.fill_({source}.item())")  # a copy would wait for the GPU
        else:  # the next step may read the CPU's memory, so a copy to there always waits
            self.lines.append(f"{tensor}.copy_({source}, {node.attrs[0] and to_gpu})")

    def _call(self, position: int) -> None:
        node = self.nodes[position]
        operands = list(map(self._operand, node.args))
        self.lines.append(f"results = {node.attrs[0].python(operands, self._constant)}")
        for result in self._results.get(position, ()):
            declared, tensor = self.nodes[result], f"t{result}"
            self.lines.append(f"{tensor} = results[{declared.attrs[0]}]")
            if declared.device is OPAQUE:
                continue
            kind = f"{self._named(declared.dtype)}, {self._named(self._device(result))}"
            expected = f"{self._geometry(result)}, {kind}"
            source = self._constant("source", declared.source)
            actual = ", ".join(f"{tensor}.{fact}" for fact in _RESULT_FACTS)
            self.lines += [
                f"if ({actual}) != ({expected}, 0): "
                f"{tensor} = conform({tensor}, {expected}, {source})",
                f"{tensor}_pointer = {tensor}.data_ptr()",
            ]
        self.lines.append("del results")

    def _output(self, output: Output) -> str:
        node = self.nodes[output.root]
        if node.op == "scalar":
            return self._scalar(node)
        tensor = self._tensor(self.locations[output.root].storage)
        if output.view is None:
            return (
                f"({tensor}.detach() if {tensor}.requires_grad else {tensor})"
                if node.op == "input"
                else tensor
            )
        shape, (strides, offset) = output.view
        names = self.integers.names
        if output.dtype is not None:
            geometry = f"{names(shape)}, {names(strides)}, {self.integers.name(offset)}"
            return f"retyped({tensor}, {self._named(output.dtype)}, {geometry})"
        function = "view" if node.op == "input" else "reinterpret"
        return (
            f"{function}({tensor}, {names(shape)}, {names(strides)}, {self.integers.name(offset)})"
        )

    def _storages(self, step: Launch | int) -> list[int]:
        if isinstance(step, Launch):
            return [buffer.storage for buffer in step.bound.pointers]
        touched = (step, *self.nodes[step].args, *self._results.get(step, ()))
        return [self.locations[p].storage for p in touched if p in self.locations]

    def _frees(self, owned_inputs: Sequence[int]) -> dict[int, list[str]]:
        """The names to delete after each step; -1 is before the first."""
        graph = self.program.graph
        last_use = {input_name(number): -1 for number in owned_inputs}
        for number, step in enumerate(self.program.steps):
            for storage in self._storages(step):
                if owned_inputs or self.nodes[storage].op != "input":
                    last_use[self._tensor(storage)] = number
        survivors = [output.root for output in graph.outputs] + [w for w, _ in graph.writes]
        for position in survivors:
            if position in self.locations:
                last_use.pop(self._tensor(self.locations[position].storage), None)
        for definition in self.symbols.definitions:
            if definition.op == "scalar":  # any later line may read a number
                last_use.pop(input_name(definition.attr), None)
        frees: dict[int, list[str]] = {}
        for name, number in last_use.items():
            frees.setdefault(number, []).append(name)
        return frees

    def write(self, owned_inputs: Sequence[int]) -> None:
        """`owned_inputs` are freed after their last use, as intermediates are."""
        frees, graph = self._frees(owned_inputs), self.program.graph
        if owned_inputs:
            self.lines.append("inputs.clear()")
        if graph.writes:
            self.lines.append(
                f"increment_version({as_tuple([self._tensor(w) for w, _ in graph.writes])})"
            )
        for number, step in enumerate(self.program.steps):
            if number - 1 in frees:
                self.lines.append("del " + ", ".join(frees[number - 1]))
            if isinstance(step, Launch):
                self._launch(step)
            else:
                writers = {"matmul": self._matmul, "transfer": self._transfer, "call": self._call}
                writers.get(self.nodes[step].op, self._allocate)(step)
        self.lines.append(f"return [{', '.join(map(self._output, graph.outputs))}]")
