"""An error says what is wrong, which input and which line, and leaves the fusion working."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fuser
from concretize.graph import builder
from concretize.graph.ir import MAX_RANK

X, BIAS = torch.randn(4, 6), torch.randn(6)
GOOD = {"x": X, "bias": BIAS, "step": 1, "rows": 3}


@pytest.fixture
def fd():
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor([4, -1], name="x")
        bias = fd.define_tensor([-1], name="bias")
        step = fd.define_scalar(dtype=torch.int64, name="step")
        rows = fd.define_scalar(dtype=torch.int64, name="rows")
        shifted = x + bias
        stepped = shifted[::step]
        fd.add_output(fd.ops.reshape(stepped, [rows, -1]))
    return fd


MISTAKES = {
    "rank": ({"x": X[0]}, RuntimeError, "must have rank 2", "input 0 (`x`)", "x = fd.define_"),
    "dtype": ({"bias": BIAS.double()}, RuntimeError, "has float64", "1 (`bias`)", "bias = fd."),
    "device": ({"bias": BIAS.to("meta")}, RuntimeError, "on device meta", "(`bias`)", "bias = fd."),
    "fixed size": ({"x": X[1:]}, RuntimeError, "but has [3, 6]", "(`x`)", "x = fd.define_"),
    "number for a tensor": ({"bias": 1.0}, TypeError, "is float", "(`bias`)", "bias = fd."),
    "array for a tensor": ({"bias": BIAS.numpy()}, TypeError, "ndarray", "(`bias`)", "bias = fd."),
    "sparse": ({"bias": BIAS.to_sparse()}, TypeError, "sparse", "(`bias`)", "bias = fd."),
    "float for an int": ({"step": 1.0}, TypeError, "must be an int", "(`step`)", "step = fd."),
    "None for an int": ({"rows": None}, TypeError, "NoneType", "(`rows`)", "rows = fd."),
    "too many": ({"extra": 1}, TypeError, "expected 4 inputs, but got 5", "`rows`", "rows = fd."),
    "broadcast": (
        {"bias": BIAS[1:]},
        RuntimeError,
        "[4, 6] and [5]",
        "`bias` is input 1",
        "x + bias",
    ),
    "zero step": (
        {"step": 0},
        ValueError,
        "cannot be zero",
        "`step` is input 2, and was 0",
        "[::step]",
    ),
    "reshape": (
        {"rows": 5},
        RuntimeError,
        "24 is not a multiple of 5",
        "`rows` is input 3",
        "reshape(",
    ),
}


@pytest.mark.parametrize("warm", [False, True], ids=["first call", "later call"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_call_is_explained_and_does_no_harm(fd, mistake, warm):
    changes, builtin, *phrases = MISTAKES[mistake]
    if warm:
        fd.execute([*GOOD.values()])
    with pytest.raises(fuser.FuserError) as caught:
        fd.execute([*(GOOD | changes).values()])
    assert isinstance(caught.value, builtin)
    for phrase in (*phrases, "test_errors.py:"):
        assert phrase in str(caught.value)
    assert_close(fd.execute([*GOOD.values()]), [(X + BIAS).reshape(3, -1)])


def test_too_few_inputs_names_the_missing_ones(fd):
    with pytest.raises(fuser.FuserError, match=r"(?s)got 2.*input 2 is `step`.*step = fd\."):
        fd.execute([X, BIAS])


def test_inputs_must_come_in_a_list(fd):
    with pytest.raises(fuser.FuserError, match="must be a list or a tuple"):
        fd.execute(X)


def test_meta_tensors_concretize_but_do_not_run(fd):
    inputs = [X.to("meta"), BIAS.to("meta"), 1, 3]
    assert fd.concretize(inputs).ops == ["add", "set", "reshape"]
    with pytest.raises(fuser.FuserError, match="device meta"):
        fd.execute(inputs)


def test_an_unknown_target_lists_the_known_ones(fd):
    with pytest.raises(fuser.FuserError, match="cuda:sm_90"):
        fd.compile([*GOOD.values()], target="tpu")


def test_numpy_numbers_parameters_and_tuples_are_not_mistakes(fd):
    (result,) = fd.execute((torch.nn.Parameter(X), BIAS, np.int32(1), np.int64(3)))
    assert_close(result, (X + BIAS).reshape(3, -1))
    assert not result.requires_grad


MISUSES = {
    "Python cannot test it": lambda fd, x: bool(x.size(0) > 1),
    "no Python int": lambda fd, x: range(x.size(0)),
    "length is not known": lambda fd, x: list(x),
    "but got torch.Tensor": lambda fd, x: x + X,
    "belongs to another fusion": lambda fd, x: x + fuser.FusionDefinition().define_tensor([1]),
    "has 1 entries, but the rank is 2": lambda fd, x: fd.ops.slice(x, [0], [1]),
    "must be a list": lambda fd, x: fd.ops.reshape(x, 4),
    "an output must be a value": lambda fd, x: fd.add_output(X),
    "only a tensor input": lambda fd, x: fd.add_output(x, alias_input=x + 1),
    "the value is bool": lambda fd, x: fd.add_output(x > 0, alias_input=x),
    "a shape holds sizes": lambda fd, x: fd.define_tensor([-2]),
    "only after its `with` block": lambda fd, x: fd.execute([X]),
    f"at most {MAX_RANK} axes": lambda fd, x: fd.ops.reshape(x, [1] * (MAX_RANK + 1)),
}


@pytest.mark.parametrize("message", MISUSES)
def test_a_wrong_definition_is_refused_at_its_line_and_can_go_on(message):
    misuse = MISUSES[message]
    with fuser.FusionDefinition() as fd:
        x = fd.from_pytorch(X)
        with pytest.raises(fuser.FuserError, match=message) as caught:
            misuse(fd, x)
        fd.add_output(-x)
    assert f"test_errors.py:{misuse.__code__.co_firstlineno} " in str(caught.value)
    assert_close(fd.execute([X]), [-X])


def test_a_finished_definition_cannot_change(fd):
    with pytest.raises(fuser.FuserError, match="block has ended"):
        fd.define_tensor([-1])


def test_a_graph_past_the_limit_is_refused_as_it_is_defined(monkeypatch):
    monkeypatch.setattr(builder, "MAX_NODES", 100)
    with pytest.raises(fuser.FuserError, match="at most 100 nodes"), fuser.FusionDefinition() as fd:
        x = fd.from_pytorch(X)
        for _ in range(100):
            x = -x


def test_a_tensor_inside_vmap_is_refused_by_name():
    with fuser.FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1], name="row") * 2)
    with pytest.raises(fuser.FuserError, match=r"(?s)`row`.*no memory of its own"):
        torch.vmap(lambda row: fd.execute([row])[0])(torch.ones(2, 3))
