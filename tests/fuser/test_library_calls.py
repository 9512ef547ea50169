"""Ops that either front end leaves to PyTorch, in the shapes that their schemas can have."""

import numpy
import pytest
import torch
from torch.testing import assert_close

import fuser


@torch.library.custom_op("library_calls::nested", mutates_args=())
def nested(x: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    return x + 1, [x * 2, x * 3]


nested.register_fake(lambda x: (torch.empty_like(x), [torch.empty_like(x), torch.empty_like(x)]))


@torch.library.custom_op("library_calls::add_to_each", mutates_args=("tensors",))
def add_to_each(tensors: list[torch.Tensor], amount: int) -> None:
    for x in tensors:
        x.add_(amount)


def returns_a_list_among_its_results(x):
    a, (b, c) = torch.ops.library_calls.nested(x * 2)
    return a + b * c


def writes_a_list(x):
    a, b = x * 2, x + 1
    torch.ops.library_calls.add_to_each([a, b], x.size(0))
    return a * b


@pytest.mark.parametrize("function", [returns_a_list_among_its_results, writes_a_list])
@pytest.mark.parametrize("front_end", ["jit", "backend"])
def test_a_custom_op_matches_eager(front_end, function):
    fast = fuser.jit(function) if front_end == "jit" else torch.compile(function, backend="fuser")
    for rows in (3, 5):
        x = torch.randn(rows, 4)
        assert_close(fast(x), function(x))


def test_a_constant_keeps_its_layout_and_each_call_gets_its_own():
    columns = numpy.asfortranarray(numpy.arange(12.0).reshape(3, 4))
    fast = fuser.jit(lambda x: torch.tensor(columns))
    with torch.inference_mode():
        fast(torch.ones(1)).zero_()
    assert_close(fast(torch.ones(1)), torch.tensor(columns), check_stride=True)
