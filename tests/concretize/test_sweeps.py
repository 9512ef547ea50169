"""Every small slice, pad and reshape, each through one definition so that plans are reused."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

import fuser
from tests.eager import assert_like_eager, define

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps recompiling")

BOUNDS = [*range(-7, 8), 2**62, -(2**62)]
STEPS = (1, 2, 3, -1, -2, -3)


def _three_ways(move):
    """As an output, as a view that a kernel reads, and as an index map of an intermediate."""
    return lambda o, x, *rest: [move(o, x, *rest), -move(o, x, *rest), -move(o, x + 10, *rest)]


def _assert_three_ways(results, expected, shifted, case):
    assert [r.tolist() for r in results] == [t.tolist() for t in (expected, -expected, -shifted)], (
        case
    )
    assert all(result.shape == expected.shape for result in results), case


@pytest.mark.parametrize("extent", range(6))
def test_every_slice_equals_pythons(extent):
    x = torch.arange(extent)
    fd = define(_three_ways(lambda o, x, a, b, step: x[a:b:step]), x, 0, 0, 1)
    for a, b, step in product(BOUNDS, BOUNDS, STEPS):
        expected = torch.tensor(range(extent)[a:b:step], dtype=torch.int64)
        _assert_three_ways(fd.execute([x, a, b, step]), expected, expected + 10, (a, b, step))


def test_every_slice_with_a_missing_bound_equals_pythons():
    fd = define(lambda o, x, i, step: [x[i::step], x[:i:step], x[::step]], torch.arange(1), 0, 1)
    for extent, i, step in product(range(6), BOUNDS, STEPS):
        items = list(range(extent))
        results = fd.execute([torch.arange(extent), i, step])
        assert [r.tolist() for r in results] == [items[i::step], items[:i:step], items[::step]]


def test_every_slice_with_constant_bounds_has_pythons_length():
    for a, b, step in product([None, -6, -2, 0, 1, 3, 2**62], [None, -6, -1, 0, 2, 7], STEPS):
        fd = define(lambda o, x: x[a:b:step].size(0), torch.arange(1))  # noqa: B023
        for extent in range(6):
            assert fd.execute([torch.arange(extent)]) == [len(range(extent)[a:b:step])]


def test_slices_and_pads_on_each_back_end(device):
    def program(o, x, a, b, step):
        return o.pad(o.slice(o.exp(x), [0, a], [2, b], [1, step]), [step + 3, 1], 7.0) * 2

    fd = define(program, torch.ones(1, 1), 0, 0, 1)
    for extent, a, b, step in product((0, 1, 5), (-7, -2, 0, 1, 7), (-7, -1, 3, 7), (1, 2, -1)):
        assert_like_eager(fd, program, torch.randn(2, extent), a, b, step, device=device)


def test_every_pad_equals_eagers_or_fails_as_it_does():
    fd = define(_three_ways(lambda o, x, *w: o.pad(x, w, -1)), torch.arange(1)[None], 0, 0)
    for extent, *widths in product(range(6), range(-7, 8), range(-7, 8)):
        x = torch.arange(2 * extent).view(2, extent)
        try:
            expected, shifted = (F.pad(t, widths, value=-1) for t in (x, x + 10))
        except RuntimeError:
            with pytest.raises(fuser.FuserError):
                fd.execute([x, *widths])
        else:
            _assert_three_ways(fd.execute([x, *widths]), expected, shifted, (extent, widths))


@pytest.mark.parametrize("ranks", [(1, 2), (2, 1), (2, 2), (3, 2), (2, 3), (3, 3)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_every_reshape_equals_eagers_or_fails_as_it_does(ranks, transposed):
    program = _three_ways(lambda o, x, *sizes: o.reshape(x, sizes))
    fd = define(program, torch.ones([1] * ranks[0]), *[1] * ranks[1])
    for old in product(range(6) if ranks[0] < 3 else range(4), repeat=ranks[0]):
        x = torch.randn(old).transpose(0, -1) if transposed else torch.randn(old)
        sizes = [-1, 0, *(n for n in range(1, max(x.numel(), 2) + 1) if x.numel() % n == 0)]
        for new in product(sizes, repeat=ranks[1]):
            try:
                x.reshape(new)
            except RuntimeError:
                if ranks[1] < 3:
                    with pytest.raises(fuser.FuserError):
                        fd.concretize([x, *new])
            else:
                expected, actual = x.reshape(new), fd.execute([x, *new])
                _assert_three_ways(actual, expected, (x + 10).reshape(new), (old, new))
                assert (actual[0].data_ptr() == x.data_ptr()) == (
                    expected.data_ptr() == x.data_ptr()
                )
