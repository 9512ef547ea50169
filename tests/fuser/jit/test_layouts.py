"""A tensor has eager's strides before and after a write, and every view is one."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuser
from tests.fuser.backend.oracle import assert_matches

PROGRAMS = {}
LAYOUTS = {
    "dense": lambda x: x[:4, :6].contiguous(),
    "gaps": lambda x: x[1:5, 2:8],
    "steps": lambda x: x[:4, :12:2],
    "transposed": lambda x: x[:6, :4].contiguous().t(),
    "transposed with gaps": lambda x: x[:6, 1:5].t(),
}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


@program
def flattens_what_it_wrote(x):
    return x.add_(100).reshape(-1)


@program
def flattens_twice(x):
    x -= x.amax()
    return x.flatten(), x.flatten(), x.t().reshape(3, 8) * 2


@program
def clears_a_contiguous_version(x):
    return x.mul_(2).contiguous().zero_()


@program
def branches_on_layout(x):
    x.clamp_(min=0)
    return x + (1 if x.is_contiguous() else 2 if x.t().is_contiguous() else 3), x.stride()


@program
def asks_about_the_part_that_it_wrote(x):
    part = x[:, 1:3]
    part.neg_()
    part.reshape(-1)[0] = 9
    return part.is_contiguous(), part.stride(), part.flatten(), x + 0


@program
def writes_a_part_of_an_intermediate(x):
    y = x * 2
    part = y[1:, ::2].fill_(3)
    part.contiguous().add_(1)
    return y, part.reshape(-1), part.stride()


@program
def updates_a_row_then_regroups(x):
    x[1] = 0
    groups = x.reshape(2, 12)
    groups[0, 0] = 5
    return groups, x.ravel()[2:]


@program
def reshapes_before_it_writes(x):
    flat = x.reshape(-1)
    x.sub_(1)
    flat.mul_(3)
    return flat, x.clone()


@program
def returns_windows(x):
    return x.unfold(1, 3, 2), (x + 1).unfold(0, 2, 1)[1:], x.unfold(1, 2, 2).sum(-1)


@program
def returns_diagonals(x):
    y = x.exp()
    return x.diagonal(), x.diagonal(2), y.diagonal(-1, 1, 0), y, x.diagonal(9)


@program
def asks_about_windows(x):
    windows, diagonal = x.unfold(1, 2, 2), x.diagonal(1)
    windows.reshape(4, -1).add_(1)
    diagonal.contiguous().zero_()
    return windows.stride(), windows.is_contiguous(), diagonal.stride(), x * 1


@program
def damps_the_diagonal(x):
    diagonal = x.diagonal(1)
    x *= 2
    diagonal.add_(0.5)
    return diagonal, x.sum(0)


@program
def scales_separate_windows(x):
    windows = x.unfold(1, 2, 4)
    windows.mul_(3)
    return windows, x + 1


@program
def writes_one_of_overlapping_windows(x):
    windows = x.unfold(1, 3, 1)
    windows[:, 1] += 10
    windows[0].zero_()
    return windows.sum(1)


@program
def writes_one_row_of_an_expansion(x):
    wide = x[0].expand(3, -1)
    wide[1].add_(1)
    wide[2, :2] = 7
    return wide, wide * 2


@program
def fills_an_expansion(x):
    x[:, :1].expand(-1, 5).fill_(2)
    x[1].expand(2, 3, 6)[:, 1:, 4].zero_()
    return x[None].expand(1, 4, 6).mul_(3)


@program
def writes_under_a_reshaped_expansion(x):
    y = x + 0
    y[0].expand(2, 2, 6).reshape(4, 6)[1, 2] = 5
    return y


@program
def returns_its_bits(x):
    y = x + 1
    return x.view(torch.int32), y.view(torch.int32)[1:].t(), y, x.view(torch.float32)


@program
def clears_the_low_bits(x):
    bits = x.view(torch.int32)
    bits &= -65536
    bits[0] ^= 1 << 20
    return x * 1, bits


@program
def writes_under_a_view_of_its_bits(x):
    bits = x.view(torch.int32)
    x.abs_()
    return bits >> 23, bits.is_contiguous(), bits.reshape(-1)


@program
def views_it_in_other_sizes(x):
    y = x.contiguous() * 1
    octets = y.view(torch.uint8)
    octets[:, ::4] = 0
    return octets, y[1:].view(torch.int64), y, octets.stride()


@program
def draws_like_its_windows(x):
    windows = x.unfold(0, 2, 1)
    return windows + torch.rand_like(windows)


@program
def draws_into_its_memory(x):
    return x.normal_() * 2


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_strides_and_sharing_are_eagers(name):
    jitted = fuser.jit(PROGRAMS[name])
    for layout in LAYOUTS.values():
        assert_matches(jitted, PROGRAMS[name], layout(torch.randn(7, 13)))


@pytest.mark.parametrize("name", ["returns_windows", "returns_diagonals", "returns_its_bits"])
def test_a_returned_view_shows_a_later_write(name):
    ours = torch.randn(7, 13)
    theirs = ours.clone()
    results = fuser.jit(PROGRAMS[name])(ours[1:5, 2:8]), PROGRAMS[name](theirs[1:5, 2:8])
    ours += 1
    theirs += 1
    assert_close(results[0][0], results[1][0])


@pytest.mark.parametrize("name", ["returns_diagonals", "damps_the_diagonal", "returns_windows"])
def test_such_a_fusion_is_saved_and_validated(name, tmp_path):
    x = LAYOUTS["gaps"](torch.randn(7, 13))
    fuser.jit(PROGRAMS[name]).definition(x).save(tmp_path / "views.json")
    fuser.FusionDefinition.load(tmp_path / "views.json").validate([x])


def written_copy(function):
    return lambda x: function(x * 2)


@pytest.mark.parametrize(
    "function",
    [
        returns_windows,
        returns_diagonals,
        written_copy(damps_the_diagonal),
        written_copy(scales_separate_windows),
        lambda x: x.unfold(1, 3, 1).square().sum(-1) * x.diagonal().sin()[:, None],
        lambda x: x * (x.view(torch.int32) & 3),
    ],
)
def test_gradients_flow_through_these_views(function):
    assert_matches(fuser.jit(function), function, torch.randn(4, 6, requires_grad=True))


def test_a_write_to_a_contiguous_input_asks_nothing_for_each_shape(traces, monkeypatch):
    jitted = fuser.jit(flattens_what_it_wrote)
    jitted(torch.randn(4, 6))
    monkeypatch.delattr("fuser.tracing.layouts.concretize")
    assert_matches(jitted, flattens_what_it_wrote, torch.randn(5, 7))
    assert traces() == 1


@pytest.mark.parametrize(
    "function",
    [lambda x: x.unfold(1, 3, 1).add_(1), lambda x: x[0].expand(4, 6).copy_(x)],
    ids=["unfold", "expand"],
)
def test_a_write_to_elements_that_share_memory_is_refused(function):
    with pytest.raises(fuser.FuserError, match=r"(?s)share memory.*test_layouts\.py"):
        fuser.jit(function)(torch.randn(4, 6))


def test_a_view_in_another_size_needs_dense_rows():
    with pytest.raises(fuser.FuserError, match="last stride of 1"):
        fuser.jit(lambda x: x.view(torch.uint8))(torch.randn(4, 6).t())


def asks_after_a_write_to_a_reshape(x):
    column = x[:, 2].reshape(-1).add_(1)
    column.contiguous().zero_()
    return column + column.is_contiguous(), column.stride()


def draws_after_a_write(x):
    x[1:] += 1
    x.normal_()
    x[:, 1:].mul_(2).normal_()
    return x + 0


def draws_into_windows(x):
    return (x + 1).unfold(1, 2, 3).normal_() + 0, x.repeat(5, 3).diagonal().normal_() + 0


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "function", [asks_after_a_write_to_a_reshape, draws_after_a_write, draws_into_windows]
)
def test_what_depends_on_strides_sees_eagers(function, layout):
    assert_matches(fuser.jit(function), function, LAYOUTS[layout](torch.randn(8, 12)))


def writes_a_row(x):
    x[-1] = x[0] * 2
    return x + 1


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("view", [lambda x: x[:3].expand(4, 3), lambda x: x.unfold(0, 3, 1)])
def test_a_write_to_an_input_that_repeats_elements_shows_in_each_place(view, tracked):
    jitted, leaf = fuser.jit(writes_a_row), torch.randn(6, requires_grad=tracked)
    jitted(leaf.repeat(2, 1))
    results = [function(view(leaf.clone())) for function in (jitted, writes_a_row)]
    assert_close(*results)
    if tracked:
        assert_close(*(torch.autograd.grad(result.square().sum(), leaf) for result in results))


def picks_from_an_input(x, t):
    row, column = x[t], x[:, t][1:]
    t.add_(1)
    return row, column, x[:, t].contiguous()


def picks_from_a_result(x, t):
    y = x * 2
    return y, y[t]


def writes_around_a_pick(x, t):
    y = x * 2
    row = y[t]
    y.mul_(3)
    y[:, t].mul_(5)
    y[:, t].contiguous().zero_()
    return y + row


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize(
    "function", [picks_from_an_input, picks_from_a_result, writes_around_a_pick]
)
def test_an_index_of_rank_0_gives_a_view(function, tracked):
    jitted = fuser.jit(function)
    for index in (1, -2):
        x = torch.randn(4, 6, requires_grad=tracked)
        assert_matches(jitted, function, x, torch.tensor(index))


@pytest.mark.parametrize("function", [picks_from_an_input, lambda x, t: (x * 2)[t]])
def test_a_returned_pick_is_fused(function):
    fuser.jit(function)(torch.randn(4, 6), torch.tensor(1))
    assert fuser.stats().fallback_ops == 0


def writes_beside_a_copy_and_a_view(x):
    y = x * 2
    flat, same = y.t().flatten(), y.contiguous()
    y.mul_(3)
    flat.add_(1).mul_(5)
    same[0] *= 7
    return y, flat, same


@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_gradients_tell_a_reshape_that_copies_from_one_that_does_not(layout):
    function, x = writes_beside_a_copy_and_a_view, LAYOUTS[layout](torch.randn(8, 12))
    assert_matches(fuser.jit(function), function, x.requires_grad_())
    assert fuser.stats().fallback_ops == 0


def test_a_view_of_a_written_input_can_be_checkpointed():
    def function(x, y):
        flat = y.flatten()
        y.copy_(x)
        return checkpoint(torch.square, flat, use_reentrant=False)

    x = torch.randn(2, 3, requires_grad=True)
    grads = [torch.autograd.grad(f(x, x + 1).sum(), x) for f in (fuser.jit(function), function)]
    assert_close(*grads)


def _write_beside(take):
    def function(x):
        y = x * 1
        take(y).mul_(2)
        return y.sin()

    return function


RECOMPUTED = {
    "dropout": torch.nn.functional.dropout,
    "uniform noise": lambda x: x * torch.rand_like(x),
    "normal noise": lambda x: x * torch.empty_like(x).normal_(),
    "noise under no_grad": lambda x: x * torch.no_grad()(torch.rand_like)(x),
    "noise after a norm": lambda x: x * torch.rand_like(torch.nn.functional.group_norm(x, 2)),
    "a branch on layout": lambda x: x.sin() if x.is_contiguous() else x.cos(),
    "a stride": lambda x: (x * x.stride(1)).sin(),
    "a write to a reshape": _write_beside(lambda y: y.reshape(-1)),
    "a write to contiguous": _write_beside(lambda y: y.contiguous()),
    "a write to a format": _write_beside(lambda y: y.to(memory_format=torch.channels_last)),
}


@pytest.mark.parametrize("written", [False, True], ids=["plain", "written"])
@pytest.mark.parametrize("inner", RECOMPUTED.values(), ids=RECOMPUTED)
def test_a_checkpoint_sees_the_same_layouts_when_it_runs_again(inner, written):
    def function(x):
        if written:
            x = x.clone()
            x[0] = x[1].contiguous() * 2
        return checkpoint(inner, x, use_reentrant=False)

    def outcome(run, order):
        torch.manual_seed(0)
        x = torch.randn(2, 4, 4, 4).permute(order).requires_grad_()
        return (y := run(x)), torch.autograd.grad(y.square().sum(), x)

    jitted = fuser.jit(function)
    for order in ((0, 1, 2, 3), (0, 3, 1, 2), (0, 1, 3, 2)):
        assert_close(outcome(jitted, order), outcome(function, order))


def _scaled_by_a_write(x):
    scale = x * 1
    scale.reshape(-1).mul_(2)
    return scale


@pytest.mark.parametrize(
    "scale", [lambda x: 1 if x.is_contiguous() else 3, lambda x: x.stride(0), _scaled_by_a_write]
)
def test_a_custom_backward_sees_the_layout_of_what_was_saved(scale):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2 + 1

        @staticmethod
        def backward(ctx, grad):
            return grad * scale(*ctx.saved_tensors)

    jitted = fuser.jit(lambda x: Scaled.apply(x))
    for x in (torch.randn(3, 4).requires_grad_(), torch.randn(4, 3).t().requires_grad_()):
        assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (jitted, Scaled.apply)))


def test_a_backward_pass_that_writes_an_input_runs_eagerly():
    def statistics(wrap):
        torch.manual_seed(0)
        norm, x = torch.nn.BatchNorm1d(3), torch.randn(5, 3, requires_grad=True)
        wrap(lambda x: checkpoint(norm, x, use_reentrant=False).sin())(x).sum().backward()
        return norm.state_dict(), x.grad

    assert_close(statistics(fuser.jit), statistics(lambda function: function))


def test_a_detached_input_takes_the_gradient_of_what_is_written_to_it():
    def function(x, y):
        detached = x.detach()
        detached[1] = y[0] * 2
        return detached, detached[1:]

    x, y = (torch.randn(3, 4, requires_grad=True) for _ in "xy")
    assert_matches(fuser.jit(function), function, x, y)


@pytest.mark.parametrize("layout", ["dense", "transposed", "transposed with gaps"])
@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.sort(0).values,
        lambda x: x.sort(1).indices,
        torch.randn_like,
        lambda x: torch.rand_like(x, memory_format=torch.contiguous_format),
        lambda x: torch.special.zeta(x[0].abs() + 2, x.abs()),
    ],
)
def test_an_op_left_to_aten_orders_its_result_as_eager_does(op, layout):
    def function(x):
        y = op(x)
        return y, y.flatten(), y.is_contiguous()

    assert_matches(fuser.jit(function), function, LAYOUTS[layout](torch.randn(8, 12)))


def test_that_order_costs_no_copy_where_it_is_row_major():
    fuser.jit(lambda x: x.sort(1))(torch.randn(4, 6))
    assert fuser.stats().kernels_compiled == 0


@pytest.mark.parametrize("shape", [(1, 0), (3, 0), (1, 3), (3, 1)])
def test_a_view_in_another_type_ignores_strides_that_reach_no_element(shape):
    def function(x):
        return x.neg().view(torch.int16).view(x.dtype)

    assert_matches(fuser.jit(function), function, torch.randn(shape))


def test_a_number_can_be_assigned_to_windows_that_overlap():
    def function(x):
        x.unfold(1, 3, 1)[1:, 2:] = 7

    assert_matches(fuser.jit(function), function, torch.randn(4, 6))


@pytest.mark.parametrize("given", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_a_conversion_to_a_format_copies_only_from_another(given, form):
    def function(x):
        return (
            x.to(memory_format=form).add_(1),
            x.float(memory_format=form),
            x.double(memory_format=form),
        )

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=given)
    assert_matches(fuser.jit(function), function, x)


def test_ravel_copies_a_column_that_has_a_gradient():
    def function(x):
        y = x * 2
        return y[:, 1].ravel().mul_(3), torch.ravel(y).add_(1), y

    assert_matches(fuser.jit(function), function, torch.randn(4, 6, requires_grad=True))


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("op", [lambda x: x[0] @ x, lambda x: torch.group_norm(x, 2)])
def test_an_op_that_calls_contiguous_inside_gives_a_contiguous_result(op, tracked):
    x = torch.randn(4, 4, 4, requires_grad=tracked).transpose(0, 2)
    assert_close(fuser.jit(op)(x), op(x), check_stride=True)


@pytest.mark.parametrize("made", [lambda x: x.sort().values, torch.digamma, torch.rand_like])
def test_a_result_of_aten_is_drawn_into_in_eagers_order(made):
    def function(x):
        return made(x).uniform_()

    def seeded(run, x):
        torch.manual_seed(0)
        return run(x)

    fast = fuser.jit(function)
    for x in (torch.rand(7, 5).t(), torch.rand(3, 4)):
        assert seeded(fast, x).equal(seeded(function, x))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "view",
    [torch.alias_copy, torch.t, lambda x: x[:1].expand(6, 7), lambda x: x[:, :1].expand(6, 7)],
)
def test_noise_like_windows_is_drawn_in_eagers_order(view, axis):
    def noise(x, size, step):
        return torch.randn_like(x.unfold(axis, size, step))

    run, x = fuser.jit(noise), view(torch.randn(6, 7))
    for size, step in [(2, 1), (5, 1), (4, 1), (4, 2), (2, 3)]:
        torch.manual_seed(0)
        expected = noise(x, size, step)
        torch.manual_seed(0)
        torch.testing.assert_close(run(x, size, step), expected, check_stride=True)
