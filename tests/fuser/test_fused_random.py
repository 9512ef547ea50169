import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuser

pytestmark = pytest.mark.usefixtures("fresh")
FRONT_ENDS = {
    "jit": fuser.jit(fuse_random=True),
    "backend": torch.compile(backend="fuser", dynamic=True, options={"fuse_random": True}),
}
VECTORS = [  # counter, key and first word, as published with Random123
    (0x00000000, 0x00000000, 0x00000000, 0x00000000, 0x6B200159),
    (0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFF, 0x1CB996FC),
    (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xC4923A9C),
]


@pytest.fixture(params=FRONT_ENDS)
def fused(request):
    torch.compiler.reset()
    return FRONT_ENDS[request.param]


def seeded(function, *args, seed=3):
    torch.manual_seed(seed)
    return function(*args)


def test_the_generator_gives_its_published_words(device):
    with fuser.FusionDefinition() as fd:
        words = [fd.define_tensor([-1], dtype=torch.int32) for _ in range(4)]
        fd.add_output(fd.ops.recorder.pointwise("threefry", *words))
    *inputs, expected = torch.tensor(VECTORS, device=device).T.int()
    assert fd.execute(inputs)[0].equal(expected)
    fd.validate(inputs)


def test_the_bits_are_the_same_for_any_back_end_layout_and_thread_count(monkeypatch):
    def draw(x):
        return seeded(fuser.jit(lambda x: torch.rand_like(x) + x, fuse_random=True), x)

    x, threads = torch.zeros(300, 301), torch.get_num_threads()
    expected, transposed = draw(x), draw(x.T.contiguous().T)
    assert transposed.equal(expected) and transposed.T.is_contiguous()
    try:
        torch.set_num_threads(3 if threads == 1 else 1)
        assert draw(x).equal(expected)
    finally:
        torch.set_num_threads(threads)
    monkeypatch.setenv("FUSER_TARGET", "triton")
    fuser.reset()
    assert draw(x[:3]).equal(expected[:3])


def draws(x, p):
    return (
        torch.rand(x.shape, dtype=x.dtype),
        torch.randn_like(x),
        torch.empty_like(x).uniform_(-2, 6),
        torch.empty_like(x).normal_(1, 3),
        torch.empty_like(x).bernoulli_(0.25),
        torch.bernoulli(p),
        F.dropout(x, 0.2),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_each_draw_has_its_distribution(fused, dtype):
    count = 200_000
    x, p = torch.ones(count, dtype=dtype), torch.full([count], 0.75, dtype=dtype)
    results = seeded(fused(draws), x, p)
    assert {result.dtype for result in results} == {dtype}
    unit, normal, wide, shifted, *coins = samples = [result.double() for result in results]
    assert unit.min() >= 0 and unit.max() < 1 and wide.min() >= -2 and wide.max() < 6
    quantiles = (torch.arange(count) + 0.5) / count
    rounding = 2 * torch.finfo(dtype).eps
    for cumulative in (unit, (wide + 2) / 8, *map(torch.special.ndtr, (normal, (shifted - 1) / 3))):
        assert (cumulative.sort().values - quantiles).abs().max() < 2 / count**0.5 + rounding
    for coin, chance in zip(coins, (0.25, 0.75, 0.8)):
        assert abs((coin != 0).double().mean() - chance) < 2 / count**0.5
    assert_close(results[-1].unique(), torch.tensor([0, 1.25], dtype=dtype))
    correlations = torch.stack([*samples, unit.roll(1)]).corrcoef() - torch.eye(len(samples) + 1)
    assert correlations.abs().max() < 5 / count**0.5
    assert fuser.stats().fallback_ops == 1  # the test of `p`


def test_it_follows_the_seed_and_moves_the_generator(fused):
    draw, x = fused(lambda x: x + torch.randn_like(x)), torch.zeros(50)
    first, second = seeded(draw, x), draw(x)
    assert seeded(draw, x).equal(first)
    assert (first != second).all() and (first != seeded(draw, x, seed=4)).all()


def test_dropout_add_and_layer_norm_are_one_kernel(fused):
    block = fused(lambda x, y: F.layer_norm(F.dropout(x, 0.1) + y, [40]))
    for rows in (7, 33):
        block(torch.randn(rows, 40), torch.randn(rows, 40))
    assert (fuser.stats().kernels_compiled, fuser.stats().fallback_ops) == (1, 0)


@pytest.mark.parametrize("again", [False, True], ids=["plain", "checkpoint"])
def test_the_backward_pass_draws_the_mask_again(fused, again):
    def drop(x):
        return F.dropout(x, 0.5) * 3

    step = fused(lambda x: checkpoint(drop, x, use_reentrant=False) if again else drop(x))
    x, saved = torch.ones(90, 100, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = step(x)
    torch.rand(3)
    y.sum().backward()
    assert x.grad.equal(y.detach()) and 0 < y.count_nonzero() < y.numel()
    assert not any(t.shape == x.shape and t.data_ptr() != x.data_ptr() for t in saved)


def test_the_check_draws_as_kernels_do(fused, monkeypatch):
    monkeypatch.setenv("FUSER_CHECK", "1")
    fuser.reset()
    x = torch.randn(9, 11, requires_grad=True)
    assert len(fused(draws)(x, torch.rand(5))) == 7


def test_a_generator_of_ones_own_keeps_eagers_numbers():
    def draw(x, generator):
        return x.clone().normal_(generator=generator)

    x, generators = torch.zeros(9), [torch.Generator().manual_seed(1) for _ in range(2)]
    assert fuser.jit(draw, fuse_random=True)(x, generators[0]).equal(draw(x, generators[1]))


@pytest.mark.parametrize(
    "bad",
    [
        lambda x: torch.bernoulli(x + 2),
        lambda x: x.clone().bernoulli_(1.5),
        lambda x: x.clone().uniform_(2, 1),
        lambda x: x.clone().normal_(0, -1),
    ],
)
def test_what_eager_refuses_raises(bad):
    with pytest.raises(RuntimeError):
        fuser.jit(bad, fuse_random=True)(torch.zeros(4))


def test_a_copy_of_a_module_keeps_the_option():
    model, x = fuser.jit(torch.nn.Dropout(0.5), fuse_random=True), torch.ones(200)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert seeded(twin, x).equal(seeded(model, x))
    assert not seeded(model.__wrapped__, x).equal(seeded(model, x))
    with pytest.raises(fuser.FuserError, match="`fuse_random` must be True or False"):
        fuser.jit(model, fuse_random=1)
