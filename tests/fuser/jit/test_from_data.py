"""Sizes, bounds and numbers that are held in tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor

import fuser
from concretize.graph.parts import Read, cut
from tests.fuser.backend.oracle import assert_matches, fallbacks


def _signs(*shape):
    """Inputs in which some, none and all of the elements are positive."""
    x = randn(*shape)
    return [(x,), (-x.abs(),), (x.abs(),)]


def _rows(*numbers):
    return [(randn(6, 3), tensor(n)) for n in numbers]


def _boxes(x):
    scores = x[:, 0].sigmoid()
    return (x[scores > 0.5] * 3).clamp(0, 2), scores[scores > 0.5]


def _assigned(x):
    y, keep = x.clone(), x[:, 0] > 0
    y[keep] = y[keep].exp()
    return y


def _experts(x):
    out = torch.zeros_like(x)
    for chosen in (x > 0, x > 1):
        row, column = torch.where(chosen)
        out.index_add_(0, row, x[row] * x[row, column, None])
    return out


PROGRAMS = {
    "bounds": (lambda x, at: x[at[0] : at[1]].softmax(0).sum(0), _rows([1, 4], [3, 3], [-2, 9])),
    "view": (lambda x, n: x[:n], _rows(2, 9)),
    "int": (lambda x, n: x[: int(n)] / max(len(x[n:]), 1), _rows(2, 6)),
    "float": (lambda x: x * x.max().item() + float(x.min()), _signs(5)),
    "returned": (lambda x: (x.argmax().item() + 1, (x > 0).tolist()), _signs(2, 2)),
    "size": (lambda x, n: x.narrow(0, n, 2).sum() + torch.arange(n), _rows(2, 0)),
    "split": (lambda x, n: [y.sum(0) for y in x.split(n.tolist())], _rows([2, 4], [6, 0])),
    "mask": (_boxes, _signs(9, 4)),
    "mask of two axes": (lambda x: x[x > 0].exp(), _signs(3, 5)),
    "masked_select": (lambda x: x.masked_select(x[0] > 0), _signs(3, 5)),
    "nonzero": (lambda x: x.relu().nonzero(), _signs(3, 2, 4)),
    "assigned": (_assigned, _signs(7, 2)),
    "experts": (_experts, _signs(5, 3)),
    "one read after another": (lambda x: (y := x[x > 0] - 1)[y > 0] * 2, _signs(20)),
    "repeats": (lambda x, n: x[:3].repeat_interleave(n, 0) + 1, _rows([2, 0, 3], [0] * 3, [2])),
}


def _trained(arguments):
    return [x.clone().requires_grad_(x.is_floating_point()) for x in arguments]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_equals_eager_in_one_trace(name, traces):
    function, calls = PROGRAMS[name]
    jitted = fuser.jit(function)
    for arguments in calls:
        assert_matches(jitted, function, *arguments)
    assert (traces(), fallbacks()) == (1, 0)


@pytest.mark.parametrize("name", ["bounds", "split", "mask", "assigned", "experts", "repeats"])
def test_gradients_equal_eagers_in_one_trace(name, traces):
    function, calls = PROGRAMS[name]
    jitted = fuser.jit(function)
    for arguments in calls[:2]:
        assert_matches(jitted, function, *_trained(arguments))
    assert traces() == 1


@pytest.mark.parametrize("name", ["bounds", "mask", "repeats"])
def test_every_back_end_runs_the_parts(name, device):
    function, (arguments, *_) = PROGRAMS[name]
    assert_matches(fuser.jit(function), function, *(x.to(device) for x in arguments))


@pytest.mark.gpu
def test_numbers_are_read_from_whichever_device_holds_them(like_eager):
    def function(x, at):
        return x[at[0] : at[1]] * 2, torch.arange((x > 0).sum(), device=x.device), x[at > 1]

    like_eager(function, lambda: [(randn(3, device="cuda"), tensor([0, 2, 3]))])


def _steps(function, *arguments):
    return cut(fuser.jit(function).definition(*arguments)._graph).steps


def test_numbers_that_are_ready_together_are_read_together():
    def four(x, at):
        spans = x[at[0] : at[1]].sum() + x[x > 0].sum()
        return spans + x[x < -1].sum()

    first, read, last = _steps(four, randn(9), tensor([1, 5]))
    assert type(read) is Read and len(read.items) == 4
    assert "sum" in {node.op for node in first.graph.nodes} & {node.op for node in last.graph.nodes}


def test_work_that_no_read_needs_is_fused_with_what_follows():
    jitted = fuser.jit(lambda x, n: x.exp()[: n.sum()].sin())
    jitted(randn(9), tensor([1, 3]))
    assert fuser.stats().kernels_compiled == 2


def test_a_mask_that_is_used_twice_is_counted_once():
    _, read, _ = _steps(lambda x, y, keep: x[keep] * y[keep], randn(4), randn(4), randn(4) > 0)
    assert len(read.items) == 1


def test_a_read_sees_an_earlier_write_and_a_failed_call_writes_nothing():
    def advance(x, cursor):
        cursor += 2
        x[0] = 7
        return x[: cursor[0]].view(2, -1) * x[0].item()

    jitted = fuser.jit(advance)
    assert_matches(jitted, advance, randn(8), tensor([2]))
    x, cursor = torch.zeros(8), tensor([1])
    with pytest.raises(fuser.FuserError, match=r"(?s)cannot reshape.*view\(2, -1\)"):
        jitted(x, cursor)
    assert not x.any() and cursor == 1


def test_random_ops_keep_their_order_across_a_read(like_eager):
    def noisy(x):
        early, mask = torch.rand(3), torch.rand_like(x) > 0.5
        return torch.rand_like(x[mask]), early, torch.rand(2)

    like_eager(noisy, lambda: [(randn(9),)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.round().unique(return_counts=True)[1] * 2,
        lambda x: x.abs().long().bincount() + 1,
        lambda x: x[x > -1].sort().values + x[x > -1].topk(1).values,
        lambda x: F.avg_pool1d(x[x > -1][None], 2) * 2,
    ],
    ids=["unique", "bincount", "sort", "pool"],
)
def test_an_op_left_to_aten_may_take_or_give_sizes_from_data(function, like_eager, traces):
    like_eager(function, lambda: [(randn(n) * 2,) for n in (20, 33)])
    assert traces() == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum().item() > 0 else -x,
        lambda x: [x * n for n in range(x.argmax().item())],
        lambda x: x[x > 0].tolist(),
        lambda x: x.nonzero().squeeze(),
        lambda x: (x[x > 0] * 2).stride(),
    ],
    ids=["if", "range", "tolist", "squeeze", "stride"],
)
def test_python_cannot_depend_on_a_number_from_data(function):
    with pytest.raises(fuser.FuserError, match=r"(?s)jit cannot.*data.*from_data.py:\d+  lambda x"):
        fuser.jit(function)(randn(4))


def test_a_check_on_data_is_made_by_each_call():
    def head(x, n):
        torch._check(n.item() <= x.size(0))
        return x[:n] * 2

    jitted = fuser.jit(head)
    assert_matches(jitted, head, randn(4), tensor(3))
    with pytest.raises(fuser.FuserError, match=r"(?s)<= x.shape\[0\].*torch._check"):
        jitted(randn(4), tensor(5))


@pytest.mark.parametrize("function", [lambda x, n: x[:n] * x, lambda x, n: x[:n].std()])
def test_the_backward_pass_checks_what_it_assumes_of_a_size_from_data(function):
    jitted, x = fuser.jit(function), randn(4, requires_grad=True)
    assert_matches(jitted, function, x, tensor(4))
    with pytest.raises(fuser.FuserError, match="sizes from data must be such that"):
        jitted(x, tensor(1)).sum().backward()


def test_the_definition_is_saved_and_validated_but_has_no_one_key(tmp_path):
    inputs = [randn(9, 4)]
    fuser.jit(_boxes).definition(*inputs).save(tmp_path / "boxes.json")
    loaded = fuser.FusionDefinition.load(tmp_path / "boxes.json")
    loaded.validate(inputs)
    exec(loaded.repro_script(inputs), {})
    with pytest.raises(fuser.FuserError, match="no one key"):
        loaded.concretize(inputs)
    with pytest.raises(fuser.FuserError, match=r"input 0 \(`x`\) must have rank 2"):
        loaded.execute([randn(3)])


def test_warm_up_covers_what_comes_before_the_first_read(caplog):
    warmed = fuser.warm_up(fuser.jit(_boxes), fuser.TensorSpec([fuser.Range(2, 99), 4]))
    assert warmed.plans == 1 and "not warmed up where its sizes depend on data" in caplog.text
