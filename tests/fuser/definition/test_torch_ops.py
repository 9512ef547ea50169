"""The ops of `fd.ops` that come from torch's own functions, and `repr`."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from tests.eager import EAGER, define

PROGRAMS = {
    "lowered": lambda o, x, y: [o.triu(x, 1), o.addcmul(x, y, y, value=2), o.roll(x, 1, 0)],
    "pairs": lambda o, x, y: [*o.aminmax(x, dim=0), *o.std_mean(x, 1), o.logsumexp(x, 1)],
    "composite": lambda o, x, y: [o.layer_norm(x, [x.size(1)], y), o.normalize(x), o.relu6(x)],
    "decomposed": lambda o, x, y: [o.logaddexp(x[:, :1], y), o.nan_to_num(x / 0), o.celu(x)],
    "checks sizes": lambda o, x, y: [o.mse_loss(x[0], y), o.huber_loss(x[0], y)],
    "parts": lambda o, x, y: [*o.chunk(x, 2, 1), *o.split(x, [1, x.size(1) - 1], 1)],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_op_of_torchs_is_fused_for_every_size(name):
    program = PROGRAMS[name]
    fd = define(program, torch.randn(3, 8), torch.randn(8))
    assert "call" not in {node.op for node in fd._graph.nodes}
    for rows, columns in ((3, 8), (1, 21)):
        inputs = [torch.randn(rows, columns), torch.randn(columns)]
        assert_close(fd.execute(inputs), program(EAGER, *inputs))


def test_every_op_that_the_backend_fuses_is_there():
    page = (Path(fuser.__file__).parents[1] / "docs" / "ops.md").read_text()
    lists = re.findall(r"^`.*`,?$", page.partition("## Library calls")[0], re.MULTILINE)
    names = {name for line in lists for name in re.findall(r"`(\w+)`", line)}
    ops = fuser.FusionDefinition().ops
    assert len(names) > 250
    assert [n for n in names if hasattr(torch.ops.aten, n) and not hasattr(ops, n)] == []


def test_a_declared_size_decides_a_number_of_results():
    with fuser.FusionDefinition() as fd:
        for row in fd.ops.unbind(fd.define_tensor([2, -1])):
            fd.add_output(fd.ops.sort(row).values)
    x = torch.randn(2, 5)
    assert_close(fd.execute([x]), list(x.sort().values))


def test_what_was_assumed_of_sizes_is_checked():
    fd = define(lambda o, x, y: [o.mse_loss(x, y), *o.chunk(x, 3)], torch.ones(6), torch.ones(6))
    with pytest.raises(fuser.FuserError, match=r"mse_loss needs `x\d.size\(0\) == x\d.size\(0\)`"):
        fd.execute([torch.ones(6), torch.ones(1)])
    with pytest.raises(fuser.FuserError, match="fewer than 3"):
        fd.execute([torch.ones(4), torch.ones(4)])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda o, x: o.sofmax(x, 0), "no op `sofmax`. Did you mean `softmax`"),
        (lambda o, x: o.logsumexpp, "Did you mean `logsumexp`"),
        (lambda o, x: o.add_, "Did you mean `add`"),
        (lambda o, x: o.manual_seed, "no op `manual_seed`"),
        (lambda o, x: o.unbind(x), "unbind: it needs the value of a size"),
        (lambda o, x: o.elu(x, inplace=True), "elu: this call would change an operand"),
        (lambda o, x: o.triu(x, "up"), "triu: .*'diagonal'"),
        (lambda o, x: o.lerp(x, torch.ones(1), 0.5), "but got torch.Tensor"),
    ],
)
def test_a_refused_op_names_its_line_and_leaves_nothing_behind(mistake, message):
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        before = str(fd)
        with pytest.raises(fuser.FuserError, match=message) as caught:
            mistake(fd.ops, x)
        assert str(fd) == before
    assert f"test_torch_ops.py:{mistake.__code__.co_firstlineno} " in str(caught.value)


def rebuilt(fd):
    scope = {}
    exec(repr(fd), scope)
    return scope["fd"]


def test_repr_rebuilds_names_writes_requirements_reads_and_library_calls():
    with fuser.FusionDefinition(name="it's") as fd:
        x, at = fd.define_tensor([-1, 4], name="x"), fd.define_scalar(dtype=torch.int64)
        fd.add_output(fd.ops.topk(fd.ops.glu(x[at:], 0), 2).values)
        fd.add_output(fd.ops.masked_select(x, x > 0))
        fd.add_output(fd.ops.pad(x, [1, -1], -torch.inf), alias_input=x)
    again, x = rebuilt(fd), torch.randn(5, 4)
    assert (repr(again), again.name) == (repr(fd), fd.name)
    copy, expected = x.clone(), [F.glu(x[1:], 0).topk(2).values, x[x > 0]]
    assert_close(again.execute([copy, 1]), expected)
    assert_close(copy, F.pad(x, [1, -1], value=-torch.inf))
    with pytest.raises(fuser.FuserError, match="even size"):
        again.execute([x, 2])


def test_repr_rebuilds_a_trace_with_a_constant():
    shifted = fuser.jit(lambda x: (x + torch.tensor([1.0, 2.0])).diagonal())
    x = torch.randn(2, 2)
    assert_close(rebuilt(shifted.definition(x)).execute([x]), [shifted(x)])
