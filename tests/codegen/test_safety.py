"""No input makes a kernel trap, or touch memory outside its tensors."""

import ctypes
import mmap
import sys

import pytest
import torch

import fuser
from tests.codegen.test_in_place import assert_updates, define_update
from tests.eager import assert_like_eager, check, define

INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)


@pytest.fixture(params=["cpu", "interpreter"])
def host(request, monkeypatch):
    """The back ends that can raise. On a GPU these faults are device asserts."""
    if request.param == "interpreter":
        monkeypatch.setenv("FUSER_TARGET", "triton")


def guarded(x, at_end):
    """A copy of `x` that ends or begins at a page which may not be touched."""
    pages = -(-x.nbytes // mmap.PAGESIZE)
    memory = torch.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), dtype=torch.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(memory.data_ptr() + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = (pages + 1) * mmap.PAGESIZE - x.nbytes if at_end else mmap.PAGESIZE
    return memory[start : start + x.nbytes].view(x.dtype).view(x.shape).copy_(x)


READERS = {
    "pointwise": lambda o, x: x + x,
    "stepped": lambda o, x: x[:, ::2] + 1,
    "reversed": lambda o, x: o.flip(x, [0, 1]),
    "transposed": lambda o, x: o.contiguous(o.transpose(x, 0, 1)),
    "rows": lambda o, x: o.amax(x, 1),
    "columns": lambda o, x: o.amax(x, 0),
    "scan": lambda o, x: o.cumsum(x, 1),
    "pad": lambda o, x: o.pad(x, [40, 40, 2, 2]),
    "cat": lambda o, x: o.cat([x, x[:, :1], x], 1),
    "gather": lambda o, x: x[:, o.iota(x.size(1), -1, -1)],
}
SHAPES = ((2, 3), (3, 17), (19, 33), (67, 5))
needs_mprotect = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")


@needs_mprotect
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("name", READERS)
def test_no_load_crosses_a_guard_page(name, dtype):
    fd = define(READERS[name], torch.ones(1, 1, dtype=dtype))
    for shape in SHAPES:
        for at_end in (True, False):
            assert_like_eager(fd, READERS[name], guarded(torch.randint(3, shape).to(dtype), at_end))


@needs_mprotect
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float64], ids=str)
def test_no_store_crosses_a_guard_page(dtype):
    for program in (
        lambda o, x, y: [x + 1],
        lambda o, x, y: [o.transpose(y, 0, 1)],
        lambda o, x, y: [x - o.amax(x, 1, True)],
        lambda o, x, y: [x - o.amax(x, 0, True)],
    ):
        fd = define_update(program, *[torch.ones(1, 1, dtype=dtype)] * 2)
        for shape in SHAPES:
            for at_end in (True, False):
                x, y = (torch.randint(3, s).to(dtype) for s in (shape, shape[::-1]))
                assert_updates(fd, program, guarded(x, at_end), y)


BAD_INDICES = (5, -6, 2**31, 2**40, 2**63 - 1, -(2**63))


@pytest.mark.parametrize(
    "program",
    [
        lambda o, x, i: x[i],
        lambda o, x, i: o.sum(o.embedding(i, x), 1),
        lambda o, x, i: o.index_select(o.exp(x), 1, i),
        lambda o, x, i: o.gather(x, 1, i[None]),
        lambda o, x, i: o.index_put(x, [i], 1.0, True),
        lambda o, x, i: o.scatter(x, 1, i[None], 1.0),
    ],
)
def test_an_index_out_of_range_raises_and_the_fusion_still_works(program, host):
    x, good = torch.randn(5, 5), torch.tensor([1, 4, 0])
    fd = define(program, x, good)
    for bad in BAD_INDICES:
        with pytest.raises(IndexError, match=r"(?s)out of range.*test_safety\.py"):
            fd.execute([x, torch.tensor([1, bad, 0])])
    assert_like_eager(fd, program, x, good)


def test_a_negative_index_wraps_only_where_eagers_does(host):
    x, index = torch.randn(5, 5), torch.tensor([-1])
    check(lambda o, x, i: x[i], x, index)
    with pytest.raises(IndexError):
        define(lambda o, x, i: o.embedding(i, x), x, index).execute([x, index])


def test_a_write_at_a_bad_index_changes_nothing():
    memory = torch.zeros(15)
    fd = define_update(lambda o, x, i: [o.index_put(x, [i], 1.0)], memory, torch.tensor([0]))
    for bad in BAD_INDICES:
        with pytest.raises(IndexError):
            fd.execute([memory[5:10], torch.tensor([0, bad, 1])])
    assert not memory.any()


DIVISIONS = {
    "floor": lambda o, a, b: a // b,
    "trunc": lambda o, a, b: o.div(a, b, rounding_mode="trunc"),
    "remainder": lambda o, a, b: a % b,
    "fmod": lambda o, a, b: o.fmod(a, b),
}


@pytest.mark.parametrize("name", DIVISIONS)
def test_integer_division_by_zero_raises(name, host):
    a, b = torch.arange(1, 38), torch.arange(-30, 7)
    for divisor in (b, 0):
        with pytest.raises(RuntimeError, match="ZeroDivisionError") as caught:
            define(DIVISIONS[name], a, divisor).execute([a, divisor])
        assert isinstance(caught.value, fuser.FuserError)


def test_a_padded_or_spare_lane_does_not_divide_by_zero(device):
    a = torch.arange(1, 20)
    check(lambda o, a: o.pad(100 // a, [20, 20], 7), a, device=device)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_dividing_the_least_integer_by_minus_one_wraps(dtype, device):
    least = torch.iinfo(dtype).min
    a, b = (torch.tensor([n] * 3, dtype=dtype, device=device) for n in (least, -1))
    fd = define(lambda o, a, b: [divide(o, a, b) for divide in DIVISIONS.values()], a, b)
    assert [result[0].item() for result in fd.execute([a, b])] == [least, least, 0, 0]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_division_is_exact_on_both_sides_of_32_bits(dtype, device):
    limits = torch.iinfo(dtype)
    near = (
        sign * 2**n + d for n in (2, 7, 15, 24, 31, 32, 53) for sign in (1, -1) for d in (-1, 0, 1)
    )
    numbers = [n for n in (*near, 1, limits.min, limits.max) if n and limits.min <= n <= limits.max]
    fd = None
    for most in (2**31 - 1, limits.max):  # whole vectors that fit in 32 bits, and mixed ones
        values = torch.tensor([n for n in numbers if -most - 1 <= n <= most], dtype=dtype)
        a, b = (x.contiguous() for x in torch.cartesian_prod(values, values).unbind(1))
        inputs = [a.to(device), b.to(device)]
        fd = fd or define(lambda o, a, b: [f(o, a, b) for f in DIVISIONS.values()], *inputs)
        expected = [a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b)]
        assert [x.tolist() for x in fd.execute(inputs)] == [x.tolist() for x in expected]


@pytest.mark.parametrize("length", [9, 15, 16, 1000])
def test_a_running_count_of_a_mask_passes_the_range_of_a_byte(length, device):
    mask = torch.rand(300, length) < 0.9
    check(lambda o, mask: o.cumsum(mask, 1), mask, device=device)


def test_a_scalar_too_large_for_a_kernel_is_refused():
    fd = check(lambda o, x, n: x + n, torch.arange(3), 1)
    with pytest.raises(fuser.FuserError, match="does not fit int64"):
        fd.execute([torch.arange(3), 2**63])


def test_huge_steps_and_widths_do_not_overflow(device):
    x = torch.randn(3, 5)
    check(lambda o, x, step: o.exp(x)[::step, ::step] * 2, x, 2**62, device=device)
    fd = define(lambda o, x, w: o.pad(x, [w, 0])[:, w - 1 :] + 1, x, 0)
    (result,) = fd.execute([x.to(device), 2**40])
    torch.testing.assert_close(result.cpu(), torch.nn.functional.pad(x, [1, 0]) + 1)


def test_a_result_too_large_to_allocate_raises():
    fd = define(lambda o, n: o.full([n, n], 1.0), 0)
    for n in (2**25, 2**31, 2**32, 2**62):
        with pytest.raises((RuntimeError, MemoryError)):
            fd.execute([n])


def test_more_than_2_to_the_31_elements_are_counted():
    x = torch.ones(1, 2**16, dtype=torch.int8).expand(2**15 + 1, -1)
    assert define(lambda o, x: o.sum(x), x).execute([x])[0].item() == 2**31 + 2**16


@needs_mprotect
def test_addresses_beyond_2_to_the_32_are_reached():
    """The pages in between are never touched, so they cost nothing."""
    x = torch.frombuffer(mmap.mmap(-1, 2**32 + 64, mmap.MAP_PRIVATE), dtype=torch.int8)
    x[2**31], x[2**32], x[-1] = 3, 5, 7
    index = torch.tensor([2**31, 2**32, -1])

    def program(o, x, i):
        flat = o.reshape(o.reshape(x, [-1, 64]) + 1, [-1])
        return [x[i], x[:: 2**31] + 0, x[-2:] + 0, flat[i], o.argmax(x[:: 2**30])]

    results = define(program, x, index).execute([x, index])
    assert [r.tolist() for r in results] == [[3, 5, 7], [0, 3, 5], [0, 7], [4, 6, 8], 4]
