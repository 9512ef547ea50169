"""The start of a host function: checks the kind of each input, and reads its sizes and address."""

from collections.abc import Container

import torch

from codegen.host.names import Names, input_name, measure_name
from codegen.plan.ir import NumberInput, Plan, TensorInput

WRONG_INPUTS = 0
"""What a host function returns for inputs of another kind. Test `n` of the guard is `n + 1`."""


def refuse_unless(test: str, code: int = WRONG_INPUTS) -> str:
    return f"if not ({test}): return {code}"


def _check_number(name: str, spec: NumberInput) -> list[str]:
    if spec.dtype is torch.float64:
        widen = f"if type({name}) is int: {name} = float({name})"
        return [widen, refuse_unless(f"type({name}) is float")]
    return [refuse_unless(f"type({name}) is {'bool' if spec.dtype is torch.bool else 'int'}")]


def _measures(number: int, what: str, rank: int) -> list[str]:
    return [measure_name(number, what, axis) for axis in range(rank)]


def _check_tensor(number: int, spec: TensorInput, names: Names) -> list[str]:
    name = input_name(number)
    tests = [f"type({name}) in PLAIN_TENSORS", f"{name}.dtype is {names.constant(spec.dtype)}"]
    if spec.device is not None:
        is_cpu = spec.device.type == "cpu"
        tests.append(
            f"{name}.is_cpu" if is_cpu else f"{name}.device == {names.constant(spec.device)}"
        )
    tests.append(f"not {name}.is_neg()")
    if spec.written:
        tests.append(f"not ({name}.requires_grad and torch.is_grad_enabled())")
        tests.append(f"(not {name}.is_inference() or torch.is_inference_mode_enabled())")
    if -1 not in spec.shape:
        tests.append(f"{name}.shape == {spec.shape}")
    lines = [refuse_unless(" and ".join(tests))]
    if -1 in spec.shape:
        sizes = _measures(number, "size", len(spec.shape))
        lines.append(f"[{', '.join(sizes)}] = {name}.shape")
        fixed = [f"{size} == {n}" for size, n in zip(sizes, spec.shape) if n >= 0]
        lines += [refuse_unless(" and ".join(fixed))] if fixed else []
    return [*lines, f"{measure_name(number, 'address')} = {name}.data_ptr()"]


def check_inputs(plan: Plan, names: Names, strided: Container[int]) -> list[str]:
    """The strides are read only of the `strided` inputs."""
    lines = [
        refuse_unless("type(inputs) is tuple or type(inputs) is list"),
        f"[{', '.join(map(input_name, range(len(plan.inputs))))}] = inputs",
    ]
    for number, spec in enumerate(plan.inputs):
        if isinstance(spec, NumberInput):
            lines += _check_number(input_name(number), spec)
            continue
        lines += _check_tensor(number, spec, names)
        if number in strided:
            strides = ", ".join(_measures(number, "stride", len(spec.shape)))
            lines.append(f"[{strides}] = {input_name(number)}.stride()")
    return lines


def check_memory(plan: Plan) -> list[str]:
    """It comes after the guard, which tells the calls with empty inputs apart."""
    return [
        refuse_unless(measure_name(number, "address"))
        for number, spec in enumerate(plan.inputs)
        if isinstance(spec, TensorInput) and spec.read
    ]
