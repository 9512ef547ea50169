import pytest
import torch
from torch.testing import assert_close

import fuser
from fuser.reference.evaluate import evaluate
from fuser.reference.validate import validate


@pytest.fixture
def fd():
    """Gives a fresh tensor, a view and a size, and shifts `x` in place."""
    with fuser.FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1], name="y")
        fd.add_output(fd.ops.exp(x) * y)
        fd.add_output(y[1:])
        fd.add_output(x.size(0))
        fd.add_output(fd.ops.slice_scatter(x, x[:-1], 0, 1), alias_input=x)
    return fd


def test_a_right_fusion_passes_and_leaves_inputs_that_share_memory_unchanged(fd, device):
    memory = torch.randn(5, 5, device=device)
    before = memory.clone()
    fd.validate([memory[1:, 1:], memory[:4, :4].T])
    assert torch.equal(memory, before)
    assert memory._version == 0


def _nudged(outputs, inputs):
    outputs[0][1, 2] *= 1 + 1e-4


def _not_a_number(outputs, inputs):
    outputs[0][0, 0] = torch.nan


def _replaced(number, change):
    return lambda outputs, inputs: outputs.__setitem__(number, change(outputs[number]))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (_nudged, r"output 0 differs in 1 of 12 elements. The first, at \[1, 2\]"),
        (_not_a_number, "is nan, but eager gives"),
        (_replaced(0, torch.Tensor.double), r"is float64\[3, 4\], but eager gives float32"),
        (_replaced(0, lambda x: x[1:]), r"is float32\[2, 4\], but eager gives float32\[3, 4\]"),
        (_replaced(0, lambda x: x.T.contiguous().T), r"has strides \(1, 3\)"),
        (_replaced(1, torch.clone), "of its own, but in eager it starts 16 bytes into input 1"),
        (_replaced(2, float), "is the float 3.0, but eager gives the int 3"),
        (lambda outputs, inputs: inputs[0][0].zero_(), r"input 0 \(`x0`\) differs in 4 of 12"),
        (lambda outputs, inputs: inputs[1][0].zero_(), r"input 1 \(`y`\) was changed"),
    ],
)
def test_each_kind_of_fault_is_named(fd, fault, message):
    def execute(inputs):
        outputs = evaluate(fd._graph, inputs)
        fault(outputs, inputs)
        return outputs

    with pytest.raises(fuser.FuserError, match=message):
        validate(fd._graph, [torch.rand(3, 4), torch.rand(3, 4) + 1], execute)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_sums_that_cancel_raise_no_false_alarm(dtype):
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor([-1], dtype=dtype)
        fd.add_output(fd.ops.sum(fd.ops.tanh(x)))
        fd.add_output(fd.ops.sum(x - fd.ops.mean(x)))
    for length in range(100, 3000, 41):
        fd.validate([torch.randn(length).to(dtype)])


def test_the_reference_does_not_recurse():
    with fuser.FusionDefinition() as fd:
        y = fd.define_tensor([-1], dtype=torch.int64)
        for _ in range(2000):
            y = y[::-1] + 1
        fd.add_output(y)
    assert_close(evaluate(fd._graph, [torch.arange(3)]), [torch.arange(3) + 2000])


def test_meta_tensors_are_refused(fd):
    with pytest.raises(fuser.FuserError, match="meta tensors have none"):
        fd.validate([torch.empty(2, 2, device="meta")] * 2)
