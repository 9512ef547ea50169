"""The start of a host function: checks the kind of each input, and reads its sizes and address."""

from collections.abc import Container, Sequence
from itertools import groupby

import torch

from codegen.host.measures import GROUP
from codegen.host.names import Names, flag_name, input_name, measure_name
from codegen.plan.ir import NumberInput, Plan, TensorInput
from concretize.symbolic.printing import as_tuple

WRONG_INPUTS = 0
"""What a host function returns for inputs of another kind. Test `n` of the guard is `n + 1`."""
_NUMBER_TYPES = {torch.bool: "bool", torch.int64: "int", torch.float64: "float"}
_MANY_NUMBERS = 256
"""Past so many variables, Python's instructions grow longer, and one loop is no slower."""


def _refuse_if(test: str) -> str:
    return f"if {test}: return {WRONG_INPUTS}"


def _refuse_unless(*tests: str) -> str:
    return _refuse_if(f"not ({' and '.join(tests)})")


def _check_numbers(numbers: Sequence[int], spec: NumberInput) -> list[str]:
    """Of consecutive inputs."""
    kind = _NUMBER_TYPES[spec.dtype]
    if len(numbers) >= _MANY_NUMBERS and kind != "float":
        listed = f"inputs[{numbers[0]}:{numbers[-1] + 1}]"
        return [_refuse_if(f"set(map(type, {listed})) != {{{kind}}}")]
    lines = []
    for name in map(input_name, numbers):
        lines += [f"if type({name}) is int: {name} = float({name})"] if kind == "float" else []
        lines.append(_refuse_if(f"type({name}) is not {kind}"))
    return lines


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
    lines = [_refuse_unless(*tests)]
    if -1 in spec.shape:
        sizes = _measures(number, "size", len(spec.shape))
        lines.append(f"[{', '.join(sizes)}] = {name}.shape")
        fixed = [f"{size} == {n}" for size, n in zip(sizes, spec.shape) if n >= 0]
        lines += [_refuse_unless(*fixed)] if fixed else []
    return lines


def _tensor_numbers(plan: Plan) -> list[int]:
    return [number for number, spec in enumerate(plan.inputs) if isinstance(spec, TensorInput)]


def measures_in_groups(plan: Plan) -> bool:
    return len(_tensor_numbers(plan)) >= GROUP


class InputWriter:
    """Strides are read only of the `strided` inputs, and `is_contiguous` only of the `flagged`."""

    def __init__(
        self, plan: Plan, names: Names, strided: Container[int], flagged: Container[int]
    ) -> None:
        self._plan, self._names, self._strided, self._flagged = plan, names, strided, flagged
        self.lines = [
            _refuse_if("type(inputs) is not tuple and type(inputs) is not list"),
            f"[{', '.join(map(input_name, range(len(plan.inputs))))}] = inputs",
        ]
        self.measures: dict[str, str] = {}
        """The source of each `Measure` that `lines` call."""
        in_groups = measures_in_groups(plan)
        for spec, run in groupby(range(len(plan.inputs)), plan.inputs.__getitem__):
            if isinstance(spec, NumberInput):
                self.lines += _check_numbers(list(run), spec)
            elif not in_groups:
                for number in run:
                    self.lines += self._measure(number)[0]
                    self.lines.append(_read_address(number))
        if in_groups:
            tensors = _tensor_numbers(plan)
            # One input whose size changes would have the weights beside it measured on each call.
            for _, alike in groupby(sorted(tensors, key=self._is_fixed), self._is_fixed):
                numbers = list(alike)
                for first in range(0, len(numbers), GROUP):
                    self._measure_group(numbers[first : first + GROUP])
            self.lines += map(_read_address, tensors)

    def _is_fixed(self, number: int) -> bool:
        spec = self._plan.inputs[number]
        return isinstance(spec, TensorInput) and -1 not in spec.shape

    def _measure(self, number: int) -> tuple[list[str], list[str]]:
        """Lines, and the variables that they set."""
        spec, name = self._plan.inputs[number], input_name(number)
        assert isinstance(spec, TensorInput)
        lines, rank = _check_tensor(number, spec, self._names), len(spec.shape)
        variables = _measures(number, "size", rank) if -1 in spec.shape else []
        if number in self._strided:
            strides = _measures(number, "stride", rank)
            lines.append(f"[{', '.join(strides)}] = {name}.stride()")
            variables += strides
        if number in self._flagged:
            variables.append(flag_name(number))
            lines.append(f"{variables[-1]} = {name}.is_contiguous()")
        return lines, variables

    def _measure_group(self, numbers: Sequence[int]) -> None:
        measured, name = list(map(self._measure, numbers)), f"measure{len(self.measures)}"
        call = f"{name}({', '.join(map(input_name, numbers))})"
        found = as_tuple([variable for _, variables in measured for variable in variables])
        body = [f"def {call}:", *(line for lines, _ in measured for line in lines)]
        self.measures[name] = "\n    ".join([*body, f"return {found}\n"])
        self.lines += [_refuse_if(f"type(found := {call}) is int"), f"{found} = found"]


def _read_address(number: int) -> str:
    return f"{measure_name(number, 'address')} = {input_name(number)}.data_ptr()"


def check_memory(plan: Plan) -> list[str]:
    """It comes after the guard, whose tests say more of a call that it refuses."""
    return [
        _refuse_if(f"not {measure_name(number, 'address')} and {input_name(number)}.numel()")
        for number, spec in enumerate(plan.inputs)
        if isinstance(spec, TensorInput) and spec.read
    ]
