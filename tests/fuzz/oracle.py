"""Runs a program in plain torch, drawing its inputs on the way."""

import itertools
import math
import warnings
from dataclasses import dataclass, field

import torch

from tests.fuzz.program import NAMES, Input, Level, Step, function


@dataclass
class Expected:
    inputs: list = field(default_factory=list)
    """Those before the failing step, if there is one."""
    values: dict = field(default_factory=dict)
    slacks: dict = field(default_factory=dict)
    unsettled: set = field(default_factory=set)
    """The values whose layout eager takes from something other than its operands' elements."""
    failure: tuple[Step, Exception] | None = None


def _rough_size(step, tensors):
    shapes = [reversed(x.shape) for x in tensors]
    size = math.prod(map(max, itertools.zip_longest(*shapes, fillvalue=1)))
    if step.reads_data_to_fail and len(tensors) > 1:
        size = max(size, tensors[0].numel() * tensors[-1].numel() // 64)
    return size


def _is_unsettled(step, tensors, result):
    """Where no operand orders two axes, eager's choice turns on the strides of axes of size 1,
    which place no element, and on the CPU's habit of copying an operand to convert it."""
    if all(x.is_contiguous() for x in tensors) and result.is_contiguous():
        return False
    if any(x.untyped_storage().data_ptr() == result.untyped_storage().data_ptr() for x in tensors):
        return False
    spread = [x for x in tensors if any(n > 1 and not s for n, s in zip(x.shape, x.stride()))]
    first = tensors[0]
    is_indexed = step.eager.startswith("{0}[")
    if first.shape == result.shape and not is_indexed and not any(x is first for x in spread):
        return False
    has_units = any(1 in x.shape for x in (*tensors, result))
    return has_units or (bool(spread) and len({x.dtype for x in (*tensors, result)}) > 1)


def run_eager(program, call):
    expected = Expected(values=call.values)
    for step in program.steps:
        name = step.value.name
        if isinstance(step, Input):
            call.record(step.value, call.draw(step))
            expected.inputs.append(call.values[name])
            continue
        operands = [eval(x.name, NAMES, call.values) for x in step.operands]
        tensors = [x for x in operands if torch.is_tensor(x)]
        call.limit(_rough_size(step, tensors) // 4)
        apply = function(step.eager, len(operands))
        with warnings.catch_warnings(action="ignore"):  # of a variance with no freedom
            try:
                result = apply(*operands)
            except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
                expected.failure = step, error
                return expected
            if step.value.level is Level.ROUGH:
                slacks = [expected.slacks.get(x.name) for x in step.operands]
                expected.slacks[name] = step.slack(apply, operands, slacks, result)
        call.record(step.value, result)
        if torch.is_tensor(result) and (
            any(x.name in expected.unsettled for x in step.operands)
            or (tensors and _is_unsettled(step, tensors, result))
        ):
            expected.unsettled.add(name)
    return expected
