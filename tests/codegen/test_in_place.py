"""Writes to inputs. Every read sees the old contents, whatever overlaps."""

import pytest
import torch
from torch.testing import assert_close

import fuser
from codegen.pipeline import lower_graph
from tests.eager import EAGER, define_inputs


def define_update(program, *inputs):
    """The program's first result is written to its first input, and the others are returned."""
    with fuser.FusionDefinition() as fd:
        values = define_inputs(fd, inputs)
        written, *returned = program(fd.ops, *values)
        fd.add_output(written, alias_input=values[0])
        for value in returned:
            fd.add_output(value)
    return fd


def assert_updates(fd, program, *inputs):
    copies = [x.cpu().clone() if torch.is_tensor(x) else x for x in inputs]
    expected, version = program(EAGER, *copies), inputs[0]._version
    outputs = fd.execute(inputs)
    assert_close([inputs[0], *outputs], expected, check_device=False)
    assert inputs[0]._version > version


def _twice(o, x):
    first = o.slice_scatter(x, x[:-1] + 1, 0, 1)
    return [o.slice_scatter(first, first[:, 2:], 1, 0, -2), first * 2, x * 2]


UPDATES = {
    "pointwise": lambda o, x: [x * 2 + 1],
    "shift down": lambda o, x: [o.slice_scatter(x, x[:-1], 0, 1)],
    "shift left": lambda o, x: [o.slice_scatter(x, x[:, 1:] * 2, 1, 0, -1)],
    "roll": lambda o, x: [o.cat([x[:, -3:], x[:, :-3]], 1)],
    "transpose": lambda o, x: [o.transpose(x, 0, 1)],
    "symmetrize": lambda o, x: [x + o.transpose(x, 0, 1)],
    "flip": lambda o, x: [o.flip(x, [0, 1])],
    "broadcast of a row": lambda o, x: [x - x[0]],
    "broadcast of a column": lambda o, x: [x - x[:, :1]],
    "softmax": lambda o, x: [o.softmax(x, 1)],
    "centre the columns": lambda o, x: [x - o.mean(x, 0)],
    "running sum": lambda o, x: [o.cumsum(x, 1)],
    "row sums into a column": lambda o, x: [o.select_scatter(x, o.sum(x, 1), 1, 0)],
    "column sums into a column": lambda o, x: [o.select_scatter(x, o.sum(x, 0), 1, 0)],
    "matmul": lambda o, x: [x @ x],
    "permute by data": lambda o, x: [x[o.argmax(x, 0)]],
    "old and new": lambda o, x: [x + 1, o.sum(x, 0), (x + 1) * o.flip(x, [0])],
    "two updates and all three versions": _twice,
    "unchanged": lambda o, x: [x],
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_reads_the_old_contents(name, device):
    program = UPDATES[name]
    fd = define_update(program, torch.ones(1, 1, dtype=torch.float64))
    dense, wide = (torch.randn(37, n, dtype=torch.float64, device=device) for n in (37, 80))
    gaps = wide[:, ::2].clone()
    for x in (dense, dense.T, wide[:, 1:75:2]):
        assert_updates(fd, program, x)
    assert torch.equal(wide[:, ::2], gaps)


def test_inputs_may_share_memory_with_the_one_that_is_written(device):
    def program(o, x, y):
        return [x + 2 * y, y - 1]

    fd = define_update(program, torch.ones(1), torch.ones(1))
    for start, step in ((100, 1), (40, 1), (41, 1), (39, 1), (0, 2), (79, 1), (80, 1), (100, 1)):
        memory = torch.randn(200, device=device)
        assert_updates(fd, program, memory[40:80], memory[start::step][:40])


def test_two_inputs_swap(device):
    with fuser.FusionDefinition() as fd:
        x, y = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(y, alias_input=x)
        fd.add_output(x, alias_input=y)
    memory = torch.arange(80.0, device=device)
    fd.execute([memory[:40], memory[40:]])
    assert memory.tolist() == [*range(40, 80), *range(40)]


def test_a_scatter_whose_index_and_values_are_one_tensor(device):
    def program(o, d, c):
        return [o.index_put(d, [c + 1], c + 1)]

    d, c = torch.zeros(50, dtype=torch.int64, device=device), torch.randperm(40, device=device)
    assert_updates(define_update(program, d, c), program, d, c)


def test_a_scatter_whose_index_is_its_target(device):
    def program(o, c):
        return [o.index_put(c, [c], o.iota(c.size(0)))]

    c = torch.randperm(40, device=device)
    assert_updates(define_update(program, c), program, c)


def test_accumulating_counts_every_repeat(device):
    def program(o, counts, bins):
        return [o.index_put(counts, [bins], 1, True)]

    counts, bins = torch.zeros(5, device=device), torch.randint(5, (999,), device=device)
    assert_updates(define_update(program, counts, bins), program, counts, bins)


def _append(o, cache, row, position):
    cache = o.slice_scatter(cache, row * 2, 1, position, position + 1)
    return [cache, o.sum(cache[:, : position + 1], 1)]


def test_a_cache_update_writes_only_its_row_and_copies_nothing(device):
    cache, row = torch.zeros(3, 500, 8, device=device), torch.randn(3, 1, 8, device=device)
    fd = define_update(_append, cache, row, 0)
    for position in (0, 1, 2, 499):
        assert_updates(fd, _append, cache, row, position)
    program = lower_graph(fd.concretize([cache, row, 2]).graph)
    value = program.graph.symbols.value
    for launch in program.launches:
        kernel, sizes = launch.bound.kernel, launch.bound.sizes
        points = torch.Size(map(value, sizes[: kernel.outer + kernel.inner])).numel()
        assert points <= 3 * row.numel()


def test_a_view_of_a_written_input_shows_the_new_contents():
    x = torch.zeros(4)
    (view,) = define_update(lambda o, x: [x + 1, x[1:]], x).execute([x])
    assert view.tolist() == [1, 1, 1]


def test_autograd_notices_a_write():
    x, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    loss = (x * weight).sum()
    define_update(lambda o, x: [x + 1], x).execute([x])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(3, requires_grad=True), "requires grad"),
        (torch.inference_mode()(torch.ones)(3), "outside inference mode"),
        (torch.ones(1).expand(3), "share memory"),
        (torch.ones(1), r"has shape \[1\], but its new value has shape \[3\]"),
    ],
)
def test_a_write_that_eager_refuses_is_refused(x, message):
    fd = define_update(lambda o, x, y: [x + y], x, x)
    fd.execute([torch.ones(3), torch.ones(3)])
    with pytest.raises(fuser.FuserError, match=message):
        fd.execute([x, torch.ones(3)])
