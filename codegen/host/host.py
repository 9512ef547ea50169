"""Writes a plan's host function.

It takes the list of inputs. If the plan does not serve them it returns an int, having done
nothing; otherwise it returns the list of outputs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from codegen.host.arithmetic import ArithmeticWriter
from codegen.host.inputs import WRONG_INPUTS, InputWriter, check_memory, measures_in_groups
from codegen.host.names import Names
from codegen.host.runtime import Runtime, namespace
from codegen.host.steps import StepWriter
from codegen.kernel.ir import Kernel
from codegen.plan.ir import Invoke, Matmul, Plan, Transfer
from codegen.plan.tuning import Tuned
from codegen.target import Loaded, Target, Variant
from concretize.collector import collector_paused
from concretize.symbolic.operations import NAMESPACE

HostFunction = Callable[[Sequence[object]], list[Any] | int]


class VariantTable(Protocol):
    """The loaded variants of one kernel."""

    def __getitem__(self, variant: Variant, /) -> Loaded: ...

    def load(self, variant: Variant, inputs: Sequence[object]) -> Loaded:
        """One that is not in the table, for a call with these inputs."""


class Host(NamedTuple):
    source: str
    pieces: Mapping[str, str]
    """The source of each function that does a part of its arithmetic."""
    measures: Mapping[str, str]
    """And of each that checks a group of its inputs."""
    constants: Mapping[str, Any]
    kernels: tuple[tuple[Target, Kernel], ...]

    def link(self, tables: Mapping[tuple[Target, Kernel], VariantTable], name: str) -> HostFunction:
        file, scope = f"<fuser plan of {name!r}>", dict(self.constants)
        scope |= {f"variants{number}": tables[k] for number, k in enumerate(self.kernels)}
        for piece, source in self.pieces.items():
            scope[piece] = _define(piece, source, file, dict(NAMESPACE))
        for measure, source in self.measures.items():
            scope[measure] = scope["remembering"](
                _define(measure, source, file, {**self.constants})
            )
        return _define("run", self.source, file, scope)


def _define(name: str, source: str, file: str, scope: dict[str, Any]) -> HostFunction:
    exec(compile(source, file, "exec"), scope)
    function: HostFunction = scope.pop(name)  # no cycle, so dropping it frees its kernels
    return function


def _indented(lines: Sequence[str]) -> list[str]:
    return ["    " + line for line in lines]


@collector_paused()
def write_host(plan: Plan, tuned: Sequence[Tuned], runtime: Runtime) -> Host:
    """`tuned` has an entry for each launch."""
    names = Names()
    steps = StepWriter(plan, tuned, names, runtime)
    later = [facts for _, _, facts in steps.loaded]
    arithmetic = ArithmeticWriter(plan.guard, names.wanted, later, measures_in_groups(plan))
    inputs = InputWriter(plan, names, arithmetic.strided, arithmetic.flagged)
    head = [*inputs.lines, *arithmetic.lines, *check_memory(plan)]
    # The walk turns each of these into an error that names the input and the user's line.
    errors = "ValueError, RuntimeError, ArithmeticError"
    body = ["try:", *_indented(head), f"except ({errors}): return {WRONG_INPUTS}"]
    kernels: dict[tuple[Target, Kernel], int] = {}
    for (target, kernel, facts), (name, _) in steps.loaded.items():
        table = f"variants{kernels.setdefault((target, kernel), len(kernels))}"
        body += [
            f"try: {name} = {table}[{arithmetic.text(facts)}]",
            f"except KeyError as absent: {name} = {table}.load(absent.args[0], inputs)",
        ]
    if kernels:
        titled = [
            f"{name} = in_profile({name}, {title!r})" for name, title in steps.loaded.values()
        ]
        body += [f"if profiler.{runtime.profiling[1]}:", *_indented(titled), *steps.prologue]
    if any(isinstance(step, Matmul | Transfer | Invoke) for step in plan.steps):
        body += ["with library_mode():", *_indented(steps.lines)]
    else:
        body += steps.lines
    if steps.gpu is not None:
        body = [
            f"previous_device = enter_device({steps.gpu.index})",
            "try:",
            *_indented(body),
            "finally: leave_device(previous_device)",
        ]
    source = "\n".join(["def run(inputs):", *_indented(body), ""])
    constants = namespace(runtime) | names.globals
    return Host(source, arithmetic.pieces, inputs.measures, constants, tuple(kernels))
