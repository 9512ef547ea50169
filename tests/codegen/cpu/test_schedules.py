"""Each CPU schedule against eager, on one thread and on several, and for other processors."""

import pytest
import torch

import fuser
from codegen.cpu.locate import in_one_pass
from codegen.cpu.native import Processor
from codegen.cpu.target import CpuTarget
from codegen.kernel.analysis import Analysis
from codegen.pipeline import build_plan, lower_graph
from tests.codegen.test_in_place import assert_updates, define_update
from tests.eager import assert_like_eager, define

EDGES = [(1, 2), (2, 15), (3, 16), (17, 17), (5, 63), (33, 65), (64, 129)]
LARGE, FEW_LONG_ROWS, MANY_SHORT_ROWS = (411, 517), (5, 70_001), (40_003, 3)


def _transposed_sum(o, x):
    flat = o.reshape(x, [x.size(1), x.size(0)])
    return x + o.transpose(flat, 0, 1)


SCHEDULES = {
    "pointwise": (lambda o, x: o.tanh(x[:, 1:]) + x[:, :1], [LARGE, (1, 200_001)]),
    "transpose": (_transposed_sum, [LARGE, MANY_SHORT_ROWS]),
    "rows": (
        lambda o, x: [o.softmax(x, 1), o.argmax(x, 1)],
        [LARGE, FEW_LONG_ROWS, MANY_SHORT_ROWS],
    ),
    "columns": (
        lambda o, x: [x - o.mean(x, 0), o.amin(x, 0)],
        [LARGE, FEW_LONG_ROWS, MANY_SHORT_ROWS],
    ),
    "everything": (lambda o, x: o.var(x[:, 1:] + x[:1, :1], None, 0), [LARGE, FEW_LONG_ROWS]),
    "scan of rows": (lambda o, x: o.cumsum(x, 1), [LARGE, FEW_LONG_ROWS, MANY_SHORT_ROWS]),
    "scan of columns": (lambda o, x: o.cumsum(x, 0), [LARGE, MANY_SHORT_ROWS]),
    "gather": (lambda o, x: x[:, o.iota(x.size(1), -1, -1)] * 2, [LARGE]),
}


@pytest.fixture(params=[1, 2, 3], ids=lambda count: f"{count} threads")
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_equals_eager_and_repeats_its_bits(name, dtype, threads):
    program, large = SCHEDULES[name]
    fd = define(program, torch.ones(1, 1, dtype=dtype))
    for shape in EDGES + large:
        x = torch.randint(-64, 64, shape).to(dtype) / 16
        first = assert_like_eager(fd, program, x)
        assert all(map(torch.equal, first, fd.execute([x])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8, torch.int64], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_a_search_in_one_pass_finds_the_first_extreme_or_nan(dim, dtype, threads):
    def program(o, x):
        padded = o.pad(x, [3, 1, 2, 0], 1)
        operands = x, padded * padded * padded, o.cat([x + 1, x + 2], 1)
        return [search(y, dim) for y in operands for search in (o.argmax, o.argmin)]

    fd = define(program, torch.ones(1, 1, dtype=dtype))
    for shape in [*EDGES, LARGE, FEW_LONG_ROWS, MANY_SHORT_ROWS]:
        x = torch.randint(0, 250, shape).to(dtype)
        lines = x.movedim(dim, 1)
        if dtype.is_floating_point:
            lines[1:2, len(lines[0]) // 2 :: 5], lines[2:3] = torch.nan, -torch.inf
        lines[-1] = 0
        lines[0, -1] = 255
        assert_like_eager(fd, program, x)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_search_reads_its_operand_once(dim):
    fd = define(lambda o, x: o.argmax(x, dim), x := torch.randn(40, 40))
    (launch,) = build_plan(fd.concretize([x]), x.device).plan.launches
    assert len(in_one_pass(Analysis(launch.kernel)).passes) == 1


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64], ids=str)
def test_a_few_interleaved_planes_are_taken_apart(dtype):
    def program(o, x):
        return o.contiguous(o.transpose(x, 0, 1))

    fd = define(program, torch.ones(1, 1, dtype=dtype))
    for shape in [(pixels, planes) for pixels in (16, 32, 33, 300) for planes in (2, 3, 4, 5, 11)]:
        assert_like_eager(fd, program, torch.randint(200, shape).to(dtype))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64], ids=str)
def test_vectors_run_across_many_small_matrices(dtype, threads, fresh):
    def program(o, x):
        return o.pad(o.transpose(x, 2, 3), [0, 1, 1, 0], 1) * x[:, :, :1, :1]

    fd = define(program, torch.ones(1, 1, 1, 1, dtype=dtype))
    for shape in [(2, 5, 3, 3), (2, 300, 3, 3), (3, 9001, 2, 3), (20, 17, 3, 2)]:
        assert_like_eager(fd, program, torch.randint(12, shape).to(dtype))
    assert fuser.stats().kernels_compiled == 2


@pytest.mark.parametrize("dim", [0, 1])
def test_threads_finish_reading_before_an_update_overwrites(dim, threads):
    def program(o, x):
        return [x - o.amax(x, dim, True)]

    fd = define_update(program, torch.ones(1, 1))
    for shape in (LARGE, FEW_LONG_ROWS, MANY_SHORT_ROWS):
        assert_updates(fd, program, torch.randn(shape))


def test_a_check_that_fails_on_any_thread_is_reported(threads):
    a = torch.ones(300_000, dtype=torch.int32)
    fd = define(lambda o, a, b: o.sum(a // b), a, a)
    for position in (0, 150_000, -1):
        with pytest.raises(ZeroDivisionError):
            fd.execute([a, a.index_fill(0, torch.tensor(position), 0)])


_AVX2 = frozenset(("avx", "avx2", "fma", "f16c"))
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
PROCESSORS = {
    "AVX2": (Processor("x86_64-unknown-linux-gnu", "haswell", _AVX2), "ymm"),
    "AVX-512": (Processor("x86_64-unknown-linux-gnu", "skylake-avx512", _AVX512), "zmm"),
    "NEON": (Processor("aarch64-unknown-linux-gnu", "generic", frozenset(["neon"])), ".4s"),
}


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_compiles_to_vector_code_for_each_processor(name, processor):
    x, (description, register) = torch.ones(9, 9, dtype=torch.float16), PROCESSORS[processor]
    target = CpuTarget(description)
    launch = lower_graph(define(SCHEDULES[name][0], x).concretize([x]).graph).launches[0]
    compiled = target.compile(launch.bound.kernel, (0,), launch.about)
    assert compiled.binary.startswith(b"\x7fELF")
    assert register in compiled.assembly
