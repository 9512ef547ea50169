"""Inputs, outputs, `validate` and source, as nvFuser's scripts use them."""

import pytest
import torch
from torch.testing import assert_close

import fuser
from fuser.nvfuser import DataType, FusionDefinition, compute_tensor_descriptor


@pytest.fixture
def sums():
    with FusionDefinition() as fd:
        x = fd.define_tensor(sizes=[4, 4096], strides=[4096, 1])
        fd.add_output(fd.ops.sum(x, [1]))
        fd.add_output(fd.ops.mul(x, fd.define_scalar(0.1)))
    return fd


def test_validate_allows_a_long_sum_more_error_than_a_product(sums):
    x = torch.randn(3, 4096)
    assert_close(sums.validate([x], [x.sum(1) + 1e-4, x * 0.1]), sums.validate([x]))
    with pytest.raises(AssertionError, match=r"(?s)output 1 differs.*fd.ops.mul") as caught:
        sums.validate([x], [x.sum(1) + 1e-4, x * 0.1 + 1e-4])
    assert "output 0" not in str(caught.value)


@pytest.mark.parametrize(
    ("references", "message"),
    [
        (lambda x: [x.sum(1) + 0.01, x * 0.1], "output 0 differs in 3 of 3"),
        (lambda x: [x.sum(1) * torch.nan, x * 0.1], "its reference is nan"),
        (lambda x: [x.sum(1, True), x * 0.1], r"has shape \[3\], but its reference has \[3, 1\]"),
        (lambda x: [x.sum(1).double(), x * 0.1], "has dtype torch.float32"),
        (lambda x: [x.sum(1)], "2 outputs, but 1 references"),
        (lambda x: x, "must be a list"),
    ],
)
def test_validate_names_what_differs(sums, references, message):
    x = torch.randn(3, 4096)
    with pytest.raises(fuser.FuserError, match=message):
        sums.validate([x], references(x))


def test_repr_is_the_function_that_nvfuser_prints(sums):
    assert repr(sums).splitlines() == [
        "def nvfuser_fusion(fd : FusionDefinition) -> None :",
        "    tv0 = fd.define_tensor(shape=[-1, -1], contiguity=[True, True], dtype=DataType.Float,"
        " is_cpu=False)",
        "    tv1 = fd.ops.sum(tv0, dims=[1])",
        "    fd.add_output(tv1)",
        "    tv2 = fd.ops.mul(tv0, 0.100000)",
        "    fd.add_output(tv2)",
    ]


def test_repr_loses_no_digit_of_a_constant(run):
    def program(fd, x):
        return [fd.ops.add(x, value) for value in (1 / 3, -0.0, float("-inf"), 1e-300)]

    assert run(program, torch.zeros(1).double())[0].item() == 1 / 3


def test_a_repro_script_runs_on_inputs_with_the_same_strides(sums):
    x = torch.randn(10, 6).T[:, ::2]
    sums.execute([x], save_repro_inputs=True)
    scope = {}
    exec(sums.last_repro_script(), scope)
    assert scope["inputs"][0].stride() == x.stride()
    assert_close(scope["outputs"][0], scope["inputs"][0].sum(1))


def test_an_output_that_is_also_written_is_the_input(device):
    x, count = torch.ones(4, device=device, requires_grad=True), torch.tensor(2.0)
    with FusionDefinition() as fd:
        t, n = fd.from_pytorch(x), fd.from_pytorch(count)
        scaled = fd.ops.mul(t, n)
        fd.add_output(scaled)
        fd.add_output(scaled, t)
        fd.add_output(fd.ops.add(n, 1.0), alias_input=n)
    (result,) = fd.execute([x, count])
    assert result.data_ptr() == x.data_ptr()
    assert (x.tolist(), count.item()) == ([2.0] * 4, 3.0)


def test_sizes_and_strides_declare_only_the_axes_of_size_one():
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([5, 1], [1, 1], DataType.Int))
        fd.add_output(fd.define_tensor([5, 1], [True, None], DataType.Int))
    column = torch.zeros(5, 1, dtype=torch.int64)
    assert fd.execute([column[:2], column])[0].shape == (2, 1)
    for inputs in ([column.T, column], [column, column[:2]]):
        with pytest.raises(fuser.FuserError, match="must have shape"):
            fd.execute(inputs)


def test_a_descriptor_lists_contiguity_in_the_order_of_memory():
    assert compute_tensor_descriptor([3, 4, 5], [1, 0, 6]) == ([False, None, True], [0, 1, 2])


def _foreign():
    with FusionDefinition() as other:
        return other.define_tensor([-1])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda fd, x: fd.ops.brodcast_in_dim, "Did you mean `broadcast_in_dim`"),
        (lambda fd, x: fd.ops.scaled_mm, "does not offer it"),
        (lambda fd, x: fd.sched, "chooses every schedule"),
        (lambda fd, x: fd.ops.add(x), "add takes 2 operands, not 1"),
        (lambda fd, x: fd.ops.add(x, torch.ones(1)), "but got torch.Tensor"),
        (lambda fd, x: fd.ops.add(x, _foreign()), "another fusion"),
        (lambda fd, x: fd.ops.gather(x, 0, x), "`index` must be a tensor"),
        (lambda fd, x: fd.ops.reshape(x, shape=[1]), "reshape: .*new_shape"),
        (lambda fd, x: fd.ops.reshape(x, [2.0]), "`new_shape` must be a list of ints"),
        (lambda fd, x: fd.ops.sum(x, []), "`dims` is empty"),
        (lambda fd, x: fd.ops.cast(x, "half"), "`dtype` must be a member"),
        (lambda fd, x: fd.ops.cat([x, x], 0, True), "a result of `pad`"),
        (lambda fd, x: fd.define_tensor(sizes=[1]), "define_tensor: .*strides"),
        (lambda fd, x: fd.add_output(3), "must be a value of this fusion"),
        (lambda fd, x: fd.ops.where(x == 0, 1.0, x), "Use `fd.ops.eq`"),
        (lambda fd, x: x.size(0) != 2, "Use `fd.ops.eq`"),
        (lambda fd, x: fd.define_tensor([-1], DataType.Half), "Write `dtype=`"),
        (lambda fd, x: fd.ops.sum(x, [0], DataType.Double), "`keepdim` must be True or False"),
        (lambda fd, x: fd.ops.sum(x, True), "`dims` must be an axis"),
        (lambda fd, x: fd.ops.max(x, x), "`maximum`"),
        (lambda fd, x: fd.ops.view(x, [6]), "there is no op `view`"),
        (lambda fd, x: fd.fusion.ops.sum(x.held, [0], torch.float64), "Write `dtype=`"),
    ],
)
def test_a_mistake_is_named_with_its_line(mistake, message):
    with pytest.raises(fuser.FuserError, match=message) as caught, FusionDefinition() as fd:
        mistake(fd, fd.define_tensor([-1]))
    assert f"test_definition.py:{mistake.__code__.co_firstlineno} " in str(caught.value)


def test_a_cast_narrows_a_scalar():
    with FusionDefinition() as fd:
        x, given = fd.define_tensor([-1]), fd.define_scalar(None, DataType.Double)
        fd.add_output(fd.ops.mul(x, fd.ops.cast(given, DataType.BFloat16)))
        fd.add_output(fd.ops.mul(x, fd.ops.cast(fd.define_scalar(2**32 + 5), DataType.Int32)))
    assert [y.item() for y in fd.execute([torch.ones(1), 1.001])] == [1, 5]


def test_warm_up_and_export_point_to_the_fusion_underneath(sums, tmp_path):
    x = torch.ones(2, 3)
    for call in (lambda: fuser.warm_up(sums, x), lambda: fuser.export(sums, tmp_path / "f", x)):
        with pytest.raises(fuser.FuserError, match=r"`\.fusion` would do"):
            call()


def test_a_folder_named_torch_keeps_its_lines():
    code = compile("fd.ops.nothing", "/home/torch/project/model.py", "exec")
    with pytest.raises(fuser.FuserError, match=r"model\.py:1"), FusionDefinition() as fd:
        exec(code, {"fd": fd})
