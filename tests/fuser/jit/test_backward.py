"""What the backward pass must leave out, draw again, or record though the caller would not."""

import signal
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch import set_rng_state as imported_set_rng_state
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import fuser
from tests.fuser.backend.oracle import assert_matches


class Both(torch.autograd.Function):
    """Its backward is not linear, as that of an auxiliary loss is not."""

    @staticmethod
    def forward(ctx, x, w):
        return x * 2, w * 3

    @staticmethod
    def backward(ctx, of_x, of_w):
        return of_x * 2, of_w.exp()


class Constant(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w):
        ctx.save_for_backward(w)
        return w.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] + 7


def with_a_write(x, w):
    y = x * 2
    y[0] = w.sqrt()
    return y[1:].sum(), y, w.log()


SEVERAL = {
    "a norm at zero": lambda x, w: ((x * 2).sum(), (x * x).sum().sqrt(), (w * 3).sum()),
    "loss and logits": lambda x, w: (F.cross_entropy(x * w, x.argmax(1)), x * w, (x / w).mean()),
    "a log of zero": lambda x, w: (x + w, x.log() * w, w.reciprocal()),
    "parts of a split": lambda x, w: (*(x + w).sqrt().chunk(2, 1)[::-1], w.exp()),
    "statistics": lambda x, w: (*torch.var_mean(x + w, 1), (x * w).std()),
    "views": lambda x, w: (x.t(), w[1:], (x @ w).rsqrt()),
    "a call": lambda x, w: (x.sort().values, w.cumprod(0), x.sum() / w.sum()),
    "a custom function": lambda x, w: (*Both.apply(x, w), x.sqrt()),
    "a constant gradient": lambda x, w: (x * w, Constant.apply(w), Constant.apply(x)),
    "a write": with_a_write,
}


@pytest.mark.parametrize("name", SEVERAL)
def test_an_output_without_a_gradient_adds_none(name, traces):
    function, jitted = SEVERAL[name], fuser.jit(SEVERAL[name])
    for used in [(0,), (1,), (2,), (0, 2), (0, 1, 2)]:
        found = []
        for candidate in (jitted, function):
            x, w = torch.zeros(3, 4, requires_grad=True), torch.arange(4.0, requires_grad=True)
            outputs = candidate(x, w)
            sum(outputs[n].sum() for n in used).backward()
            found.append((x.grad, w.grad))
        assert_close(*found, equal_nan=True)
    assert traces() == 1


def test_warm_up_covers_a_loss_beside_an_unused_output():
    jitted = fuser.jit(lambda x: ((x * x).sum(), x.exp()))
    fuser.warm_up(jitted, randn(3, 4, requires_grad=True))
    before = fuser.stats()
    jitted(randn(3, 4, requires_grad=True))[0].backward()
    assert fuser.stats() == before


def saved(function, *arguments, **options):
    return checkpoint(function, *arguments, use_reentrant=False, **options)


def noisy(x):
    return F.dropout(x.sin()) * torch.rand_like(x)


def forked(x):
    with torch.random.fork_rng():
        first = noisy(x)
    return first + noisy(x * 2)


def rewound(x):
    state = torch.get_rng_state()
    first = noisy(x)
    torch.set_rng_state(state)
    return first, noisy(x + 1), state


STATE = torch.Generator().manual_seed(5).get_state()


def from_a_kept_state(x):
    torch.set_rng_state(STATE)
    return noisy(x)


def sets_and_draws_nothing(x):
    imported_set_rng_state(STATE)
    return x * 2


LAYERS = nn.Sequential(nn.Dropout(0.3), nn.Tanh(), nn.Dropout(0.6), nn.Sigmoid())
RANDOM = {
    "dropout": lambda x: saved(F.dropout, x),
    "two blocks": lambda x: saved(noisy, noisy(saved(noisy, x))),
    "nested": lambda x: saved(lambda y: saved(noisy, F.dropout(y)).exp(), x),
    "fresh numbers": lambda x: saved(noisy, x, preserve_rng_state=False),
    "a sequence": lambda x: checkpoint_sequential(LAYERS, 2, x, use_reentrant=False),
    "two results": lambda x: saved(lambda y: (noisy(y), y.cos()), x),
    "nothing random": lambda x: saved(torch.tanh, x),
    **{f.__name__: f for f in (forked, rewound, from_a_kept_state, sets_and_draws_nothing)},
}


@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
def test_the_generator_is_saved_and_restored_as_in_eager(name, trains, traces):
    function, jitted = RANDOM[name], fuser.jit(RANDOM[name])
    for seed in (1, 2, 3):
        x, found = randn(4, 9, requires_grad=trains), []
        for candidate in (jitted, function):
            torch.manual_seed(seed)
            outputs = tree_leaves(candidate(x))
            between = torch.rand(3)
            grads = torch.autograd.grad(outputs[0].sum(), x) if trains else ()
            found.append((outputs, between, grads, torch.get_rng_state()))
        assert_close(*found)
    assert traces() <= 2  # the first `checkpoint` of a process fills a table


GENERATOR = torch.Generator()


def by_the_generator(x):
    GENERATOR.set_state(STATE)
    return x * torch.rand(x.shape, generator=GENERATOR)


def seeded(x):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return noisy(x)


@pytest.mark.parametrize(
    "function, words",
    [
        (by_the_generator, "torch.set_rng_state"),
        (seeded, "manual_seed"),
        (lambda x: checkpoint(noisy, x, use_reentrant=True), "use_reentrant=False"),
    ],
)
def test_a_use_of_the_generator_that_cannot_be_followed_is_refused(function, words):
    before = torch.get_rng_state()
    with pytest.raises(fuser.FuserError, match=words):
        fuser.jit(function)(torch.ones(4, requires_grad=True))
    assert torch.random.default_generator is torch.default_generator
    assert_close(torch.get_rng_state(), before)


def test_another_thread_gets_the_real_state_during_a_trace():
    found = []

    def function(x):
        thread = threading.Thread(target=lambda: found.append(torch.get_rng_state()))
        thread.start()
        thread.join()
        return x * 2

    fuser.jit(function)(torch.ones(2))
    assert_close(found[0], torch.get_rng_state())


def doubled(x):
    with torch.enable_grad():
        return x * 2


@torch.enable_grad()
def decorated(x):
    return x.sin(), x.detach().cos()


def partly(x):
    outside = x * 3
    with torch.set_grad_enabled(True):
        return outside, outside * x


def forces(x):
    with torch.enable_grad():
        position = x.detach().requires_grad_()
        return torch.autograd.grad((position**3).sum(), position)[0]


def of_its_argument(x):
    with torch.enable_grad():
        return torch.autograd.grad(x.sin().sum(), x)[0] if x.requires_grad else x + 1


@pytest.mark.parametrize("function", [doubled, decorated, partly, forces, of_its_argument])
def test_a_function_may_turn_gradients_on(function):
    jitted = fuser.jit(function)
    for caller, wanted in [(True, False), (False, True), (False, False), (True, True)]:
        found = []
        for candidate in (jitted, function):
            x = torch.arange(3.0, requires_grad=wanted)
            with torch.set_grad_enabled(caller):
                outputs = tree_leaves(candidate(x))
                assert torch.is_grad_enabled() is caller
            grads = [
                y.requires_grad and torch.autograd.grad(y.sum(), x, None, True) for y in outputs
            ]
            found.append((outputs, grads))
        assert_close(*found)


def test_inference_mode_outranks_enable_grad():
    jitted, x = fuser.jit(doubled), randn(3, requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode, torch.no_grad):
        with mode():
            assert jitted(x).requires_grad == doubled(x).requires_grad


def raised_in_place(x, p):
    y = x + 0
    y **= p
    return y.pow_(p)


POWERS = {
    "exponent": lambda x, p: x**p,
    "base": lambda x, p: p**x,
    "by name": lambda x, p: torch.pow(x, exponent=p) + torch.pow(p, x) + x.pow(p + 1),
    "focal": lambda x, p: -((1 - x.sigmoid()) ** p) * F.logsigmoid(x),
    "size": lambda x, p: x ** x.size(0) + x.size(0) ** -x,
    "in place": raised_in_place,
}


@pytest.mark.parametrize("name", POWERS)
def test_a_number_may_be_an_exponent_or_a_base(name, traces):
    function, jitted = POWERS[name], fuser.jit(POWERS[name])
    x = torch.tensor([0.0, 0.5, 1.5, -0.75], requires_grad=True)
    for p in (2, 3, 1, 1.5, 0.5, 2.5):
        assert_matches(jitted, function, x, p)
    assert traces() == 2  # for ints and for floats
    for p in (0, 0.0):
        assert_matches(jitted, function, x, p)


VIEWS = {
    "flat": lambda y, n: y.add_(1).view(-1),
    "transposed": lambda y, n: y.zero_().t(),
    "moving": lambda y, n: (
        y.mul_(y.cos().detach())[n:, None, : y.size(1) - n],
        y.unbind(1)[1] * 2,
    ),
    "detached": lambda y, n: (y.exp_().detach()[n], y.diagonal()),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_of_an_input_is_returned_after_a_write_with_a_gradient(name):
    function, jitted = VIEWS[name], fuser.jit(VIEWS[name])
    for n in (1, 2):
        x, found = randn(4, 5, requires_grad=True), []
        for candidate in (jitted, function):
            y = x * 2
            outputs = tree_leaves(candidate(y, n))
            assert outputs[0].untyped_storage().data_ptr() == y.data_ptr()
            loss = sum(output.square().sum() for output in outputs) + y.sin().sum()
            found.append((outputs, y, torch.autograd.grad(loss, x)))
        assert_close(*found, check_stride=True)


def test_a_write_with_a_gradient_to_one_of_two_views_of_a_base():
    def function(x, y):
        y.mul_(0.5)
        return F.gelu(x), x.t()

    found, leaf = [], randn(4, 3, requires_grad=True)
    for candidate in (fuser.jit(function), function):
        base = leaf * 2
        loss = sum(output.sum() for output in candidate(base[:2], base[2:])) + base.sin().sum()
        found.append(torch.autograd.grad(loss, leaf))
    assert_close(*found)
    assert fuser.stats().fallback_ops == 1


def test_the_backward_pass_does_not_read_an_input_that_was_overwritten_through_another():
    def function(w, scores, same):
        y = w.masked_fill(scores < 0, 0)
        same.neg_()
        return y

    scores = randn(8)
    assert_matches(fuser.jit(function), function, randn(8, requires_grad=True), scores, scores[:])


@pytest.mark.parametrize("presses, reached", [(1, ["pressed"]), (2, [])])
def test_ctrl_c_takes_effect_at_the_next_op_or_when_pressed_again(presses, reached, capsys):
    def function(x):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        print("pressed")
        y = x * 2
        print("finished")
        return y

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fuser.jit(function)(randn(3, requires_grad=True))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert capsys.readouterr().out.split() == reached


INTERRUPTED = """
import os, signal, sys, torch, fuser

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

class Interrupter:
    '''Presses Ctrl-C during the imports that autograd makes from C++.'''

    def find_spec(self, name, path, target=None):
        if name == "torch.distributed.tensor":
            sys.meta_path.remove(self)
            os.kill(os.getpid(), signal.SIGINT)

jitted, x = fuser.jit(lambda x: x.sin().sum()), torch.zeros(3, requires_grad=True)
sys.meta_path.insert(0, interrupter := Interrupter())
try:
    jitted(x)
    print("never pressed" if interrupter in sys.meta_path else "lost")
except KeyboardInterrupt:
    print("interrupted")
print(torch.autograd.grad(jitted(x), x)[0].tolist())
"""


def test_ctrl_c_during_the_first_gradient_trace_raises_and_does_no_harm():
    run = subprocess.run([sys.executable, "-c", INTERRUPTED], capture_output=True, text=True)
    assert run.stdout.splitlines() == ["interrupted", "[1.0, 1.0, 1.0]"], run.stderr[-2000:]


@pytest.mark.parametrize("uses_the_copy", [False, True])
def test_what_was_overwritten_gets_zeros_only_if_the_loss_reads_its_new_value(uses_the_copy):
    def overwrite(x, y):
        y.copy_(x)
        return x + 2

    def gradients(function):
        leaves = [torch.ones(3, requires_grad=True) for _ in range(2)]
        x, y = (leaf.clone() for leaf in leaves)
        loss = function(x, y).sum()
        return torch.autograd.grad(
            loss + y.sum() if uses_the_copy else loss, leaves, allow_unused=True
        )

    torch.testing.assert_close(gradients(fuser.jit(overwrite)), gradients(overwrite))


class _IgnoresSecond(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return x + y

    @staticmethod
    def backward(ctx, grad):
        return grad, None


@pytest.mark.parametrize(
    "second", [lambda x, y: (y * 2).copy_(x), _IgnoresSecond.apply], ids=["zeros", "None"]
)
def test_an_input_that_only_an_unused_output_depends_on_gets_what_eager_gives(second):
    def function(x, y):
        return y.log(), second(x, y)

    x, y = torch.ones(3, requires_grad=True), torch.zeros(3, requires_grad=True)
    runs = (run(x, y)[1].sum() for run in (fuser.jit(function), function))
    assert_close(*(torch.autograd.grad(loss, (x, y), allow_unused=True) for loss in runs))


@pytest.mark.parametrize("op", [lambda x: x // 2, lambda x: torch.special.zeta(x, 2)])
def test_a_missing_derivative_raises_only_if_the_loss_needs_it(op):
    x = torch.tensor([3.0, 5.0], requires_grad=True)
    square, other = fuser.jit(lambda x: (x * x, op(x)))(x)
    assert_close((other, *torch.autograd.grad(square.sum(), x)), (op(x), 2 * x))
    with pytest.raises(RuntimeError, match="derivative for"):
        other.sum().backward()
