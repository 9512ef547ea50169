"""Generated matrix products: their values, what they fuse with, and what they touch."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import fuser
from codegen.cpu.products.tiles import Machine
from codegen.cpu.target import CpuTarget
from codegen.pipeline import lower_graph
from tests.codegen.cpu.test_schedules import PROCESSORS
from tests.codegen.test_safety import guarded, needs_mprotect
from tests.eager import assert_like_eager, define


@pytest.fixture(autouse=True)
def _generated(monkeypatch, _isolated):
    monkeypatch.setenv("FUSER_MATMUL", "generated")


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def whole(*shape, dtype=torch.float32):
    """Small integers, whose products sum exactly in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def lying(x, by_columns):
    return x.mT.contiguous().mT if by_columns else x


def steps(program, *inputs):
    """How many launches and library calls there are."""
    call = define(program, *inputs).concretize(inputs)
    lowered = lower_graph(call.graph, generates=lambda node: True)
    return len(lowered.launches), len(lowered.steps) - len(lowered.launches)


def assert_accurate(function, *inputs):
    """No further from float64 than twice eager's own error, plus an ulp of the largest result."""
    ours, eager = fuser.jit(function)(*inputs), function(*inputs)
    wide = function(*(x.double() if x.is_floating_point() else x for x in inputs))
    assert (ours.shape, ours.dtype, ours.stride()) == (eager.shape, eager.dtype, eager.stride())
    slack = torch.finfo(eager.dtype).eps * wide.abs().max()
    assert (ours - wide).abs().max() <= 2 * (eager - wide).abs().max() + slack


# Each side of every tile, block and variant.
SIZES = [
    (1, 2, 1), (2, 17, 7), (3, 130, 50), (8, 1100, 13), (5, 33, 800), (13, 129, 200), (64, 400, 49),
    (9, 5, 97), (67, 400, 101), (101, 20, 35), (50, 140, 3), (49, 40, 23), (540, 34, 25),
    (4, 40, 9), (6, 40, 30), (7, 20, 57), (70, 9, 210),
]  # fmt: skip
MACHINES = {
    "AVX-512": Machine(16, 32, 2 << 20),
    "AVX2": Machine(8, 16, 512 << 10),
    "NEON": Machine(4, 32, 256 << 10),
}


@pytest.mark.parametrize("right_by_columns", [False, True])
@pytest.mark.parametrize("machine", MACHINES)
def test_each_processors_tiles_give_exact_sums(machine, right_by_columns, monkeypatch, fresh):
    monkeypatch.setattr(Machine, "of", lambda features: MACHINES[machine])
    product = fuser.jit(torch.matmul)
    for m, k, n in SIZES:
        a, b = whole(m, k), lying(whole(k, n), right_by_columns)
        assert torch.equal(product(a, b), a @ b), (m, k, n)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_tail_adds_nothing_where_there_are_no_masked_loads(dtype, monkeypatch, fresh):
    """As with NEON, and with AVX2 for a half type."""
    monkeypatch.setattr("codegen.cpu.access.Lanes._has_masked_moves", lambda *_: False)
    linear = fuser.jit(F.linear)
    for depth in range(33, 48):
        a, w = whole(2, depth, dtype=dtype).abs() + 1, whole(7, depth, dtype=dtype)
        w[0, -1] = torch.inf
        assert torch.equal(linear(a, w), F.linear(a.double(), w.double()).to(dtype))


@needs_mprotect
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("left", "right"), [("a", "b.T"), ("a.T", "b")])
def test_no_load_crosses_a_guard_page(left, right, dtype, two_threads):
    def function(a, b):
        return (a if left == "a" else a.T) @ (b if right == "b" else b.T)

    product = fuser.jit(function)
    for (m, k, n), at_end in itertools.product(SIZES[1:], (True, False)):
        a = guarded(whole(*((m, k) if left == "a" else (k, m)), dtype=dtype), at_end)
        b = guarded(whole(*((k, n) if right == "b" else (n, k)), dtype=dtype), at_end)
        assert torch.equal(product(a, b), function(a.float(), b.float()).to(dtype)), (m, k, n)


@pytest.mark.parametrize(
    ("left", "pairs"),
    [(lambda x: x.relu(), True), (lambda x: x * 3, True), (lambda x: x.float() * 3, False)],
)
def test_bfloat16_is_multiplied_in_pairs_only_if_nothing_is_lost(left, pairs):
    def function(x, w):
        return F.linear(left(x), w.to(left(x).dtype))

    x, w = torch.randn(20, 70).bfloat16(), torch.randn(30, 70).bfloat16()
    assert_accurate(function, x, w)
    call = fuser.jit(function).definition(x, w).concretize([x, w])
    launch = lower_graph(call.graph, generates=lambda node: True).launches[-1]
    processor, _ = PROCESSORS["AVX-512"]
    target = CpuTarget(processor._replace(features=processor.features | {"avx512bf16"}))
    assert (
        "vdpbf16ps" in target.compile(launch.bound.kernel, (1, 0), launch.about).assembly
    ) is pairs


@pytest.mark.parametrize(
    ("feature", "rows", "by_columns", "said"),
    [
        ("avx512bf16", 128, True, "at most 128 rows"),
        ("avx512bf16", 129, True, "instructions of its own"),
        ("avx512bf16", 9, False, "instructions of its own"),
        ("avx512bf16", 8, False, "at most 8 rows"),
        ("amx-bf16", 9, True, "instructions of its own"),
        ("amx-bf16", 8, True, "at most 8 rows"),
    ],
)
def test_the_library_keeps_many_rows_where_its_instructions_are_better(
    feature, rows, by_columns, said, monkeypatch
):
    monkeypatch.setenv("FUSER_MATMUL", "auto")
    monkeypatch.setattr(
        "fuser.service.products._features", lambda: frozenset(["avx2", "fma", feature])
    )
    a, b = (whole(*shape, dtype=torch.bfloat16) for shape in ((rows, 40), (40, 30)))
    inputs = [a, lying(b, by_columns)]
    assert said in str(define(lambda o, a, b: a @ b, *inputs).explain(inputs))


@pytest.fixture
def automatic(monkeypatch, _generated, fresh):
    monkeypatch.setenv("FUSER_MATMUL", "auto")
    monkeypatch.setattr("fuser.service.products._features", lambda: frozenset(["avx2", "fma"]))


@pytest.mark.parametrize(
    ("left", "right", "said"),
    [
        ((5000, 3), (3, 3), "little depth"),
        ((500, 3), (3, 3), "generated product is the faster"),
        ((5000, 17), (17, 3), "generated product is the faster"),
        ((20, 9000), (9000, 20), "great depth"),
        ((200, 9000), (9000, 20), "generated product is the faster"),
        ((100, 1, 50), (100, 50, 2), "few results"),
        ((5000,), (5000,), "few results"),
    ],
)
def test_the_library_keeps_large_skinny_products(left, right, said, automatic):
    inputs = whole(*left), whole(*right)
    fd = define(lambda o, a, b: a @ b, *inputs)
    assert said in str(fd.explain(inputs))
    assert torch.equal(fd.execute(inputs)[0], torch.matmul(*inputs))


def test_proportions_choose_between_two_plans(automatic):
    linear, w = fuser.jit(F.linear), whole(20, 4)
    with fuser.watch() as report:
        for rows in (100, 4075, 4076, 9000, 300):
            assert torch.equal(linear(x := whole(rows, 4), w), F.linear(x, w))
    assert fuser.stats().concretizations == 2
    assert "not little depth -> little depth" in str(report)


def test_attention_has_one_plan_in_any_proportions(automatic):
    attend = fuser.jit(F.scaled_dot_product_attention)
    for queries, keys in ((5, 7), (3000, 7), (2, 9000)):
        inputs = [torch.randn(1, 2, n, 8) for n in (queries, keys, keys)]
        torch.testing.assert_close(attend(*inputs), F.scaled_dot_product_attention(*inputs))
    assert fuser.stats().concretizations == 1


SHAPES = {
    "batched": ((3, 5, 40), (3, 40, 20)),
    "one weight for a batch": ((3, 5, 40), (40, 20)),
    "batches that broadcast": ((2, 1, 5, 40), (3, 40, 20)),
    "matrix and vector": ((70, 40), (40,)),
    "vector and batch": ((40,), (3, 40, 20)),
    "two vectors": ((40,), (40,)),
}


@pytest.mark.parametrize("name", SHAPES)
def test_every_form_of_matmul(name, device):
    a, b = (whole(*shape).to(device) for shape in SHAPES[name])
    assert torch.equal(fuser.jit(torch.matmul)(a, b), a @ b)
    assert steps(lambda o, a, b: a @ b, a, b) == (1, 0)


@pytest.mark.parametrize("rows", [1, 20, 70])
@pytest.mark.parametrize("by_columns", [False, True])
def test_a_long_depth_is_as_accurate_as_eagers(rows, by_columns):
    b = lying(torch.randn(65_536, 26), by_columns)
    assert_accurate(torch.matmul, torch.randn(rows, 65_536), b)


def test_results_do_not_depend_on_the_threads(two_threads):
    product, b = fuser.jit(torch.matmul), torch.randn(500, 300)
    operands = [torch.randn(rows, 500) for rows in (2, 30, 600)]
    shared = [product(a, b) for a in operands]
    torch.set_num_threads(1)
    assert all(torch.equal(product(a, b), result) for a, result in zip(operands, shared))


def test_launches_at_the_same_time_share_no_scratch_memory():
    product = fuser.jit(torch.matmul)
    pairs = [(whole(m, k), whole(k, n)) for m, k, n in SIZES] * 4
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(product, *zip(*pairs))
    assert all(torch.equal(ours, a @ b) for ours, (a, b) in zip(results, pairs))


def test_infinities_and_nan_reach_only_their_own_results():
    for rows, by_columns in itertools.product((3, 20, 70), (False, True)):
        a, b = whole(rows, 131), lying(whole(131, 29), by_columns)
        a[1, -1], b[-1, -1], b[0, 3] = torch.nan, torch.inf, -torch.inf
        torch.testing.assert_close(fuser.jit(torch.matmul)(a, b), a @ b, equal_nan=True)


def _int4(o, x, packed, scales):
    codes = o.cat([(packed & 15)[..., None], (packed >> 4)[..., None]], -1)
    groups = o.reshape(o.cast(codes, torch.float32), [packed.size(0), -1, 32])
    return x @ o.transpose(o.reshape((groups - 8) * scales, [packed.size(0), -1]), 0, 1)


def _gated(o, x, gate, up):
    return o.silu(x @ o.transpose(gate, 0, 1)) * (x @ o.transpose(up, 0, 1))


FUSED = {
    "an epilogue": (
        lambda o, x, w, bias, residual: o.relu(o.addmm(bias, x, w)) + residual,
        lambda m: (whole(m, 70), whole(70, 30), whole(30), whole(m, 30)),
    ),
    "an epilogue on split columns": (
        lambda o, x, w, scale: o.reshape(x @ w, [x.size(0), -1, 10]) * scale,
        lambda m: (whole(m, 70), whole(70, 30), whole(3, 1)),
    ),
    "slices and a pad": (
        lambda o, x, w: o.pad(x[:, 3:], [1, 2]) @ w[:, 1::2],
        lambda m: (whole(m, 70), whole(70, 60)),
    ),
    "merged heads": (
        lambda o, x, w: o.reshape(o.permute(x, [1, 0, 2]), [x.size(1), -1]) @ o.transpose(w, 0, 1),
        lambda m: (whole(7, m, 20), whole(30, 140)),
    ),
    "int8 weights": (
        lambda o, x, w, scales: (x @ o.transpose(o.cast(w, torch.float32), 0, 1)) * scales,
        lambda m: (whole(m, 150), whole(30, 150, dtype=torch.int8), whole(30)),
    ),
    "int4 weights": (
        _int4,
        lambda m: (whole(m, 160), torch.randint(256, (30, 80), dtype=torch.uint8), whole(30, 5, 1)),
    ),
    "siblings": (_gated, lambda m: (whole(m, 150), whole(30, 150), whole(30, 150))),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_product_and_its_neighbours_are_one_kernel(name):
    program, make = FUSED[name]
    assert steps(program, *make(5)) == (1, 0)
    fd = define(program, *make(5))
    for rows in (5, 20, 70):
        assert_like_eager(fd, program, *make(rows))


def test_a_product_is_written_straight_into_a_cache(fresh):
    def append(cache, x, w, start):
        heads = F.linear(x, w).unflatten(-1, (cache.shape[1], -1)).transpose(1, 2)
        cache[:, :, start : start + x.shape[1]] = heads

    cache, x, w = whole(2, 5, 9, 6), whole(2, 3, 40), whole(30, 40)
    expected = cache.clone()
    append(expected, x, w, 4)
    fuser.jit(append)(cache, x, w, 4)
    assert torch.equal(cache, expected)
    assert fuser.stats().kernels_compiled == 1


def test_a_product_that_overwrites_its_operand_reads_it_first():
    def square(x, w):
        x.copy_(x @ w)

    x, w = whole(70, 120), whole(120, 120)
    expected = x @ w
    fuser.jit(square)(x, w)
    assert torch.equal(x, expected)


def test_a_bad_index_before_a_product_raises():
    picked = fuser.jit(lambda table, ids, w: table[ids] @ w)
    table, w = whole(9, 40), whole(40, 30)
    assert torch.equal(picked(table, torch.tensor([8, 0]), w), table[[8, 0]] @ w)
    with pytest.raises(IndexError):
        picked(table, torch.tensor([9, 0]), w)


def test_an_activation_between_two_products_is_computed_once():
    def block(o, x, up, down):
        return o.gelu(x @ up) @ down

    inputs = whole(5, 20), whole(20, 30), whole(30, 20)
    lowered = lower_graph(define(block, *inputs).concretize(inputs).graph, generates=lambda _: True)
    ops = [{lowered.graph.nodes[p].op for p in launch.covered} for launch in lowered.launches]
    assert ["gelu" in covered for covered in ops] == [True, False]


def test_a_product_is_added_to_a_later_scatter_in_its_own_kernel():
    def tied(x, grad, rows):
        product = (x.T @ grad).T
        table = torch.zeros_like(product).index_add(0, rows, x)
        x.mul_(2)
        return product + table

    inputs = whole(5, 8), whole(5, 30), torch.tensor([3, 0, 3, 29, 7])
    call = fuser.jit(tied).definition(*inputs).concretize(inputs)
    lowered = lower_graph(call.graph, generates=lambda node: True)
    ops = [{lowered.graph.nodes[p].op for p in launch.covered} for launch in lowered.launches]
    assert sum({"dot", "add"} <= each for each in ops) == 1
    copies = [x.clone() for x in inputs]
    assert torch.equal(fuser.jit(tied)(*inputs), tied(*copies))
    assert torch.equal(inputs[0], copies[0])


def test_gradients_are_generated_too():
    inputs = [whole(*shape).requires_grad_() for shape in ((2, 20, 40), (30, 40), (30,))]
    ours, eager = (
        torch.autograd.grad(f(*inputs).square().sum(), inputs)
        for f in (fuser.jit(F.linear), F.linear)
    )
    torch.testing.assert_close(ours, eager, rtol=0, atol=0)


def test_the_rows_choose_among_three_kernels_of_one_plan(fresh):
    linear, w = fuser.jit(F.linear), whole(30, 200)
    for rows in (2, 8, 9, 64, 65, 600, 3):
        linear(whole(rows, 200), w)
    assert (fuser.stats().concretizations, fuser.stats().kernels_compiled) == (1, 3)


@pytest.mark.parametrize(
    ("setting", "dtype", "said"),
    [
        ("generated", torch.float32, "a kernel: FUSER_MATMUL is generated"),
        ("library", torch.float32, "a library call: FUSER_MATMUL is library"),
        ("generated", torch.float64, "a library call: none is generated in float64"),
    ],
)
def test_explain_says_which_ran_and_why(setting, dtype, said, monkeypatch, fresh):
    monkeypatch.setenv("FUSER_MATMUL", setting)
    inputs = whole(3, 4, dtype=dtype), whole(4, 5, dtype=dtype)
    fd = define(lambda o, a, b: a @ b, *inputs)
    assert said in str(fd.explain(inputs))
    fd.execute(inputs)
    assert fuser.stats().kernels_compiled == said.startswith("a kernel")


@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_tiles_are_vector_multiply_adds_on_each_processor(processor):
    (description, register), inputs = PROCESSORS[processor], (whole(3, 4), whole(5, 4).T)
    call = define(lambda o, a, b: a @ b, *inputs).concretize(inputs)
    (launch,) = lower_graph(call.graph, generates=lambda node: True).launches
    for variant in ((0, 0), (2, 0)):
        code = CpuTarget(description).compile(launch.bound.kernel, variant, launch.about).assembly
        fused = [line for line in code.splitlines() if "fmadd" in line or "fmla" in line]
        assert len(fused) >= 12 and all(register in line for line in fused)
