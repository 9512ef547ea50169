"""Kernels with column reductions, nested loops and bounded loops, on both back ends."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from codegen.cpu.target import host_target
from codegen.kernel.ir import Type
from codegen.triton import interpreter_target, named_target, targets
from codegen.triton.resources import resources
from tests.codegen.kernel.sketch import ABOUT, Sketch


@pytest.fixture(params=["cpu", "interpreter"])
def target(request):
    if request.param == "cpu":
        return host_target()
    # With two processors, a program takes several tiles of a small tensor.
    return targets.InterpreterTarget("few", interpreter_target().device._replace(processors=2))


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def check(target, sketch, results, expected):
    """`expected` is in float64, where the results are floats."""
    variants = [sketch.compile(target)]
    if target.name == "cpu" and target.general(sketch.kernel)[1:]:  # it may sweep columns apart
        variants.append(target.compile(sketch.kernel, target.general(sketch.kernel), ABOUT))
    for compiled in variants:
        for result in results:
            result.zero_()
        assert not sketch.run(target, compiled)
        assert_close(results, [x.to(y.dtype) for x, y in zip(expected, results)], equal_nan=True)
    return variants[-1]


def whole_numbers(*shape, dtype=torch.float32):
    return torch.randint(-4, 5, shape).to(dtype)


# A row and a column reduction


def both_ways(x, kind="sum"):
    k = Sketch("r", "c", r=x.shape[0], c=x.shape[1])
    value = k.load(x, "rc")
    results = [k.result("r", k.reduce(kind, value, "c")), k.result("c", k.reduce(kind, value, "r"))]
    wide = x.double() if x.is_floating_point() else x
    return k, results, [getattr(wide, kind)(axis) for axis in (1, 0)]


def layer_norm_backward(rows, columns):
    x, gradient = torch.randn(rows, columns), torch.randn(rows, columns)
    weight = torch.randn(columns)
    leaves = [t.double().requires_grad_() for t in (x, weight, torch.zeros(columns))]
    expected = torch.autograd.grad(
        F.layer_norm(leaves[0], [columns], *leaves[1:]), leaves, gradient.double()
    )
    k = Sketch("r", "c", r=rows, c=columns)

    def mean(value):
        return k.op("div", k.reduce("sum", value, "c"), float(columns))

    given, dy = k.load(x, "rc"), k.load(gradient, "rc")
    centred = k.op("sub", given, mean(given))
    scale = k.op("rsqrt", k.op("add", mean(k.op("mul", centred, centred)), 1e-5))
    normal, g = k.op("mul", centred, scale), k.op("mul", dy, k.load(weight, "c"))
    along = k.op("mul", normal, mean(k.op("mul", g, normal)))
    results = [
        k.result("rc", k.op("mul", k.op("sub", k.op("sub", g, mean(g)), along), scale)),
        k.result("c", k.reduce("sum", k.op("mul", dy, normal), "r")),
        k.result("c", k.reduce("sum", dy, "r")),
    ]
    return k, results, expected


@pytest.mark.parametrize("shape", [(1, 1), (300, 5), (150, 64), (37, 1001), (9, 17000)])
def test_rows_and_columns_are_summed_from_one_load(target, shape):
    sketch, results, expected = both_ways(whole_numbers(*shape))
    check(target, sketch, results, expected)
    assert [instr.op for instr in sketch.kernel.body].count("load") == 1


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("sum", torch.int64),
        ("sum", torch.float64),
        ("prod", torch.float32),
        ("amax", torch.float32),
        ("amin", torch.int8),
        ("amax", torch.bool),
        ("amin", torch.bool),
    ],
)
def test_each_kind_of_column_reduction(target, kind, dtype):
    x = whole_numbers(21, 19, dtype=dtype)
    if dtype.is_floating_point:
        x[3, 4], x[5, 6] = math.nan, math.inf
    if dtype is torch.bool:
        x[:, 2], x[:, 3] = True, False
    check(target, *both_ways(x, kind))


def test_a_column_sum_of_float64_keeps_its_rounding_errors(target):
    x = torch.full((3000, 17), 0.1, dtype=torch.float64)
    sketch, (_, columns), _ = both_ways(x)
    sketch.run(target)
    assert (columns - math.fsum(x[:, 0].tolist())).abs().max() <= 2 * math.ulp(300)


@pytest.mark.parametrize("shape", [(40, 96), (5, 5000)])
def test_the_backward_pass_of_layer_norm_is_one_kernel(target, shape):
    check(target, *layer_norm_backward(*shape))


def test_columns_over_several_axes_with_an_epilogue_and_a_check(target):
    x, weights = torch.randint(9, (3, 6, 5, 7)), torch.randint(1, 4, (7, 5)).t()
    k = Sketch("ab", "cd", a=3, b=6, c=5, d=7)
    value = k.load(x, "abcd")
    total = k.reduce("sum", k.op("sub", k.reduce("amax", value, "cd"), value), "ab")
    k.builder.add("check", Type.BOOL, k.op("lt", total, 1000.0), attr=1)
    result = k.result("cd", k.op("mul", total, k.load(weights, "cd")))
    check(target, k, [result], [(x.amax((2, 3), keepdim=True) - x).sum((0, 1)) * weights])
    x[2, 5, 4, 6] = -1000
    assert k.run(target) == 1


@pytest.mark.parametrize("shape", [(1000, 700), (2, 200_001)], ids=["many rows", "split rows"])
def test_threads_merge_their_columns_in_a_fixed_order(three_threads, shape):
    sketch, results, expected = both_ways(torch.rand(shape))
    compiled = check(host_target(), sketch, results, expected)
    first = [result.clone() for result in results]
    sketch.run(host_target(), compiled)
    assert all(map(torch.equal, first, results))


# Nested loops


def _product(k, a, b, left, right, over):
    return k.reduce("sum", k.op("mul", k.load(a, left), k.load(b, right)), over)


def _softmax_terms(k, scores, over):
    powers = k.op("exp", k.op("sub", scores, k.reduce("amax", scores, over)))
    return powers, k.reduce("sum", powers, over)


def matmul_and_relu(a, b):
    bias = torch.randn(b.shape[1])
    k = Sketch("mn", "k", m=len(a), n=len(bias), k=len(b))
    total = k.op("add", _product(k, a, b, "mk", "kn", "k"), k.load(bias, "n"))
    expected = (a.double() @ b.double() + bias).relu()
    return k, [k.result("mn", k.op("maximum", total, 0.0))], [expected]


def matmul_and_softmax(a, b):
    bias = torch.randn(b.shape[1])
    k = Sketch("m", "n", "k", m=len(a), n=len(bias), k=len(b))
    scores = k.op("add", _product(k, a, b, "mk", "kn", "k"), k.load(bias, "n"))
    expected = (a.double() @ b.double() + bias).softmax(1)
    return k, [k.result("mn", k.op("div", *_softmax_terms(k, scores, "n")))], [expected]


def attention(queries, keys, features, *, causal=False, mask=None, divides_last=True):
    q, key, v = (torch.randn(2, n, d) for n, d in ((queries, 5), (keys, 5), (keys, features)))
    k = Sketch("hie", "j", "d", h=2, i=queries, e=features, j=keys, d=5)
    exact = q.double() @ key.double().mT * 0.5
    if causal:
        k.bound("j", k.affine((k.axis("i"), 1), (k.builder.const(1), 1)))
        exact = exact.masked_fill(~torch.ones(queries, keys, dtype=torch.bool).tril(), -math.inf)
    scores = k.op("mul", _product(k, q, key, "hid", "hjd", "d"), 0.5)
    if mask is not None:
        scores, exact = k.op("add", scores, k.load(mask, "ij")), exact + mask
    powers, total = _softmax_terms(k, scores, "j")
    weights = powers if divides_last else k.op("div", powers, total)
    mixed = k.reduce("sum", k.op("mul", weights, k.load(v, "hje")), "j")
    result = k.result("hie", k.op("div", mixed, total) if divides_last else mixed)
    return k, [result], [exact.softmax(-1) @ v.double()]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("make", [matmul_and_relu, matmul_and_softmax])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 2, 2), (5, 37, 19)])
def test_a_matmul_with_an_epilogue(target, make, transposed, m, n, k):
    b = whole_numbers(n, k).t() if transposed else whole_numbers(k, n)
    check(target, *make(whole_numbers(m, k) / 8, b))


def test_a_nested_loop_in_a_row_that_takes_several_tiles(target):
    check(target, *matmul_and_softmax(torch.randn(2, 3), torch.randn(3, 17000)))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("divides_last", [False, True])
@pytest.mark.parametrize(("queries", "keys", "features"), [(7, 7, 3), (3, 70, 20), (2, 70, 40)])
def test_attention(target, queries, keys, features, divides_last, causal):
    check(target, *attention(queries, keys, features, causal=causal, divides_last=divides_last))


def test_attention_computes_each_score_once(target):
    sketch, *_ = attention(2, 70, 40)
    source = sketch.compile(target).source
    # On the CPU, each loop that sums float32 along a vector has one `partial`.
    loop = r"%partial\.\d+ = alloca" if target.name == "cpu" else "for i4 in"
    assert len(re.findall(loop, source)) == 1


@pytest.mark.parametrize("keys", [70, 1100], ids=["looped", "split"])
def test_online_attention_treats_infinities_and_nan_as_eager_does(target, keys):
    mask = torch.zeros(5, keys)
    mask[0], mask[1, :-2], mask[2, 66], mask[3, 5] = -math.inf, -math.inf, math.inf, math.nan
    mask[4] = torch.linspace(-9, 0, keys)
    check(target, *attention(5, keys, 8, mask=mask))


def test_threads_share_attention(three_threads):
    check(host_target(), *attention(33, 300, 24, causal=True))


@pytest.mark.parametrize("dtype", [torch.int32, torch.float64], ids=str)
def test_loops_nest_to_any_depth_and_beside_each_other(target, dtype):
    x, y, z = (whole_numbers(*s, dtype=dtype) for s in ((3, 2, 3, 2), (18, 2, 3), (3, 5)))
    k = Sketch("r", "c", "ab", "d", ("e", 0), r=3, c=18, a=2, b=3, d=2, e=5)
    terms = k.op("mul", k.load(x, "rabd"), k.load(y, "cab"))
    peaks = k.reduce("amax", k.reduce("sum", terms, "d"), "ab")
    positive = k.reduce("amin", k.op("lt", -4.0, k.load(z, "re")), "e")
    results = [k.result("rc", peaks), k.result("r", positive)]
    results.append(k.result("c", k.reduce("sum", peaks, "r")))
    exact = (x[:, None] * y[..., None]).sum(-1).amax((2, 3))
    check(target, k, results, [exact, (z > -4).all(1), exact.sum(0)])


# Bounds that are loaded


def _segments(k, lengths):
    """Bounds `j` by each segment's length, and gives the position in the data."""
    offsets = F.pad(torch.tensor(lengths).clamp(min=0).cumsum(0), (1, 0))
    k.bound("j", k.cast(k.load(torch.tensor(lengths), "s"), Type.INDEX))
    return k.affine((k.cast(k.load(offsets, "s"), Type.INDEX), 1), (k.axis("j"), 1))


def softmax_of_segments(lengths, extent):
    counts = [max(0, n) for n in lengths]
    x = torch.randn(sum(counts))
    k = Sketch("s", "j", s=len(lengths), j=extent)
    position = _segments(k, lengths)
    powers, total = _softmax_terms(k, k.load(x, [position]), "j")
    out = k.store(torch.zeros(len(x) + 40), [position], k.op("div", powers, total), over="sj")
    parts = x.double().split(counts)
    expected = torch.cat([*(part.softmax(0) for part in parts), torch.zeros(40)])
    totals = [(part - part.amax()).exp().sum() if len(part) else part.sum() for part in parts]
    return k, [out, k.result("s", total)], [expected, torch.stack(totals)]


@pytest.mark.parametrize(
    ("lengths", "extent"),
    [([3, 0, 50, -2, 17, 1], 60), ([5000, 0, 17], 20000), ([9000], 20000), ([0], 20000)],
    ids=["one tile", "looped", "split", "split and empty"],
)
def test_softmax_in_segments_whose_lengths_are_loaded(target, lengths, extent):
    check(target, *softmax_of_segments(lengths, extent))


def sums_of_segments(lengths, width):
    x = whole_numbers(sum(lengths), width)
    k = Sketch("sc", "j", s=len(lengths), c=width, j=len(x))
    position = _segments(k, lengths)
    results = [k.result("sc", k.reduce("sum", k.load(x, [position, "c"]), "j"))]
    results.append(k.result("sc", k.reduce("sum", k.builder.const(1, Type.INT64), "j")))
    lengths = torch.tensor(lengths)
    counts = lengths[:, None].expand(-1, width)
    return k, results, [torch.segment_reduce(x, "sum", lengths=lengths), counts]


@pytest.mark.parametrize("lengths", [[2, 0, 5], [70, 0, 1, 33]])
@pytest.mark.parametrize("width", [6, 40])
def test_sums_of_segments_of_rows(target, lengths, width):
    check(target, *sums_of_segments(lengths, width))


@pytest.mark.parametrize("varies", "rc")
def test_a_nested_loop_stops_at_its_bound_or_its_extent(target, varies):
    x, stops = whole_numbers(3, 6, 21), torch.randint(-1, 9, (3 if varies == "r" else 21,))
    k = Sketch("r", "c", "k", r=3, c=21, k=6)
    k.bound("k", k.cast(k.load(stops, varies), Type.INDEX))
    result = k.result("rc", k.reduce("sum", k.load(x, "rkc"), "k"))
    stops = stops[:, None, None] if varies == "r" else stops
    check(target, k, [result], [(x * (torch.arange(6)[:, None] < stops)).sum(1)])


FOR_A_GPU = {
    "rows and columns": lambda: layer_norm_backward(64, 768),
    "long rows and columns": lambda: both_ways(torch.ones(2, 20000)),
    "matmul and relu": lambda: matmul_and_relu(torch.ones(8, 100), torch.ones(100, 64)),
    "matmul and softmax": lambda: matmul_and_softmax(torch.ones(8, 16), torch.ones(16, 256)),
    "attention": lambda: attention(16, 256, 64),
    "causal attention": lambda: attention(16, 256, 20, causal=True),
    "segments": lambda: softmax_of_segments([3, 5], 60),
}


@pytest.mark.parametrize("name", FOR_A_GPU)
def test_these_compile_for_a_gpu_and_do_not_spill(name):
    sketch, *_ = FOR_A_GPU[name]()
    assert resources(sketch.compile(named_target("cuda:sm_90"))).local_bytes == 0
