"""The composite rows of the table, and their gradients. `scripts/check_opinfo.py` goes wider."""

import pytest
import torch
import torch.nn.functional as F

from fuser import FusionDefinition
from fuser.aten import Unsupported, lower
from scripts import list_ops
from tests.fuser.backend.oracle import assert_as_accurate, check, fallbacks

INDEX = torch.tensor([2, 0, 3])
LABELS = torch.tensor([1, -100, 5, 0])


def activations(x):
    gelus = F.gelu(x), F.gelu(x, approximate="tanh")
    return (
        *gelus,
        F.silu(x),
        x.sigmoid(),
        x.tanh(),
        x.relu(),
        F.softplus(x),
        F.elu(x),
        F.hardtanh(x),
    )


def arithmetic(x):
    y = x.flip(0)
    sums = torch.add(x, y, alpha=3), torch.rsub(x, y, alpha=2), x.addcmul(y, x, value=0.5)
    return *sums, x.lerp(y, 0.7), x**3, x.abs() ** -0.5, 2**x, x.clamp(y - 1, y + 1)


def reductions(x):
    norms = x.norm(dim=1), x.norm(3, dim=0), x.norm(torch.inf)
    return *norms, *x.max(0), x.std(1), x.logsumexp(1), x.cumsum(1), (x > 0).any(1)


def norms(x):
    affine = F.layer_norm(x, x.shape[1:], x[0], x[1])
    return affine, F.layer_norm(x, x.shape), F.rms_norm(x, x.shape[1:], x[2]), x.log_softmax(0)


def losses(x):
    each = F.cross_entropy(x, LABELS, reduction="none")
    weighted = F.cross_entropy(x, LABELS, x[0].detach().abs())
    return (
        each,
        weighted,
        F.cross_entropy(x[0], LABELS[0]),
        F.cross_entropy(x.t()[None], LABELS[None]),
    )


def movement(x):
    parts = *(x * 2).split(4, 1), *(x * 3).unbind(0), (x + 1)[None].squeeze(), x.repeat(2, 1, 2)
    return (
        *parts,
        x.roll((1, -2), (0, 1)),
        x.tril(1),
        F.pad(x, (2, 1), "reflect"),
        (x + 1).diagonal(1) * 2,
    )


def indexing(x):
    reads = F.embedding(INDEX, x, padding_idx=0), x[INDEX, INDEX], x.gather(1, INDEX[:, None])
    writes = x.index_add(0, INDEX, x[:3], alpha=2), x.index_fill(1, INDEX, 7)
    return (
        *reads,
        *writes,
        x.scatter_add(0, INDEX[None], x[:1, :3]),
        x.index_put((x > 0,), x.new_ones(())),
    )


def creation(x):
    counts = torch.arange(x.shape[0], -3, -2), torch.arange(0.5, x.shape[1], 1.5)
    return *counts, torch.zeros_like(x), x.new_full((2, x.shape[1]), 3), x.float(), torch.eye(3)


GROUPS = [activations, arithmetic, reductions, norms, losses, movement, indexing, creation]


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group.__name__)
def test_values_strides_and_gradients_are_eagers(group):
    check(group, torch.randn(6, 4, dtype=torch.float64).t().requires_grad_(), fullgraph=True)
    assert not fallbacks()


@pytest.mark.parametrize("group", [activations, norms, losses], ids=lambda group: group.__name__)
def test_half_types_are_as_accurate_as_eagers(group):
    compiled = torch.compile(group, backend="fuser")
    assert_as_accurate(compiled, group, torch.randn(4, 6).bfloat16())


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_fused_window_or_diagonal_passes_its_layout_on(dynamic):
    def views(x):
        y = x * 2
        windows = y.unfold(0, 3, 1), y.unfold(0, 2, 2), y.mT.unfold(1, 5, 1)
        return [view + 1 for view in (*windows, y.diagonal(), y.diagonal(1, 0, 2))]

    check(views, torch.randn(7, 4, 6), dynamic=dynamic)
    assert not fallbacks()


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_of_a_transposed_input_is_contiguous(training):
    def normalized(x, mean, variance):
        return F.batch_norm(x.transpose(1, 2), mean, variance, training=training).relu()

    x = torch.randn(2, 5, 3, dtype=torch.float64, requires_grad=True)
    check(normalized, x, x.new_zeros(3), x.new_ones(3), dynamic=True)
    assert not fallbacks()


@pytest.mark.parametrize("order", [(3, 2, 1, 0), (0, 3, 1, 2)])
def test_a_padded_image_is_contiguous_or_channels_last(order):
    def padded(x):
        return [F.pad(x, (-1, 1, 2, 1), mode) for mode in ("reflect", "replicate")]

    check(padded, torch.randn(4, 5, 3, 4).permute(order))
    assert not fallbacks()


def test_evenly_spaced_integers_are_eagers():
    check(lambda x: x + torch.linspace(4.3, -3, 50, dtype=torch.int64), torch.arange(50))


@pytest.mark.parametrize(
    ("op", "dtype", "reason"),
    [
        (torch.ops.aten.sort.default, torch.float32, "no lowering"),
        (torch.ops.aten.exp.default, torch.complex64, "complex64"),
        (torch.ops.aten.squeeze.default, torch.float32, "depends on sizes"),
    ],
)
def test_a_refusal_says_why(op, dtype, reason):
    with FusionDefinition() as fd, pytest.raises(Unsupported, match=reason):
        lower(fd.ops, op, [fd.define_tensor([-1], dtype=dtype)], {})


def test_the_list_of_ops_in_the_docs_is_current():
    published = list_ops.PAGE.read_text()
    if list_ops.TORCH not in published:
        pytest.skip("the page lists the ops of another version of torch")
    assert published == list_ops.page(), "run scripts/list_ops.py"
