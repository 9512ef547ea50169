"""The end of a host function: allocates, launches, calls libraries, frees and returns."""

import math
from collections.abc import Sequence

import torch

from codegen.host.names import Names, input_name, measure_name
from codegen.host.runtime import HUGE_BUFFER, Runtime
from codegen.kernel.ir import Kernel
from codegen.plan.arena import LARGEST, arena_of
from codegen.plan.ir import (
    Allocate,
    Free,
    Geometry,
    Invoke,
    Launch,
    Matmul,
    Number,
    Operand,
    Plan,
    Proviso,
    Reuse,
    Sharing,
    TensorInput,
    Transfer,
    Whole,
)
from codegen.plan.memory import needed_as_tensors
from codegen.plan.tuning import Tuned
from codegen.target import Arguments, Target
from concretize.symbolic.expr import TRUE, Expr
from concretize.symbolic.printing import as_tuple

_RESULT_FACTS = ("shape", "stride()", "dtype", "device", "data_ptr() % 16")
_CONVERSIONS = {torch.bool: "bool({})", torch.int64: "int({})"}


class StepWriter:
    """Its `lines` read the numbers that it asks `names` for, and the kernels in `loaded`."""

    def __init__(self, plan: Plan, tuned: Sequence[Tuned], names: Names, runtime: Runtime) -> None:
        self._plan, self._buffers, self._names, self._runtime = plan, plan.buffers, names, runtime
        self._tuned = iter(tuned)
        self.lines: list[str] = []
        self.loaded: dict[tuple[Target, Kernel, Expr], tuple[str, str]] = {}
        """For each kernel and tuple of its facts, a variable and what the profiler calls it."""
        devices = [plan.device, *(buffer.device for buffer in plan.buffers)]
        self.gpu = next((device for device in devices if device and device.type == "cuda"), None)
        """It must be current when `lines` start."""
        self.prologue: list[str] = []
        """The lines that come before these."""
        self._current = self.gpu
        self._prepared: torch.device | None = None
        """The device whose target's prologue ran last."""
        self._as_tensors = needed_as_tensors(plan)
        self._arena = arena_of(plan)
        self._touched = {buffer for launch in plan.launches for buffer, _ in launch.pointers}
        self._touched |= {step.buffer for step in plan.steps if isinstance(step, Transfer)}
        self._misshapen: set[int] = set()
        """The buffers whose variable may hold a tensor of another geometry."""
        self._waiting: list[tuple[Launch, str, Arguments[str]]] = []
        """The launches whose call is not written yet, each with its variant's variable."""
        self._waiting_on: Target | None = None
        self._write()

    def _enter(self, device: torch.device) -> None:
        """Allocations and launches go to the current GPU."""
        if device.type == "cuda" and device != self._current:
            self.lines.append(f"enter_device({device.index})")
            self._current = device

    def _prepare(self, target: Target, device: torch.device) -> None:
        self._enter(device)
        lines, names = target.prologue(device.index)
        self._names.globals |= names
        if lines and device != self._prepared:
            (self.prologue if self._prepared is None else self.lines).extend(lines)
            self._prepared = device

    def _device(self, buffer: int) -> torch.device:
        return self._buffers[buffer].device or self._plan.device

    def _tensor(self, buffer: int) -> str:
        number = self._buffers[buffer].input
        return f"t{buffer}" if number is None else input_name(number)

    def _pointer(self, buffer: int) -> str:
        number = self._buffers[buffer].input
        return f"t{buffer}_pointer" if number is None else measure_name(number, "address")

    def _read_pointer(self, buffer: int) -> None:
        self.lines.append(f"t{buffer}_pointer = t{buffer}.data_ptr()")

    def _geometry(self, geometry: Geometry) -> str:
        return f"{self._names.numbers(geometry.shape)}, {self._names.numbers(geometry.strides)}"

    def _allocation(self, buffer: int) -> str:
        device, declared = self._device(buffer), self._buffers[buffer]
        is_own = device == self._plan.device
        allocate = "allocate" if is_own else f"allocate_on_{self._names.constant(device)}"
        self._names.globals[allocate] = self._runtime.allocator(device)
        self._enter(device)
        dtype = self._names.constant(declared.dtype)
        return f"{allocate}({self._geometry(declared.geometry)}, {dtype})"

    def _is_huge(self, buffer: int) -> str | None:
        """A test, unless it never is."""
        declared = self._buffers[buffer]
        shape, limit = declared.geometry.shape, HUGE_BUFFER // declared.dtype.itemsize
        fixed = [extent.integer for extent in shape if extent.integer is not None]
        if self._device(buffer).type != "cpu" or 0 in fixed:
            return None
        if len(fixed) == len(shape) and math.prod(fixed) < limit:
            return None
        return f"{' * '.join(self._names.number(n) for n in shape if n.integer != 1)} >= {limit}"

    def _open_arena(self) -> None:
        if self._arena:
            size, cpu = self._names.number(self._arena.size), torch.device("cpu")
            allocate = self._names.bind("allocate", self._runtime.allocator(cpu))
            block = f"{allocate}(({size},), (1,), {self._names.constant(torch.uint8)})"
            self.lines.append(f"arena = {size} <= {LARGEST} and (block := {block}).data_ptr()")

    def _place(self, buffer: int) -> None:
        start = len(self.lines)
        self._allocate(buffer)
        if self._arena and buffer in self._arena.offsets:
            offset = self._names.number(self._arena.offsets[buffer])
            self.lines[start:] = [
                f"if arena: t{buffer}, t{buffer}_pointer = None, arena + {offset}",
                "else:",
                *(f"    {line}" for line in self.lines[start:]),
            ]

    def _allocate(self, buffer: int) -> None:
        self.lines.append(f"t{buffer} = {self._allocation(buffer)}")
        if buffer in self._touched and (is_huge := self._is_huge(buffer)):
            self.lines.append(f"if {is_huge}: in_huge_pages(t{buffer})")
        self._read_pointer(buffer)

    def _reshaped(self, buffer: int, old: int) -> str:
        """The tensor of `old`, with the geometry of `buffer` if anything will look at that."""
        geometry, tensor = self._buffers[buffer].geometry, self._tensor(old)
        if geometry == self._buffers[old].geometry and old not in self._misshapen:
            return tensor
        if buffer in self._as_tensors:
            return f"reinterpret({tensor}, {self._geometry(geometry)}, 0)"
        self._misshapen.add(buffer)
        return tensor

    def _reuse(self, step: Reuse) -> None:
        buffer, old = step.buffer, step.old
        if step.proviso is Proviso.UNSHARED:
            self._take_input(buffer, self._tensor(old))
        elif step.proviso is Proviso.NONE:
            reshaped = self._reshaped(buffer, old)
            self.lines.append(f"t{buffer}, t{buffer}_pointer = {reshaped}, t{old}_pointer")
        else:
            allocation, release = self._allocation(buffer), f"t{old} = None; " * (not step.in_place)
            self.lines += [
                f"if observed: {release}t{buffer} = {allocation}",
                f"else: t{buffer} = {self._reshaped(buffer, old)}",
            ]
            self._read_pointer(buffer)

    def _take_input(self, buffer: int, given: str) -> None:
        is_huge = self._is_huge(buffer)
        if is_huge is None:
            self._allocate(buffer)
            return
        allocation, geometry = self._allocation(buffer), self._buffers[buffer].geometry
        self.lines += [
            f"if {is_huge}:",
            # The plan lets go of the caller's tensor, so whoever else holds it shares the memory.
            f"    {given} = reinterpret({given}, {self._geometry(geometry)}, 0)",
            f"    t{buffer} = {given} if is_unshared({given}) else in_huge_pages({allocation})",
            f"else: t{buffer} = {allocation}",
        ]
        self._read_pointer(buffer)

    def _launch(self, launch: Launch) -> None:
        _, target, facts = next(self._tuned)
        self._prepare(target, launch.device)
        number = self._names.number
        pointers = tuple(
            self._pointer(buffer) + ("" if offset.integer == 0 else f" + {number(offset)}")
            for buffer, offset in launch.pointers
        )
        sizes, scalars = tuple(map(number, launch.sizes)), tuple(map(number, launch.scalars))
        wanted = target, launch.kernel, Expr("tuple", tuple(fact.expression for fact in facts))
        loaded, _ = self.loaded.setdefault(wanted, (f"kernel{len(self.loaded)}", launch.about.name))
        arguments = Arguments(pointers, sizes, scalars)
        if launch.sharing is not Sharing.ALONE and self._waiting and self._waiting[0][1] == loaded:
            self._waiting.append((launch, loaded, arguments))
        else:
            self._flush()
            self._waiting, self._waiting_on = [(launch, loaded, arguments)], target

    def _flush(self) -> None:
        """Writes the call that the latest launches share."""
        waiting, target, number = self._waiting, self._waiting_on, self._names.number
        if not (waiting and target):
            return
        self._waiting = []
        launch, loaded, arguments = waiting[-1]
        if len(waiting) == 1:
            call = target.launch(launch.kernel, loaded, arguments)
        else:
            in_any_order = launch.sharing is Sharing.IN_ANY_ORDER
            call = target.launch_many(launch.kernel, loaded, [w[2] for w in waiting], in_any_order)
        failures = self._names.bind("failures", launch.failures) if launch.failures else "()"
        test = f"failed := {call}"
        test = test if launch.when is TRUE else f"{number(launch.when)} and ({test})"
        self.lines.append(f"if {test}: raise failure({failures}, failed)  # {launch.about.name}")

    def _operand(self, operand: Operand, view: str = "reinterpret") -> str:
        if isinstance(operand, Number):
            return _CONVERSIONS.get(operand.dtype, "{}").format(self._names.number(operand.value))
        tensor = self._tensor(operand.buffer)
        if isinstance(operand, Whole):
            return tensor
        where = f"{self._geometry(operand.geometry)}, {self._names.number(operand.offset)}"
        if operand.dtype is None:
            return f"{view}({tensor}, {where})"
        return f"retyped({tensor}, {self._names.constant(operand.dtype)}, {where})"

    def _matmul(self, step: Matmul) -> None:
        call = f"torch.{step.op}({', '.join(map(self._operand, step.operands))})"
        if step.op == "matmul":  # it may give a view, with any stride on an axis of one element
            call += ".contiguous()"
            self._misshapen.add(step.buffer)
        self.lines.append(f"t{step.buffer} = {call}")
        self._read_pointer(step.buffer)

    def _transfer(self, step: Transfer) -> None:
        source, tensor = self._operand(step.operand), self._tensor(step.buffer)
        from_cpu = self._device(step.operand.buffer).type == "cpu"
        if from_cpu and not self._buffers[step.buffer].geometry.shape:
            self.lines.append(f"{tensor}.fill_({source}.item())")  # a copy would wait for the GPU
        else:  # the next step may read the CPU's memory, so a copy to there always waits
            to_gpu = self._device(step.buffer).type == "cuda"
            self.lines.append(f"{tensor}.copy_({source}, {step.non_blocking and to_gpu})")

    def _invoke(self, step: Invoke) -> None:
        names, operands = self._names, list(map(self._operand, step.operands))
        self.lines.append(
            f"results = {step.call.python(operands, names.bind, self._runtime.find_op)}"
        )
        for position, buffer, source in step.results:
            declared, tensor = self._buffers[buffer], self._tensor(buffer)
            self.lines.append(f"{tensor} = results[{position}]")
            if declared.device is not None:
                kind = f"{names.constant(declared.dtype)}, {names.constant(declared.device)}"
                expected = f"{self._geometry(declared.geometry)}, {kind}"
                actual = ", ".join(f"{tensor}.{fact}" for fact in _RESULT_FACTS)
                self.lines.append(
                    f"if ({actual}) != ({expected}, 0): "
                    f"{tensor} = conform({tensor}, {expected}, {names.bind('source', source)})"
                )
                self._read_pointer(buffer)
        self.lines.append("del results")

    def _output(self, output: Operand) -> str:
        if isinstance(output, Number) or self._buffers[output.buffer].input is None:
            return self._operand(output)
        tensor = self._operand(output, view="view")
        is_whole = isinstance(output, Whole)
        return (
            f"({tensor}.detach() if {tensor}.requires_grad else {tensor})" if is_whole else tensor
        )

    def _begin(self) -> None:
        plan, lines = self._plan, self.lines
        tensors = {n: spec for n, spec in enumerate(plan.inputs) if isinstance(spec, TensorInput)}
        if plan.owns_inputs and plan.inputs:
            lines.append("inputs.clear()")
        if written := [input_name(number) for number, spec in tensors.items() if spec.written]:
            lines.append(f"increment_version({as_tuple(written)})")
        used = {buffer.input for buffer in plan.buffers}
        if plan.owns_inputs and (unused := [input_name(n) for n in tensors if n not in used]):
            lines.append(f"del {', '.join(unused)}")
        if any(type(step) is Reuse and step.proviso is Proviso.UNOBSERVED for step in plan.steps):
            lines.append("observed = dispatch_modes() or function_modes()")

    def _write(self) -> None:
        self._begin()
        self._open_arena()
        for step in self._plan.steps:
            if not isinstance(step, Launch) or step.sharing is Sharing.ALONE:
                self._flush()
            match step:
                case Launch():
                    self._launch(step)
                case Allocate():
                    self._place(step.buffer)
                case Free():
                    self.lines.append(f"del {', '.join(map(self._tensor, step.buffers))}")
                case Reuse():
                    self._reuse(step)
                case Matmul():
                    self._matmul(step)
                case Transfer():
                    self._transfer(step)
                case Invoke():
                    self._invoke(step)
        self._flush()
        self.lines.append(f"return [{', '.join(map(self._output, self._plan.outputs))}]")
