"""The first half of a host function: whether this plan serves the call."""

from typing import Any

import torch

from codegen.host.integers import Integers, input_name, input_pointer
from codegen.host.placement import Placement
from codegen.host.runtime import constant_name
from concretize.concrete.concretization import Concretization
from concretize.graph.ir import OPAQUE

WRONG_INPUTS = 0
"""What a host function returns for inputs of another kind. Clause `n` of the guard is `n + 1`."""


def _refuse_unless(test: str, code: int = WRONG_INPUTS) -> str:
    return f"if not ({test}): return {code}"


def write_guard(call: Concretization, placement: Placement, integers: Integers) -> dict[str, Any]:
    """Binds the inputs, their sizes and their pointers. Gives the constants that it names."""
    graph, lines = call.dynamic, integers.lines
    written = {write.input for write in graph.writes}
    read = {n.attrs[0] for n in call.graph.nodes if n.op == "input" and not n.is_empty}
    lines.append(_refuse_unless("type(inputs) is tuple or type(inputs) is list"))
    lines.append(f"[{', '.join(input_name(n) for n in range(len(graph.inputs)))}] = inputs")
    named: set[torch.dtype | torch.device] = set()
    pointers = []
    for number, spec in enumerate(graph.inputs):
        name, dtype = input_name(number), graph.nodes[spec.node].dtype
        if spec.shape is None and dtype is torch.float64:
            lines.append(f"if type({name}) is int: {name} = float({name})")
            lines.append(_refuse_unless(f"type({name}) is float"))
            continue
        if spec.shape is None:
            lines.append(
                _refuse_unless(f"type({name}) is {'bool' if dtype is torch.bool else 'int'}")
            )
            continue
        named.add(dtype)
        tests = [f"type({name}) in PLAIN_TENSORS", f"{name}.dtype is {constant_name(dtype)}"]
        if graph.nodes[spec.node].device is not OPAQUE:
            named.add(device := placement.device(graph.nodes[spec.node].device))
            is_cpu = device.type == "cpu"
            tests.append(
                f"{name}.is_cpu" if is_cpu else f"{name}.device == {constant_name(device)}"
            )
        tests.append(f"not {name}.is_neg()")
        if number in written:
            tests.append(f"not ({name}.requires_grad and torch.is_grad_enabled())")
            tests.append(f"(not {name}.is_inference() or torch.is_inference_mode_enabled())")
        if -1 not in spec.shape:
            tests.append(f"{name}.shape == {spec.shape}")
        lines.append(_refuse_unless(" and ".join(tests)))
        if -1 in spec.shape:
            sizes = [f"{name}_size{axis}" for axis in range(len(spec.shape))]
            lines.append(f"[{', '.join(sizes)}] = {name}.shape")
            fixed = [f"{size} == {n}" for size, n in zip(sizes, spec.shape) if n >= 0]
            lines += [_refuse_unless(" and ".join(fixed))] if fixed else []
        lines.append(f"{input_pointer(number)} = {name}.data_ptr()")
        if number in read:
            pointers.append(input_pointer(number))
    for number, clause in enumerate(call.key.guard):
        test = integers.test(clause)
        lines.append(_refuse_unless(test, number + 1))
    lines += [_refuse_unless(pointer) for pointer in pointers]
    return {constant_name(value): value for value in named}
