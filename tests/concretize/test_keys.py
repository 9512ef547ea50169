"""What a key depends on, and what it does not."""

from itertools import product

import pytest
import torch

import fuser
from tests.eager import assert_like_eager, define

X = torch.randn(4, 5)


def window(o, x, a, b):
    return o.exp(x[:, a:b]) * 2


def keys(program, calls):
    fd = define(program, *calls[0])
    return {fd.concretize(inputs).key for inputs in calls}


def meta(*shape):
    return torch.empty(shape, device="meta")


def test_every_window_needs_few_keys_and_fewer_kernels(fresh):
    fd, bounds = define(window, X, 0, 0), [*range(-7, 8), 2**62, -(2**62)]
    for extent, a, b in product(range(6), bounds, bounds):
        x = torch.randn(3, extent)
        assert torch.allclose(fd.execute([x, a, b])[0], x[:, a:b].exp() * 2)
    assert fuser.stats().concretizations <= 40
    assert fuser.stats().kernels_compiled <= 4


def test_moving_the_start_off_zero_makes_a_key_but_no_kernel(fresh):
    fd = define(window, X, 0, 0)
    for start in (0, 1):
        assert_like_eager(fd, window, X, start, 4)
    assert (fuser.stats().concretizations, fuser.stats().kernels_compiled) == (2, 1)


def test_new_sizes_and_bounds_on_the_same_branches_make_nothing(fresh):
    fd = define(window, X, 0, 0)
    for rows, extent in product((1, 2, 33), range(6, 60, 7)):
        assert_like_eager(fd, window, torch.randn(rows, extent), extent // 3, -1 - extent // 5)
    assert (fuser.stats().concretizations, fuser.stats().kernels_compiled) == (1, 1)


def test_equal_code_in_two_fusions_is_compiled_once(fresh):
    for _ in range(2):
        define(window, X, 0, 0).execute([X, 1, 4])
    assert (fuser.stats().concretizations, fuser.stats().kernels_compiled) == (2, 1)


@pytest.mark.parametrize("inferred", [None, 0, 1, 2])
def test_splitting_an_axis_is_one_key_whatever_the_factors(inferred):
    calls = [
        [meta(b * s, h), *(-1 if axis == inferred else n for axis, n in enumerate((b, s, h)))]
        for b, s, h in product((2, 3, 4, 6, 16), repeat=3)
    ]
    assert len(keys(lambda o, x, *sizes: o.reshape(x, sizes) * 2, calls)) == 1


def test_splitting_heads_is_one_key():
    def heads(o, qkv, length, count):
        width = qkv.size(2) // 3
        q = o.reshape(qkv[:, :length, width : 2 * width], [qkv.size(0), length, count, -1])
        return o.reshape(q[:, :, 1:], [qkv.size(0), length, -1]) * 2

    calls = [
        [meta(b, t + 2, 3 * count * size), t, count]
        for b, t, count, size in product((2, 5), (2, 7), (3, 4), (2, 8))
    ]
    assert len(keys(heads, calls)) == 1


def test_all_empty_slices_are_one_key():
    bounds = [(a, b) for a, b in product(range(-7, 8), repeat=2) if not range(5)[a:b]]
    assert len(keys(window, [[X, a, b] for a, b in bounds])) == 1


def test_a_size_of_one_is_no_field_where_it_changes_nothing():
    assert len(keys(lambda o, x: o.exp(x), [[meta(1, 1)], [meta(1, 5)], [meta(7, 3)]])) == 1
    assert len(keys(lambda o, x: o.sum(x, 1), [[meta(1, 1)], [meta(1, 5)], [meta(7, 3)]])) == 2


def test_the_value_of_a_scalar_operand_is_no_field():
    assert len(keys(lambda o, x, c: x * c, [[X, c] for c in (0.0, 1.0, -2.5)])) == 1


def test_a_layout_is_a_field_but_its_strides_are_not():
    layouts = [meta(4, 5), meta(5, 4).T, meta(9, 3).T, meta(4, 9)[:, :5], meta(4, 7)[:, :3]]
    assert len(keys(lambda o, x: x * 2, [[x] for x in layouts])) == 3


def test_what_is_proved_ahead_is_no_field():
    key = define(lambda o, x: x[0 : x.size(0)], X).concretize([X]).key
    assert [field.op for field in key.fields] == ["input", "input"]


def test_a_field_knows_its_op_and_line():
    fd = define(window, X, 0, 0)
    first, second = (fd.concretize([X, a, 4]).key for a in (1, -4))
    field = next(b for a, b in zip(first.fields, second.fields) if a != b)
    assert (field.op, field.subject, field.outcome) == ("slice", "start of axis 1", "negative")
    assert field.source.text == "return o.exp(x[:, a:b]) * 2"
    assert f"{field.source.place}  slice, start of axis 1: negative" in str(second)


def test_concretizing_compiles_nothing_and_prints_simplified_extents(fresh):
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], name="x")
        a, b = (fd.define_scalar(dtype=torch.int64, name=name) for name in "ab")
        fd.add_output(fd.ops.pad(x[:, a:b], [a, 0]))
    text = str(fd.concretize([meta(4, 9), 2, 7]))
    assert "[x.size(0), b - a] = slice(x" in text
    assert "[x.size(0), b] = pad(" in text
    assert fuser.stats().kernels_compiled == 0


def test_a_key_prints_contiguity_as_a_person_would_write_it():
    fd = define(lambda o, x: -x, X)
    assert "(x0.is_contiguous())" in str(fd.concretize([X]).key)
    assert "(not x0.is_contiguous() and " in str(fd.concretize([X.T]).key)


def test_whether_a_float_fill_fits_is_no_part_of_the_guard():
    computed, constant = (
        define(program, X).concretize([X]).key
        for program in (
            lambda o, x: o.pad(x, [1, 1], 1 / x.size(0)),
            lambda o, x: o.pad(x, [1, 1]),
        )
    )
    assert len(computed.guard) == len(constant.guard)


def test_reset_forgets_plans_kernels_and_counts(fresh):
    fd = define(window, X, 0, 0)
    for _ in range(2):
        fd.execute([X, 1, 4])
        assert (fuser.stats().concretizations, fuser.stats().kernels_compiled) == (1, 1)
        fuser.reset()
        assert (fuser.stats().concretizations, fuser.stats().kernels_compiled) == (0, 0)
