"""What shares a kernel, and what is lowered or compiled only once."""

import copy

import pytest
import torch

from codegen.pipeline import lower_graph
from tests.eager import check, define

X, ROW = torch.randn(6, 40), torch.randn(40)


def _norm(o, x):
    variance, mean = o.var_mean(x, -1, 0, True)
    return (x - mean) * o.rsqrt(variance + 1e-5)


def _rotary(o, x, angle):
    half = x.size(1) // 2
    return x * o.cos(angle) + o.cat([-x[:, half:], x[:, :half]], 1) * o.sin(angle)


ONE_KERNEL = {
    "softmax of a slice": (lambda o, x, a, b: o.softmax(x[:, a:b] * 0.125, -1), X, 2, -3),
    "softmax of a slice of a pad": (lambda o, x, a: o.softmax(o.pad(x, [a, 3])[:, 1:-1], -1), X, 2),
    "norm of a slice of a pad": (lambda o, x, a: _norm(o, o.pad(x, [a, 3])[1:, 1:]), X, 2),
    "slice of an intermediate": (lambda o, x, a: o.tanh(x + 1)[:, a::2] * 2, X, 3),
    "pad of an intermediate": (lambda o, x, a: o.pad(o.exp(x), [a, a, 1, 0]) + 1, X, 3),
    "cat of intermediates": (lambda o, x: o.sum(o.cat([o.exp(x), -x, x[:, :3]], 1), 1), X),
    "reshape of an intermediate": (lambda o, x, n: o.amax(o.reshape(x * x, [6, n, -1]), 2), X, 4),
    "reshape of a transpose": (lambda o, x: o.reshape(o.transpose(x + 1, 0, 1), [-1]) * 2, X),
    "slices and reshapes in turn": (
        lambda o, x, n: o.exp(o.reshape(o.reshape(x[1:, 4:], [5, n, -1])[:, 1:], [5, -1])),
        *(X, 3),
    ),
    "rotary embedding": (_rotary, X, ROW),
    "a stencil": (lambda o, x: x[:, 2:] - 2 * x[:, 1:-1] + x[:, :-2], X),
    "column statistics": (lambda o, x: [o.sum(x, 0), o.amax(x, 0), o.mean(x * x, 0)], X),
    "a masked mean": (
        lambda o, x, w: o.sum(x * w[:, :, None], 1) / o.sum(w, 1, True),
        *(torch.randn(3, 6, 40), torch.rand(3, 6)),
    ),
    "a weighted mean of rows": (lambda o, x, w: o.sum(x * w, 1) / o.sum(w), X, ROW.abs()),
    "two outputs": (lambda o, x, row: [o.exp(x + row), x + row > 0], X, ROW),
    "norm of an embedding": (lambda o, x, i: _norm(o, o.embedding(i, x)), X, torch.tensor([5, 0])),
    "a causal mask": (
        lambda o, x: o.softmax(
            o.where(o.iota(x.size(1)) <= o.iota(x.size(0))[:, None], x, -1e9), 1
        ),
        X,
    ),
}


def launches(fd, inputs):
    return lower_graph(fd.concretize(inputs).graph).launches


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_these_are_one_kernel_that_stores_only_outputs(name, device):
    program, *inputs = ONE_KERNEL[name]
    fd = check(program, *inputs, device=device)
    (launch,) = launches(fd, inputs)
    assert len(launch.stored) == len(fd.concretize(inputs).graph.outputs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("lacks", range(3))
@pytest.mark.parametrize("shape", [(5, 5, 5), (3, 70, 40)])
def test_a_narrower_reduction_beside_a_wide_one(shape, lacks, axis, dtype, device):
    """It is computed again at each point of the axis that it lacks. Its readers are not."""

    def program(o, x, w, i):
        total, count, peak = o.sum(x * w, axis, True), o.sum(w, axis, True), o.amax(w, axis, True)
        counted = o.index_put(w, [i], w * count, accumulate=True)
        return [total * count, count, count + peak, w - peak, o.sum(x - peak, axis), counted]

    x, w = torch.randint(-9, 9, (2, *shape)).to(dtype)
    w = w.narrow(lacks, 0, 1).contiguous()
    check(program, x, w, torch.zeros(len(w), dtype=torch.int64), device=device)


def test_threads_share_a_narrower_reduction():
    x, w = torch.randint(-9, 9, (30000, 40)), torch.randint(-9, 9, (30000, 1))
    check(lambda o, x, w: o.sum(x * w, 0) + o.sum(w, 0), x, w)


CUT_BEFORE_THE_LAST_AXIS = {
    "a pad of rows": (lambda o, x, a: o.pad(x, [0, 0, 0, 0, a, 1], 7), 1),
    "a pad of rows and columns": (lambda o, x, a: o.pad(x, [0, 0, a, 2, 1, a]), 2),
    "a cat of columns": (lambda o, x, a: o.cat([x, x * a, x[:, 1:]], 1), 2),
    "a sum of a pad": (lambda o, x, a: o.sum(o.pad(x, [0, 0, a, 2], 1), [1, 2]), 2),
    "a pad of colours too": (lambda o, x, a: o.pad(x, [1, 0, a, 2, 1, a]), 3),
}


@pytest.mark.parametrize("amount", [3, -2])
@pytest.mark.parametrize("name", CUT_BEFORE_THE_LAST_AXIS)
def test_a_cut_does_not_keep_its_axis_from_the_next(name, amount, device):
    program, rank = CUT_BEFORE_THE_LAST_AXIS[name]
    inputs = [torch.randint(-99, 99, (9, 37, 3)), amount]
    (launch,) = launches(check(program, *inputs, device=device), inputs)
    assert launch.bound.kernel.rank == rank


def test_views_of_an_input_need_no_kernel():
    fd = check(lambda o, x: o.reshape(x[1:], [5, 4, 10])[:, ::2, None], X)
    assert not launches(fd, [X])


def test_a_matmul_reads_views_without_a_copy():
    fd = check(lambda o, x: x[:, 3:] @ o.transpose(x[1:, :-3], 0, 1), X)
    assert not launches(fd, [X])


def test_equal_layers_share_their_kernels():
    def layers(o, x, *weights):
        for weight in weights:
            x = _norm(o, x + o.gelu(x @ weight))
        return x

    inputs = [X.double(), *(torch.randn(40, 40, dtype=torch.float64) / 6 for _ in range(12))]
    fd = check(layers, *inputs)
    assert len(launches(fd, inputs)) == 12
    assert len(fd.compile(inputs)) == 1


@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_steps_that_differ_only_in_a_constant_share_a_kernel(dtype, device):
    constants = (
        (-7, 2, 3, 100, 0.1, torch.inf, torch.nan) if dtype.is_floating_point else (2, 3, -7, 99)
    )

    def program(o, *xs):
        return [(x + 1) * constant for x, constant in zip(xs, constants)]

    inputs = [(X * 9).to(dtype) for _ in constants]
    assert len(check(program, *inputs, device=device).compile(inputs, target="cpu")) == 1


def test_constants_are_passed_across_lines_and_sizes_but_a_few_stay_in_the_code():
    def program(o, *xs):
        first = [x * (n + 2) for n, x in enumerate(xs[:2])]
        return first + [x * (n + 0.5) for n, x in enumerate(xs[2:])]

    for count, scalars in ((3, 0), (4, 1)):
        inputs = [torch.randn(5 + n) for n in range(count)]
        kernels = {launch.bound.kernel for launch in launches(check(program, *inputs), inputs)}
        assert [len(kernel.scalars) for kernel in kernels] == ([1] if scalars else [0] * count)


def test_an_integer_that_no_float_holds_is_passed_as_an_integer(device):
    def program(o, *xs):  # rounded to float64 first, the integer would then round down
        return [x * c for x, c in zip(xs, (0.5, 1.5, 2.5, 2**60 + 2**36 + 1))]

    inputs = [torch.ones(3, device=device) for _ in range(4)]
    assert define(program, *inputs).execute(inputs)[-1][0].item() == 2**60 + 2**37


def test_a_value_that_is_rounded_for_one_reader_is_rounded_for_all(device):
    def program(o, x):
        third = x / 3
        return [third, o.cast(third, torch.float32)]

    x = X.bfloat16().to(device)
    rounded, widened = check(program, x.cpu(), device=device).execute([x])
    assert torch.equal(rounded.float(), widened)


@pytest.mark.parametrize("target", ["cuda:sm_90", "hip:gfx942"])
def test_a_gpu_kernel_compiles_without_its_device(target):
    program, *inputs = ONE_KERNEL["softmax of a slice of a pad"]
    meta = [inputs[0].to("meta"), *inputs[1:]]
    (kernel,) = check(program, *inputs).compile(meta, target=target)
    assert "tl." in kernel.source
    assert target.partition(":")[2] in kernel.assembly
    assert kernel.binary.startswith(b"\x7fELF")


def test_a_residual_stream_keeps_one_tensor_alive_and_not_its_terms():
    def program(o, x, weight):
        stream = x @ weight
        for _ in range(4):
            stream = stream + o.softmax(stream, -1) @ weight
        return stream

    inputs = [torch.randn(6, 8), torch.randn(8, 8)]
    launches = lower_graph(check(program, *inputs).concretize(inputs).graph).launches
    assert len(launches) == 5
    assert max(len(launch.bound.pointers) - len(launch.stored) for launch in launches) == 2


def test_lowering_leaves_the_symbols_of_the_concretization_as_they_were():
    def program(o, x, n):
        return o.var(o.reshape(o.transpose(x[n:], 0, 1), [-1])[n:])

    graph = define(program, X, 2).concretize([X, 2]).graph
    before = copy.deepcopy(graph.symbols)
    first, second = lower_graph(graph), lower_graph(graph)
    assert len(first.graph.symbols.definitions) > len(before.definitions)
    assert graph.symbols.definitions == before.definitions
    assert vars(graph.symbols.facts) == vars(before.facts)
    assert first.steps == second.steps
