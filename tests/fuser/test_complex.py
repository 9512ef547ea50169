"""Complex arithmetic, which fuses as pairs of reals."""

import pytest
import torch
from torch.testing import assert_close

import fuser
from tests.fuser.backend.oracle import assert_matches

pytestmark = pytest.mark.usefixtures("fresh")
PROGRAMS = {
    "product": lambda z, w, x: z * w,
    "with reals": lambda z, w, x: (z * x + 2 - x) * (1 + 2j),
    "alpha": lambda z, w, x: torch.sub(z, w, alpha=0.5j) + torch.add(x, z, alpha=3),
    "conjugate": lambda z, w, x: -(z * w.conj()) + z.conj_physical(),
    "spectrum": lambda z, w, x: ((z * w).abs() ** 2 + 1).log() + z.angle(),
    "polar": lambda z, w, x: torch.polar(x.abs(), x) * torch.complex(x, x * 2),
    "parts": lambda z, w, x: (z * w).real - (z + w).imag,
    "left to ATen": lambda z, w, x: (z / w).exp() * z,
    "wider": lambda z, w, x: z * x.double(),
}


@pytest.fixture(params=["jit", "backend"])
def compiled(request):
    torch.compiler.reset()
    return fuser.jit if request.param == "jit" else torch.compile(backend="fuser", dynamic=True)


def numbers(*shape):
    return torch.randn(shape, dtype=torch.complex64)


def rotary(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients_are_eagers(name, compiled):
    program = PROGRAMS[name]
    fast, inputs = compiled(program), [numbers(5, 37), numbers(37), torch.randn(5, 1)]
    assert_matches(fast, program, *inputs)
    tracked = [x.requires_grad_() for x in inputs]
    ours, eager = (
        torch.autograd.grad(run(*tracked).abs().sum(), tracked, materialize_grads=True)
        for run in (fast, program)
    )
    assert_close(ours, eager, rtol=1e-4, atol=1e-4)


def test_a_rotary_embedding_is_one_kernel(compiled):
    fast = compiled(rotary)
    for length in (9, 20):
        x, turns = torch.randn(3, length, 64).bfloat16(), numbers(length, 32)
        assert_close(fast(x, turns), rotary(x, turns), check_stride=True)
    assert (fuser.stats().kernels_compiled, fuser.stats().fallback_ops) == (1, 0)


def test_a_result_shares_no_memory_with_an_input(compiled):
    z = numbers(4, 6)
    before, results = z.clone(), compiled(lambda z: (z * 1, z + 0, z.abs()))(z)
    for result in results:
        result.zero_()
    assert z.equal(before)


def test_a_conjugated_or_transposed_input_is_read_as_it_is(compiled):
    fast, z = compiled(lambda z, w: z * w), numbers(6, 7)
    for other in (z.conj(), z.T.contiguous().T):
        assert_close(fast(other, z), other * z)


def test_infinite_parts_give_eagers_results(compiled):
    def program(z, w):
        return z * w, z + w, z.abs()

    parts = torch.tensor([0.0, 1.0, torch.inf, torch.nan])
    z, w = (
        torch.view_as_complex(x.contiguous())
        for x in torch.cartesian_prod(*[parts] * 4).split(2, 1)
    )
    for ours, eager in zip(compiled(program)(z, w), program(z, w)):
        assert_close(ours, eager, equal_nan=True)


def test_a_view_of_bits_keeps_what_it_saw_before_a_write():
    def program(x):
        bits = x.view(torch.int32).flip(0) >> 1
        x.mul_(2)
        return bits + x.view(torch.int32)

    assert_matches(fuser.jit(program), program, torch.randn(70))


def _add_in_place(z, x):
    y = z * 2
    y += 1
    return y


def _write_after_reshape(z, x):
    y = (z * 2).abs()
    y.reshape(-1).zero_()
    return y


@pytest.mark.parametrize(
    "program",
    [
        _add_in_place,
        _write_after_reshape,
        lambda z, x: z.mul_(2j),
        lambda z, x: z.real.mul_(2),
        lambda z, x: z[1:].copy_(z[0] * 3),
        lambda z, x: (z[1:], z.T, z.imag, torch.view_as_real(z)),
        lambda z, x: (torch.view_as_complex(x), x.view(torch.complex64)),
    ],
)
def test_writes_and_views_share_memory_as_in_eager(program):
    assert_matches(fuser.jit(program), program, numbers(4, 3).T, torch.randn(3, 2))


def test_an_exported_program_may_hold_complex_arithmetic(tmp_path):
    def program(x):
        return torch.fft.rfft(x).abs(), (x * 2).view(torch.int32) + 1

    fuser.export(
        fuser.jit(program), tmp_path / "program", fuser.TensorSpec([fuser.Range(2, 3), 16])
    )
    x = torch.randn(3, 16)
    assert_close(fuser.load(tmp_path / "program")(x), program(x))
