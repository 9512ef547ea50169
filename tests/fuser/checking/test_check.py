"""`FUSER_CHECK=1` raises on a difference from eager, and otherwise changes nothing."""

import time
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuser
from concretize.errors import MismatchError
from fuser.aten import LOWERINGS
from tests.fuser.jit.scenarios import like_eager

aten = torch.ops.aten


def compiled(function):
    return torch.compile(function, backend="fuser", options={"cache_traces": False})


both = pytest.mark.parametrize("fast", [fuser.jit, compiled], ids=["jit", "backend"])


@pytest.fixture(autouse=True)
def _checking(monkeypatch, _isolated, fresh):
    monkeypatch.setenv("FUSER_CHECK", "1")
    torch.compiler.reset()


@pytest.fixture
def wrong_cosine(monkeypatch):
    monkeypatch.setitem(LOWERINGS, aten.cos.default, LOWERINGS[aten.tanh.default])


@both
def test_a_difference_names_the_output_the_line_and_the_call(fast, wrong_cosine):
    def waves(x, scale):
        right = x * scale
        wrong = x.cos()
        return right, wrong

    with pytest.raises(MismatchError) as raised:
        fast(waves)(torch.zeros(2, 3), 2)
    message, line, call, site = str(raised.value).split("\n")
    assert "in `waves`, " in message and ("`output[1]`" in message or "(`wrong`)" in message)
    assert "6 of 6 elements differ. At [0, 0] it is 0.0, and eager's is 1.0" in message
    assert line.endswith("wrong = x.cos()") and "waves(x=float32[2, 3]" in call
    assert site.endswith("fast(waves)(torch.zeros(2, 3), 2)")


@both
def test_a_wrong_write_is_found_before_it_is_made(fast, wrong_cosine):
    x = torch.zeros(3)
    with pytest.raises(MismatchError, match="`x` after the call is not eager's"):
        fast(lambda x: x.copy_(x.cos() + 1).shape)(x)
    assert not x.any()


@both
def test_a_wrong_gradient_is_found(fast, wrong_cosine):
    with pytest.raises(MismatchError, match="the gradient of `x` is not eager's"):
        fast(lambda x: x.sin() * 2)(randn(3, requires_grad=True))


def test_a_wrong_tensor_in_an_attribute_is_found(wrong_cosine):
    state = types.SimpleNamespace()
    with pytest.raises(MismatchError, match=r"`state\.last` after the call"):
        fuser.jit(lambda x: setattr(state, "last", x.cos()))(torch.zeros(3))
    assert not vars(state)


def test_what_jit_cannot_see_is_found_on_a_hit(tmp_path):
    file = tmp_path / "scale"
    jitted = fuser.jit(lambda x: x * float(file.read_text()))
    file.write_text("2")
    jitted(torch.ones(2))
    for text, message in [("2.001", "elements differ"), ("two", "where eager raises ValueError")]:
        file.write_text(text)
        with pytest.raises(MismatchError, match=message):
            jitted(torch.ones(2))


def test_another_error_than_eagers_is_found(tmp_path, monkeypatch):
    def unlucky(*arguments):
        raise KeyError("ours")

    file = tmp_path / "scale"
    jitted = fuser.jit(lambda x, index: x[index] * float(file.read_text()))
    file.write_text("2")
    jitted(torch.ones(2), torch.tensor([1]))
    monkeypatch.setattr("fuser.service.plans.PlanCache.run", unlucky)
    file.write_text("two")
    with pytest.raises(MismatchError, match=r"raises KeyError.* where eager raises ValueError"):
        jitted(torch.ones(0), torch.zeros(0, dtype=torch.int64))


def test_a_fuser_error_of_another_type_names_eagers(tmp_path):
    file = tmp_path / "scale"
    jitted = fuser.jit(lambda x, n: float(file.read_text()) * x[n])
    file.write_text("2")
    jitted(torch.ones(2), 1)
    file.unlink()
    with pytest.raises(IndexError, match="eager raises FileNotFoundError"):
        jitted(torch.ones(2), 5)


def test_gradients_that_eager_cannot_take_are_said_to_be_unchecked():
    jitted, x = fuser.jit(lambda x: x.exp().add_(1)), randn(3, requires_grad=True)
    with pytest.warns(UserWarning, match=r"gradients of `<lambda>` are not checked.*in place"):
        assert_close(jitted(x), x.exp() + 1)


@both
def test_an_error_of_both_is_raised_as_usual(fast):
    with pytest.raises(IndexError):
        fast(lambda x, index: x[index] + 1)(randn(3), torch.tensor([5]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_is_no_difference(dtype):
    def function(x):
        centered = x - x.mean()
        return centered.sum(), (x * 1000 + 3).softmax(-1), (centered.exp() * 50).floor()

    fuser.jit(function)(randn(64, 500).to(dtype))


def test_memory_that_was_never_written_is_no_difference():
    def function(x):
        result = torch.empty(2, 500)
        result[0] = x
        return result

    fuser.jit(function)(randn(500))


@both
def test_it_runs_under_checkpointing(fast):
    x = randn(3, requires_grad=True)
    y = checkpoint(fast(lambda x: x.exp() * x), x, use_reentrant=False)
    assert_close(torch.autograd.grad(y.sum(), x)[0], x.exp() * (x + 1))


def test_views_of_one_tensor_are_copied_as_views():
    x = randn(4, requires_grad=True)
    y = x * 2
    fuser.jit(lambda a, b: (a * b).sum())(y[1:], y[:-1]).backward()
    assert_close(x.grad, torch.autograd.grad((4 * x[1:] * x[:-1]).sum(), x)[0])


def test_an_optimizer_steps_once():
    def train(wrap):
        weight = nn.Parameter(torch.ones(3))
        weight.grad = torch.ones(3)
        step = wrap(torch.optim.SGD([weight], lr=0.1, momentum=0.5).step)
        step(), step()
        return weight

    assert_close(train(compiled), train(lambda step: step))


def test_a_branch_on_data_is_checked():
    function = compiled(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)))
    assert_close(function(torch.ones(2)), torch.full((2,), 2.0).sin())


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.calls, self.times = 0, []

    def forward(self, x, part):
        part.mul_(2)
        return F.dropout(self.layers(x))


@both
def test_a_checked_call_happens_once(fast):
    def train(wrap):
        torch.manual_seed(0)
        model, x = Noisy(), randn(4, 3)
        run = wrap(model)
        for _ in range(2):
            run(x, torch.ones(2)).square().sum().backward()
        run(x, x[1])
        return x, model.state_dict(), [p.grad for p in model.parameters()], torch.rand(1)

    assert_close(train(fast), train(lambda model: model), rtol=1e-4, atol=1e-4)


@like_eager(traces=1)
def test_pythons_state_changes_once(fast):
    state = types.SimpleNamespace(calls=0, times=[], last=torch.zeros(2), total=torch.zeros(2))
    generator = torch.Generator().manual_seed(1)

    @fast
    def run(x, seen):
        state.calls += 1
        state.times.append(time.perf_counter())
        state.last = state.last + x
        state.total += torch.rand(2, generator=generator)
        seen.append(x * 2)

    for _ in range(2):
        run(torch.ones(2), seen := [])
        yield state.calls, len(state.times), state.last, state.total, seen


@both
def test_nothing_is_checked_when_it_is_off(fast, wrong_cosine, monkeypatch):
    monkeypatch.setenv("FUSER_CHECK", "0")
    assert not fast(lambda x: x.cos())(torch.zeros(3)).any()
