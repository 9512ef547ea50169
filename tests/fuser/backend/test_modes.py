"""The ways in which `torch.compile` can be called."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuser
from benchmarks.measure import peak_bytes
from fuser.demo.transformer import _Transformer
from tests.fuser.backend.oracle import assert_matches, check, fallbacks, graphs_traced


def block(x, weight):
    return F.layer_norm(F.gelu(x @ weight), weight.shape[1:]).softmax(-1)


def operands(rows=5, tracked=True):
    return torch.randn(rows, 7, requires_grad=tracked), torch.randn(7, 9, requires_grad=tracked)


@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (None, 2), (False, 3)])
def test_training_over_changing_sizes(dynamic, graphs):
    compiled = torch.compile(block, backend="fuser", dynamic=dynamic)
    for rows in (4, 6, 11):
        assert_matches(compiled, block, *operands(rows))
    assert graphs_traced() == graphs
    assert not fallbacks()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_results_carry_no_gradient_when_it_is_off(context):
    x, weight = operands()
    with context():
        result = torch.compile(block, backend="fuser")(x, weight)
        expected = block(x, weight)
    assert_close(result, expected)
    assert (result.requires_grad, result.is_inference()) == (False, expected.is_inference())


@pytest.mark.parametrize("tracked", [False, True])
def test_autocast_chooses_eagers_types(tracked):
    def mixed(x, weight):
        product = x @ weight
        with torch.autocast("cpu", enabled=False):
            exact = x @ weight
        return product.relu(), exact

    with torch.autocast("cpu", torch.bfloat16):
        compiled = torch.compile(mixed, backend="fuser")
        arguments = operands(tracked=tracked)
        assert_close(compiled(*arguments), mixed(*arguments))


def test_a_graph_break_gives_two_graphs():
    def branching(x, weight):
        y = (x @ weight).tanh()
        return y.exp() if y.sum() > 0 else y * 2

    check(branching, *operands(), dynamic=True)
    assert graphs_traced() == 2


def test_channels_last_is_kept():
    def stem(x, filters, scale):
        y = F.batch_norm(F.conv2d(x, filters), scale, scale.abs() + 1, scale, scale).relu()
        return y, F.group_norm(y, 2), F.adaptive_avg_pool2d(y, 1)

    x = torch.randn(2, 3, 6, 7).contiguous(memory_format=torch.channels_last)
    check(
        stem, x.double(), torch.randn(4, 3, 2, 2).double().requires_grad_(), torch.randn(4).double()
    )
    assert not fallbacks()


@pytest.mark.parametrize("tracked", [False, True])
def test_outputs_share_memory_as_in_eager(tracked):
    def views(x):
        y = x * 2
        return x.t(), x[1:], y, y[:, ::2], y.detach(), x * 2, x.clone(), x.diagonal(), None

    check(views, torch.randn(6, 9)[1:5, 2:8].requires_grad_(tracked), dynamic=True)


def test_a_float_argument_may_change():
    def scaled(x, scale):
        return (x / scale + scale).clamp(max=2.0)

    compiled = torch.compile(scaled, backend="fuser")
    for scale in (0.5, 0.25, 3.0, 7.5):
        assert_matches(compiled, scaled, torch.randn(4, 5), scale)
    assert graphs_traced() == 2
    assert not fallbacks()


@pytest.mark.parametrize("dynamic", [True, None])
def test_a_trace_for_one_float_is_not_taken_from_the_cache_for_another(dynamic):
    def scaled(x, scale):
        return x / scale, scale * 2

    compiled = torch.compile(scaled, backend="fuser", dynamic=dynamic)
    for scale in (0.5, 2.5, 3.5, 1.25):
        assert_matches(compiled, scaled, torch.randn(3, 4), scale)


def test_activation_checkpointing():
    check(lambda x, weight: checkpoint(block, x, weight, use_reentrant=False), *operands())


def test_a_backward_pass_may_run_twice():
    x, weight = operands()
    loss = torch.compile(block, backend="fuser")(x, weight).square().sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)
    assert_close(torch.autograd.grad(loss, x), first, rtol=0, atol=0)


def test_an_optimizer_step_matches_eager():
    def run(wrap):
        torch.manual_seed(0)
        weight = torch.nn.Parameter(torch.randn(5, 6))
        step = wrap(torch.optim.AdamW([weight], lr=0.1).step)
        for _ in range(3):
            weight.grad = torch.randn(5, 6)
            step()
        return weight

    assert_close(run(lambda step: torch.compile(step, backend="fuser")), run(lambda step: step))


def peak_memory(function, *arguments):
    function(*arguments)
    return peak_bytes(lambda: function(*arguments))


@pytest.mark.parametrize("training", [False, True])
def test_a_transformer_needs_no_more_memory_than_in_eager(training):
    model, tokens = _Transformer().requires_grad_(training), torch.randint(97, (4, 100))

    def step(forward):
        loss = forward(tokens).sum()
        return training and torch.autograd.grad(loss, list(model.parameters()))

    assert peak_memory(step, torch.compile(model, backend="fuser")) <= peak_memory(step, model)


def test_intermediates_are_freed_after_their_last_use():
    def chain(x):
        for _ in range(8):
            x = torch.fft.ifft(torch.fft.fft(x.tanh())).real.sort(-1).values
        return x

    x, compiled = torch.randn(64, 256), torch.compile(chain, backend="fuser")
    assert peak_memory(compiled, x) <= peak_memory(chain, x)


@pytest.mark.parametrize(
    "settings", [{"mode": "max-autotune"}, {"options": {"recompute": False, "cache_traces": False}}]
)
def test_settings_are_accepted(settings, programs):
    check(block, *operands(), **settings)
    assert [program.autotune for program in programs] == ["mode" in settings] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"autotun": True}}, "no option 'autotun'.*Did you mean 'autotune'"),
        ({"options": {"recompute": "yes"}}, "'recompute' must be True or False"),
        ({"mode": "fastest"}, "no mode 'fastest'"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message) as caught:
        torch.compile(block, backend="fuser", **settings)(*operands())
    assert isinstance(caught.value.inner_exception, fuser.FuserError)


def test_inputs_and_lines_are_the_users(programs):
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Linear(7, 7)

        def forward(self, tokens):
            return self.inner(tokens).sigmoid()

    with torch.no_grad():
        torch.compile(Scale(), backend="fuser")(torch.randn(2, 7))
    (part,) = programs[0].parts
    assert part.name == "Scale.forward"
    assert {spec.name for spec in part.graph.inputs} == {
        "tokens",
        "self.inner.weight",
        "self.inner.bias",
    }
    assert part.graph.nodes[-1].source.text == "return self.inner(tokens).sigmoid()"


def test_the_backend_needs_no_import():
    program = "import torch; print(torch.compile(lambda x: x + 1, backend='fuser')(torch.ones(1)))"
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert run.stdout.strip() == "tensor([2.])"


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_fake_tensors_give_fake_results_that_are_laid_out_as_eagers(place, programs):
    def function(x, scale):
        y = (x.t() * scale).softmax(0).sin()
        return y, y.unsqueeze(0), x.sum(1).double()

    compiled = torch.compile(function, backend="fuser", dynamic=True, fullgraph=True)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        for shape in (4, 33), (6, 5):
            x = torch.empty(shape, device=place)
            for ours, eager in zip(compiled(x, 0.3), function(x, 0.3), strict=True):
                facts = [
                    (type(y), y.device, y.dtype, y.shape, y.stride()[-1]) for y in (ours, eager)
                ]
                assert facts[0] == facts[1]
    assert [len(program.parts) for program in programs] == [1]
    assert not fuser.stats().kernels_compiled
