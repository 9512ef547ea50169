"""Every schedule and variant against eager, in the interpreter and on a GPU."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from codegen.triton import facts, schedule, targets


@pytest.fixture
def run(device, kernels_of):
    """Checks a function against eager, and that it is one kernel with the expected schedule."""

    def check(function, *arguments, schedule, aligned=None, **tolerance):
        arguments = [a.to(device) if isinstance(a, torch.Tensor) else a for a in arguments]
        fused = fuser.jit(function)
        assert_close(fused(*arguments), function(*arguments), equal_nan=True, **tolerance)
        (kernel,) = kernels_of(fused, *arguments)
        if device == "cpu":  # A GPU's own number of processors moves the thresholds.
            assert kernel.name.endswith(schedule)
        if aligned is not None:
            assert ("Known to be 0" in kernel.source) == aligned
        return kernel

    return check


@pytest.fixture
def few_processors(monkeypatch):
    """Lets two rows fill the interpreter's device, so that the unsplit loops need little data."""
    target = targets.interpreter_target()
    monkeypatch.setattr(target, "device", target.device._replace(processors=2))


def window(x, start, stop):
    return (x[:, start:stop] * 0.5).softmax(-1)


def shifted_sum(x, bias, start):
    return x[..., start:].exp() + bias


@pytest.mark.parametrize("start", [4, 3])
@pytest.mark.parametrize("shape", [(1500,), (70, 12), (3, 7, 100), (5, 600), (2, 4200)])
def test_pointwise_tiles(run, shape, start):
    x, bias = torch.randn(shape), torch.randn(shape[-1] - start)
    aligned = start == 4 and shape[-1] > 20
    run(shifted_sum, x, bias, start, schedule="pointwise", aligned=aligned)


def test_tiles_divide_once_for_each_row_and_not_for_each_element(run):
    kernel = run(shifted_sum, torch.randn(9, 600), torch.randn(596), 4, schedule="pointwise")
    body = kernel.source.partition("\n):\n")[2]
    assert all("program" in line or "tiles" in line for line in body.split("\n") if "//" in line)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "name", "aligned"),
    [
        ((72, 40), "transpose", True),
        ((2, 33, 70), "transpose", False),
        ((50, 3), "pointwise", False),
    ],
)
def test_transposes_are_tiled(run, shape, name, aligned, dtype):
    x = torch.randn(shape, dtype=dtype)
    run(
        lambda x, y: x + y.mT,
        x,
        torch.randn_like(x).mT.contiguous(),
        schedule=name,
        aligned=aligned,
    )


@pytest.mark.parametrize("start", [4, 3])
@pytest.mark.parametrize("width", schedule.ROW_WIDTHS)
def test_every_row_bucket(run, width, start):
    x = torch.randn(max(3, 1100 // width), width + 4)
    persistent = start == 4 or width <= 8192
    name = "persistent_rows" if persistent else "split_rows"
    run(window, x, start, width, schedule=name, aligned=start == 4 and width > 16)


@pytest.mark.parametrize("start", [4, 3])
@pytest.mark.parametrize(("rows", "name"), [(3, "looped_rows"), (1, "split_rows")])
def test_long_rows_are_read_twice_and_not_three_times(run, few_processors, rows, name, start):
    kernel = run(window, torch.randn(rows, 17000), start, 17000, schedule=name, aligned=start == 4)
    assert kernel.source.count("tl.load(in") == 2


@pytest.mark.parametrize("processors", [2, 132], ids=["looped", "split"])
def test_online_softmax_treats_infinities_and_nan_as_eager_does(run, monkeypatch, processors):
    target = targets.interpreter_target()
    monkeypatch.setattr(target, "device", target.device._replace(processors=processors))
    x = torch.randn(5, 17000) * 30
    x[0] = -math.inf
    x[1, :-3] = -math.inf
    x[2, 9000] = math.inf
    x[3, 5] = math.nan
    run(lambda x: (x.softmax(-1), x.log_softmax(-1)), x, schedule="rows")


def standardize(x):
    return (x - x.mean(0)) * torch.rsqrt(x.var(0) + 1e-5), x.amax(0)


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        ((7, 300), "persistent_columns"),
        ((7, 301), "persistent_columns"),
        ((50, 40), "persistent_columns"),
        ((50, 41), "persistent_columns"),
        ((200, 40), "looped_columns"),
        ((200, 41), "looped_columns"),
        ((700, 3), "looped_columns"),
        ((1100, 20), "looped_columns"),
        ((2100, 20), "split_columns"),
        ((2100, 21), "split_columns"),
        ((8300, 3), "split_columns"),
    ],
)
def test_columns(run, shape, name):
    run(standardize, torch.randn(shape), schedule=name, aligned=shape[1] % 4 == 0)


@pytest.mark.parametrize(
    ("shape", "axes", "name"),
    [
        ((3, 5, 20), (0, 2), "persistent_rows"),
        ((3, 2, 6000), (0, 2), "split_rows"),
        ((2, 90, 3, 24), (1,), "looped_columns"),
        ((3, 90, 70), (1,), "looped_columns"),
        ((2, 4200, 33), (1,), "split_columns"),
        ((30000,), (0,), "split_rows"),
    ],
)
def test_several_outer_or_inner_axes(run, shape, axes, name):
    x = torch.randint(-9, 9, shape)
    run(lambda x: (x.sum(axes), x.amin(axes), (x > 7).any(axes)), x, schedule=name)


@pytest.mark.parametrize(
    ("shape", "name"), [((3, 100, 50), "looped_columns"), ((2, 1100, 36), "split_columns")]
)
def test_a_batch_of_columns_divides_once_for_each_program(run, few_processors, shape, name):
    kernel = run(lambda x: x.softmax(1), torch.randn(shape), schedule=name)
    assert "outer % " not in kernel.source


@pytest.mark.parametrize("length", [40, 17000])
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int8, torch.float16, torch.float64]
)
def test_lanes_past_the_end_change_no_reduction(run, dtype, length):
    x = torch.stack([torch.full((length,), -1), torch.ones(length)]).to(dtype)
    run(lambda x: (x.amax(1), x.amin(1), x.all(1)), x, schedule="rows")


def test_a_cast_to_uint8_is_unsigned(run):
    def halve(x):
        byte = x.to(torch.uint8)
        return byte // 2, byte > 100, byte.float(), byte >> 1, byte**3

    run(halve, torch.tensor([0, 3, 127, 128, 200, 255]), schedule="pointwise")


@pytest.mark.parametrize("length", [100, 17000])
def test_argmax_takes_the_first_of_a_tie(run, length):
    run(lambda x: x.argmax(1), torch.randint(50, (2, length)).float(), schedule="rows")


@pytest.mark.parametrize("search", [torch.argmax, torch.argmin])
@pytest.mark.parametrize(
    ("shape", "axis", "name"),
    [((5, 17001), 1, "looped_rows"), ((1, 40000), 1, "split_rows"), ((3000, 5), 0, "columns")],
)
def test_a_long_search_reads_once(run, few_processors, search, shape, axis, name):
    x = torch.randint(3000, shape).float()
    lines = x.movedim(axis, 1)
    lines[1:2, [700, 2900]], lines[2:3], lines[3:4] = math.nan, -math.inf, math.inf
    for operand in (x, x.nan_to_num(0, 0, 0).short()):
        kernel = run(lambda x: search(x, axis), operand, schedule=name)
        assert kernel.source.count("for start in") == 1


@pytest.mark.parametrize(
    ("shape", "axis", "name"),
    [
        ((9, 50), 1, "persistent_rows"),
        ((3, 17000), 1, "looped_rows"),
        ((1, 17001), 1, "split_rows"),
        ((150, 20), 0, "looped_columns"),
        ((4200, 20), 0, "split_columns"),
        ((9000, 3), 0, "split_columns"),
    ],
)
def test_running_sums(run, few_processors, shape, axis, name):
    run(lambda x: (x * 2).cumsum(axis) + 1, torch.randint(-9, 9, shape), schedule=name)


def test_a_split_running_sum_of_another(run):
    x = torch.randint(-9, 9, (20001,))
    run(lambda x: (x.cumsum(0).cumsum(0), (x > 0).cumsum(0)), x, schedule="split_rows")


def test_a_split_running_sum_in_place_is_as_accurate_as_eagers(device):
    x = torch.rand(70001, device=device)
    exact, eager = x.double().cumsum(0), x.cpu().cumsum(0).to(device)
    fuser.jit(lambda x: x.cumsum_(0))(x)
    allowed = 2 * (eager - exact).abs().max() + 2 * torch.finfo().eps * exact[-1]
    assert (x - exact).abs().max() <= allowed


def at_offset(offset, shape, device, dtype=torch.float32):
    """A contiguous tensor that starts this many elements past a 16-byte boundary."""
    return torch.randn(offset + math.prod(shape), device=device).to(dtype)[offset:].view(shape)


PEELED = {
    "one odd axis": (lambda x, y: x * 2 + y, [(9001,), (9001,)], "peeled_pointwise"),
    "a number for each row": (lambda x, y: x - y, [(9, 8195), (9, 1)], "peeled_pointwise"),
    "a bias": (lambda x, y: x + y, [(9, 8195), (8195,)], "peeled_pointwise"),
    "two widths": (lambda x: (x.double(), x > 0), [(9, 8195)], "peeled_pointwise"),
    "a vocabulary": (lambda x: x.softmax(-1), [(9, 16387)], "peeled_looped_rows"),
    "one token": (lambda x: x.log_softmax(-1), [(1, 50257)], "peeled_split_rows"),
    "the largest": (lambda x: x.max(-1), [(3, 16387)], "peeled_looped_rows"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", PEELED)
def test_rows_of_odd_length_are_peeled(run, few_processors, name, dtype):
    function, shapes, schedule = PEELED[name]
    run(function, *(torch.randn(shape, dtype=dtype) for shape in shapes), schedule=schedule)


def test_rows_that_repeat_one_sum_are_not_peeled(run):
    x, weight = torch.randint(-9, 9, (3, 17001)), torch.randint(-9, 9, (17001,))
    kernel = run(lambda x, w: ((x * w).sum(1), w.sum()), x, weight, schedule="split_rows")
    assert "peeled" not in kernel.name


@pytest.mark.parametrize("offset", range(1, 8))
def test_a_peeled_row_may_start_anywhere(run, device, offset):
    def whole_numbers(shape):
        return at_offset(offset, shape, device, torch.bfloat16).round_()

    run(lambda x: x.float().sum(-1), whole_numbers((2, 16390)), schedule="peeled_split_rows")
    for shape, update in [
        ((9001,), lambda x: x.add_(1)),
        ((3, 17001), lambda x: x.sub_(x.amax(1, keepdim=True))),
    ]:
        x = whole_numbers(shape)
        expected = update(x.clone())
        fuser.jit(update)(x)
        assert_close(x, expected)


def test_operands_that_are_out_of_phase_are_not_peeled(run, device):
    x, y = (at_offset(offset, (9001,), device) for offset in (0, 1))
    assert "peeled" not in run(lambda x, y: x + y, x, y, schedule="pointwise").name
    strided = torch.randn(5, 8197, device=device)[:, :8195]
    assert "peeled" not in run(lambda x: x + 1, strided, schedule="pointwise").name


@pytest.mark.parametrize("width", [64, 61])
def test_pads_and_cats_take_their_fill_in_every_variant(run, width):
    def stencil(x):
        padded = F.pad(x.exp(), (1, 1, 1, 1))
        return padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2] - x

    run(stencil, torch.randn(20, width), schedule="pointwise", aligned=width == 64)
    left, right = torch.randn(5, 32), torch.randn(5, width)
    run(lambda a, b: torch.cat([a, b], 1).softmax(1), left, right, schedule="rows")


@pytest.mark.parametrize(
    ("function", "shape", "name"),
    [
        (lambda x: x[:, 4:].flip(0) + 1, (9, 100), "pointwise"),
        (lambda x: x + x.t(), (40, 40), "transpose"),
        (lambda x: x.softmax(1), (9, 100), "persistent_rows"),
        (lambda x: x.softmax(1), (2, 17000), "split_rows"),
        (lambda x: x.softmax(0), (100, 20), "looped_columns"),
    ],
)
def test_64_bit_variants(run, monkeypatch, function, shape, name):
    monkeypatch.setattr(facts, "INDEX_LIMIT", 50)
    assert "# i64" in run(function, torch.randn(shape), schedule=name).source


LONG_SUMS = {
    "equal terms": (lambda x: x.sum(0), lambda n: torch.full((n,), 0.1, dtype=torch.float64)),
    "a rising maximum": (
        lambda x: (x - x.amax(0)).exp().sum(0),
        lambda n: torch.linspace(0, 3, n, dtype=torch.float64),
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(10_000, 128), (200_000, 3)], ids=["looped", "split"])
@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_long_sum_does_not_drift(device, few_processors, name, shape, dtype):
    function, column = LONG_SUMS[name]
    terms = column(shape[0]).to(dtype)
    wide = terms.double()
    exact = math.fsum((wide if name == "equal terms" else (wide - wide.max()).exp()).tolist())
    x = terms[:, None].repeat(1, shape[1])
    results = fuser.jit(function)(x.to(device)), function(x)
    ours, eagers = ((y.double() - exact).abs().max().item() for y in results)
    assert ours <= 2 * eagers + 2 * torch.finfo(dtype).eps * exact


def test_a_long_sum_keeps_infinities_and_nan(run):
    x = torch.ones(300, 40)
    x[0, 0] = x[1, 1] = math.inf
    x[65, 1] = x[299, 2] = -math.inf
    x[70, 3] = math.nan
    x[:, 4] = 3e38
    run(lambda x: x.sum(0), x, schedule="looped_columns")


def test_a_split_sum_gives_the_same_bits_each_time(device):
    x = torch.randn(20000, device=device)
    total = fuser.jit(lambda x: x.square().sum())
    assert len({total(x).item() for _ in range(3)}) == 1


@pytest.mark.parametrize("width", [64, 17000])
def test_an_update_in_place_reads_the_old_contents(device, width):
    def normalize(x):
        x.copy_(x - x.mean(1, keepdim=True))

    x = torch.randn(2, width, device=device) + 3
    expected = x - x.mean(1, keepdim=True)
    fuser.jit(normalize)(x)
    assert_close(x, expected)


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int64, torch.bfloat16, torch.float32],
)
def test_accumulating_stores(device, dtype):
    index = torch.randint(7, (60,))
    values = torch.randint(3 if dtype.is_floating_point else 120, (60,)).to(dtype)
    start = torch.zeros(8, dtype=dtype)

    def add(x, index, values):
        return x.index_put((index,), values, accumulate=True)

    result = fuser.jit(add)(start.to(device), index.to(device), values.to(device))
    assert_close(result.cpu(), add(start, index, values))
