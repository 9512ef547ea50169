"""Writes a plan's host function.

It takes the list of inputs. If the plan does not serve them it returns an int, having done
nothing; otherwise it returns the list of outputs. No name of the user's appears in it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from codegen.fuse.storing import LIBRARY
from codegen.host.guard import WRONG_INPUTS, write_guard
from codegen.host.integers import Integers
from codegen.host.placement import Placement
from codegen.host.runtime import namespace
from codegen.host.steps import StepWriter
from codegen.kernel.ir import Kernel
from codegen.program import Program
from codegen.target import Target, Variant
from concretize.collector import collector_paused
from concretize.concrete.concretization import Concretization

HostFunction = Callable[[Sequence[Any]], list[Any] | int]


@dataclass(frozen=True)
class Host:
    source: str
    constants: Mapping[str, Any]
    kernels: tuple[tuple[Target, Kernel], ...]

    def link(
        self, variants: Mapping[tuple[Target, Kernel], Mapping[Variant, Any]], name: str
    ) -> HostFunction:
        """`variants` gives each kernel's loaded code by its facts, and has `load` for a miss."""
        scope = dict(self.constants)
        scope |= {f"variants{number}": variants[k] for number, k in enumerate(self.kernels)}
        exec(compile(self.source, f"<fuser plan of {name!r}>", "exec"), scope)
        function: HostFunction = scope.pop("run")  # no cycle, so dropping it frees its kernels
        return function


def _indented(lines: Sequence[str]) -> list[str]:
    return ["    " + line for line in lines]


@collector_paused()
def write_host(
    call: Concretization, program: Program, placement: Placement, owns_inputs: bool
) -> Host:
    integers = Integers(program.graph.symbols, [])
    named = write_guard(call, placement, integers)
    steps = StepWriter(program, placement, integers)
    steps.write(range(len(call.dynamic.inputs)) if owns_inputs else ())
    kernels = {k: n for n, k in enumerate(dict.fromkeys(kernel for kernel, _ in steps.variants))}
    # The walk turns each of these into an error that names the input and the user's line.
    errors = "ValueError, RuntimeError, ArithmeticError"
    body = ["try:", *_indented(integers.lines), f"except ({errors}): return {WRONG_INPUTS}"]
    scope = namespace() | steps.constants | named
    for (kernel, facts), name in steps.variants.items():
        table = f"variants{kernels[kernel]}"
        body += [
            f"try: {name} = {table}[{facts}]",
            f"except KeyError as absent: {name} = {table}.load(absent.args[0], inputs)",
        ]
    if kernels:
        titled = [f"{name} = Profiled({name}, {title!r})" for name, title in steps.titles.items()]
        body += ["if profiler._is_profiler_enabled:", *_indented(titled), *steps.prologue]
    if any(node.op in LIBRARY for node in program.graph.nodes):
        body += ["with library_mode():", *_indented(steps.lines)]
    else:
        body += steps.lines
    if steps.gpus:
        body = [
            f"previous_device = enter_device({steps.gpus[0].index})",
            "try:",
            *_indented(body),
            "finally: leave_device(previous_device)",
        ]
    source = "\n".join(["def run(inputs):", *_indented(body), ""])
    return Host(source, scope, tuple(kernels))
