"""Each op of `fuser.nvfuser` against a formula in eager, above all where torch's op differs."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fuser.nvfuser import DataType, FusionDefinition
from fuser.nvfuser.pointwise import ROWS

A, B = torch.tensor([7, -7, 7, -7, 0]), torch.tensor([2, 2, -2, -2, 3])


def test_integers_divide_as_in_c(run):
    def program(fd, a, b):
        return [getattr(fd.ops, op)(a, b) for op in ("div", "mod", "fmod", "remainder", "truediv")]

    rest = torch.tensor([1, -1, 1, -1, 0])
    assert_close(run(program, A, B), [torch.tensor([3, -3, -3, 3, 0]), rest, rest, A % B, A / B])
    for a, b, left in zip(A.tolist(), B.tolist(), rest.tolist()):
        assert run(program, a, b) == [int(a / b), left, left, a % b, a / b]


def test_scalar_arithmetic_gives_nan_and_infinities_where_python_raises(run):
    def program(fd, zero, negative):
        o = fd.ops
        huge = o.reciprocal(zero)
        return [huge, o.div(negative, zero), o.sqrt(negative), o.floor(huge), o.log(zero)]

    expected = [math.inf, -math.inf, math.nan, math.inf, -math.inf]
    assert_close(run(program, 0.0, -2.5), expected, equal_nan=True)


def test_a_float_scalar_and_one_that_a_kernel_computes_can_be_sizes(run):
    def program(fd, x, n):
        o = fd.ops
        return [o.reshape(x, [o.truediv(12, n), -1]), o.reshape(x, [o.gcd(n, 6), -1])]

    assert [y.shape for y in run(program, torch.randn(12), 4)] == [(3, 4), (2, 6)]


def test_arithmetic_on_halves_gives_float32_and_is_not_rounded(run):
    def program(fd, x, y):
        o = fd.ops
        return [o.mul(o.add(x, y), x), o.neg(x), o.exp(x), o.lt(x, 0.1), o.var(x, [0])]

    x, y = torch.randn(2, 40).half()
    x[0] = 0.1  # which rounds down
    a, b = x.float(), y.float()
    assert_close(run(program, x, y), [(a + b) * a, -a, a.exp(), a < 0.1, a.var()])


def test_other_ops_keep_a_half_type(run):
    def program(fd, x):
        o = fd.ops
        return [o.abs(x), o.relu(x), o.where(o.gt(x, 0), x, 2.0), o.sum(x), o.clamp(x, None, 0.5)]

    x = torch.randn(40).bfloat16()
    assert_close(run(program, x), [x.abs(), x.relu(), x.where(x > 0, 2), x.sum(), x.clamp(max=0.5)])


def test_a_scalar_promotes_with_its_own_type(run):
    def program(fd, counts, x, wide):
        o, single = fd.ops, fd.define_scalar(0.5, DataType.Float)
        test, small = o.gt(counts, 0), fd.define_scalar(3, DataType.Int32)
        return [
            *(o.mul(counts, 0.5), o.mul(counts, single), o.mul(x, 0.5), o.add(counts, 1)),
            *(o.where(test, 1.0, 2.0), o.where(test, single, single), o.where(test, small, small)),
            *(o.add(x, o.sum(wide)), o.add(x, o.select(wide, 0, 0))),
        ]

    found = [y.dtype for y in run(program, A.int(), A.float(), A.double())]
    f32, f64, i32 = torch.float32, torch.float64, torch.int32
    assert found == [f64, f32, f32, i32, f64, f32, i32, f64, f32]


_FORMULAS = {
    "segment_set": torch.clone,
    "set": torch.clone,
    "silu": F.silu,
    "erfcinv": lambda x: torch.erfinv(1 - x.double()).float(),
    "threshold": lambda x, t, value: torch.where(x <= t, value, x),
    "addcmul": lambda x, a, b, scale: x + a * b * scale,
    "truediv": torch.true_divide,
    "mod": torch.fmod,
    "logical_right_shift": lambda x, n: ((x.long() % 2**32) >> n).int(),
    "imag": None,
}


@pytest.mark.parametrize("kind", ["floats", "integers"])
def test_every_pointwise_row_has_its_formulas_value(run, kind):
    whole = {name for name in ROWS if "bitwise" in name or name in ("gcd", "logical_right_shift")}
    if kind == "integers":
        names = sorted(whole)
        operands = [torch.tensor([-(2**31), -9, -1, 12, 2**31 - 2]), torch.tensor([2, 0, 31, 3, 4])]
        operands = [x.int() for x in operands]
    else:
        names = sorted(ROWS.keys() - whole - {"imag"})
        operands = list(torch.rand(4, 19) * 1.8 - 0.9)

    def program(fd, *values):
        return [getattr(fd.ops, name)(*values[: ROWS[name].arity]) for name in names]

    expected = {
        name: (_FORMULAS.get(name) or getattr(torch, name))(*operands[: ROWS[name].arity])
        for name in names
    }
    assert_close(dict(zip(names, run(program, *operands))), expected, equal_nan=True)


def test_clamp_and_threshold_convert_their_bounds(run):
    def program(fd, a):
        o = fd.ops
        return [o.clamp(a, -2.5, 2.5), o.clamp(a, 1, None), o.threshold(a, 0.5, 9.9)]

    assert_close(run(program, A), [A.clamp(-2, 2), A.clamp(min=1), A.where(A > 0, 9)])


def test_indexing_takes_the_index_before_the_axis(run):
    def program(fd, x, index, row, at):
        o = fd.ops
        return [
            *(o.select(x, 0, 1), o.select(x, at, 0), o.index_select(x, row, 1)),
            *(o.index_select(x, o.broadcast(row, [True, False]), 1), o.gather(x, index, 1)),
            *(o.take_along_axis(x, index, 1), o.scatter(x, index, 5.0, 1)),
        ]

    x, row = torch.randn(3, 4), torch.tensor([3, 0])
    expected = [x[:, 0], x[2], x[:, row], x[:, row], x[:1, row], x[:, row]]
    assert_close(run(program, x, row[None], row, 2), [*expected, x.scatter(1, row[None], 5.0)])


def test_reductions_in_each_of_their_forms(run):
    def program(fd, x):
        o = fd.ops
        return [
            *(o.sum(x, DataType.Double), o.prod(x, 1, True), o.max(x, dim=0), o.min(x, axes=[-1])),
            *o.welford(x, [1]),
            *o.var_mean(x, [0], 0, True),
        ]

    x = torch.randn(3, 5)
    plain = [x.double().sum(), x.prod(1, True), x.amax(0), x.amin(1)]
    welford = [x.mean(1), x.var(1, correction=0) * 5, torch.full([3], 5)]
    moments = torch.var_mean(x, 0, correction=0, keepdim=True)
    assert_close(run(program, x), [*plain, *welford, *moments])


def test_scans_keep_their_type_and_give_only_values(run):
    def program(fd, x):
        o = fd.ops
        return [o.cumsum(x, 0), o.cumsum(x, 0, 10), o.cumprod(x, 0), o.cummax(x, 0), o.cummin(x, 0)]

    x = torch.tensor([2, -3, 5, 1], dtype=torch.int32)
    expected = [x.cumsum(0), x.cumsum(0) + 10, x.cumprod(0), x.cummax(0)[0], x.cummin(0)[0]]
    assert_close(run(program, x), [y.int() for y in expected])


def test_movement_and_sorts(run):
    def program(fd, x, y):
        o = fd.ops
        padded = [o.pad(x, [0, 0, 0, 2]), o.pad(y, [0, 0, 3, 0])]
        return [
            *(o.cat(padded, 0, manual_padding=True), o.triu(x, 1), o.iota(3, 5, 2)),
            o.broadcast_in_dim(x, [3, 2, x.size(1)], [2, 0]),
            o.full([2], 1e10, DataType.Half),
            *(o.argsort(x, 1, True), *o.topk(x, 2, sorted=True)),
        ]

    x, y = torch.randn(3, 4), torch.randn(2, 4)
    expected = [torch.cat([x, y]), x.triu(1), torch.tensor([5, 7, 9]), x[:, None].expand(3, 2, 4)]
    expected += [torch.full([2], math.inf).half(), x.argsort(1, True), *x.topk(2)]
    assert_close(run(program, x, y), expected)


@pytest.mark.parametrize("order", [1.0, 2.0, math.inf])
def test_an_embedding_shortens_the_rows_of_its_weight(run, order):
    def program(fd, ids, weight, limit, norm):
        return [fd.ops.embedding_fwd(ids, weight, None, limit, norm)]

    ids, weight = torch.tensor([4, 1, 4]), torch.randn(6, 8)
    weight[1] *= 0.01
    theirs = weight.clone()
    expected = F.embedding(ids, theirs, max_norm=0.5, norm_type=order)
    assert_close([*run(program, ids, weight, 0.5, order), weight], [expected, theirs])


def test_floats_of_eight_bits_are_converted(run):
    def program(fd, x, small):
        return [fd.ops.cast(x, DataType.Float8_e5m2), fd.ops.add(small, x)]

    x = torch.randn(9)
    small = x.to(torch.float8_e4m3fn)
    rounded, total = run(program, x, small)
    assert_close([rounded.float(), total], [x.to(torch.float8_e5m2).float(), small.float() + x])


def test_random_ops_have_their_distributions_and_follow_the_seed(run):
    def program(fd, x, high):
        wide = fd.ops.normal(1.0, 3.0, x.shape(), dtype=DataType.Double)
        return [fd.ops.uniform(-2.0, high, x.shape()), wide, fd.ops.uniform(-2.0, high, x.shape())]

    torch.manual_seed(1)
    first, normal, second = run(program, torch.empty(300, 200), 6.0)
    assert -2 <= first.min() < -1.99 and 5.99 < first.max() < 6 and not first.equal(second)
    assert abs(normal.mean() - 1) < 0.06 and abs(normal.std() - 3) < 0.06
    torch.manual_seed(1)
    assert run(program, torch.empty(300, 200), 6.0)[0].equal(first)


def test_a_seed_and_an_offset_fix_the_numbers(run):
    def program(fd, offset):
        return [fd.ops.uniform(0.0, 1.0, [50], rng_seed=7, rng_offset=offset)]

    first, again, other = (run(program, offset)[0] for offset in (0, 0, 1))
    assert first.equal(again) and (first != other).all()


def test_a_definition_with_a_random_op_validates():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(fd.ops.add(x, fd.ops.normal(0.0, 1.0, x.shape())))
    assert fd.validate([torch.zeros(99)])[0].std() > 0.5


def test_complex_operands_have_torchs_meanings(run):
    def program(fd, z, w):
        o = fd.ops
        return [o.mul(z, 2j), o.div(z, w), o.rsqrt(z), o.sum(z, [0]), o.where(o.eq(z, w), z, 1j)]

    z, w = torch.randn(2, 3, 5, dtype=torch.complex64)
    expected = [z * 2j, z / w, z.rsqrt(), z.sum(0), torch.where(z == w, z, 1j)]
    assert_close(run(program, z, w), expected)
