"""Trivial ops become `set`, empty ones `full`, and vanishing reductions pointwise."""

import inspect
from dataclasses import replace

import pytest
import torch

import fuser
from concretize.errors import CompileError
from concretize.graph.ops import OPS
from concretize.normalize.verify import verify
from tests.eager import check

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

REWRITES = {
    "whole slice": (lambda o, x, a, b: x[:, a:b], (-9, 9), ["set"]),
    "slice from both ends": (lambda o, x, a, b: x[:, a:b], (2, -1), ["slice"]),
    "empty slice": (lambda o, x, a, b: o.exp(x)[:, a:b] + 1, (3, -3), ["full"]),
    "reversal of one": (
        lambda o, x, s: o.slice(x[:, :1], [0, 0], [4, -9], [1, s]),
        (-1,),
        ["slice", "set"],
    ),
    "identity pad": (lambda o, x, w: o.pad(x, [w, w]), (0,), ["set"]),
    "crop": (lambda o, x, w: o.pad(x, [w, w]), (-1,), ["slice"]),
    "all fill": (lambda o, x, a, b: o.pad(o.exp(x), [a, b], 3), (-5, 2), ["full"]),
    "pad of nothing": (lambda o, x, a: o.pad(o.exp(x[:, a:]), [1, 2], 3), (5,), ["full"]),
    "cat drops nothing": (lambda o, x, a: o.cat([o.exp(x[a:]), x]), (4,), ["set"]),
    "cat promotes first": (
        lambda o, x, a: o.cat([o.cast(x[a:], torch.float64), x]),
        (4,),
        ["cast"],
    ),
    "same shape": (lambda o, x, n: o.reshape(x, [n, -1]), (4,), ["set"]),
    "empty sum": (lambda o, x, n: o.sum(o.exp(x[:, :n]), 1), (0,), ["full"]),
    "unit sum": (lambda o, x, n: o.sum(x[:, :n], 1, True), (1,), ["slice", "add"]),
    "unit argmax": (lambda o, x, n: o.argmax(x[:, :n], 1), (1,), ["full"]),
    "unit var": (lambda o, x, n: o.var(x[:, :n], 1, 1, True), (1,), ["slice", "sub", "div"]),
    "unused op": (lambda o, x: [o.exp(x), o.neg(x)][1], (), ["neg"]),
}


@pytest.mark.parametrize("name", REWRITES)
def test_a_rewrite_changes_the_ops_but_not_values_strides_or_aliasing(name, device):
    program, scalars, ops = REWRITES[name]
    inputs = [torch.randn(4, 5), *scalars]
    assert check(program, *inputs, device=device).concretize(inputs).ops == ops


def test_an_empty_output_launches_nothing(fresh, device):
    check(lambda o, x, a: o.softmax(o.exp(x)[:, a:], -1) * 2, torch.randn(4, 5), 5, device=device)
    assert fuser.stats().kernels_compiled == 0


@pytest.mark.parametrize("inner", [0, 1, 2])
def test_an_epilogue_is_applied_once_however_short_the_reduction(inner, device):
    def program(o, a, b, c):
        product = o.transpose(a, 0, 1) @ (o.transpose(b, 0, 1) @ c)
        return o.exp(o.exp(o.exp(product) - 2) - 2)

    inputs = [torch.rand(inner, 10), torch.rand(inner, inner), torch.rand(inner, 3)]
    fd = check(program, *inputs, device=device)
    ops = fd.concretize(inputs).ops
    assert ops.count("matmul") == (2 if inner == 2 else 0)
    assert ("full" in ops) == (inner == 0)
    *products, last = fd.compile(inputs, target="cpu")
    assert "exp" in last.name and [kernel.name for kernel in products] in ([], ["fused_dot"])


@pytest.mark.parametrize("op", ["sum", "prod", "amax", "mean", "var", "any", "softmax", "cumsum"])
def test_a_unit_reduction_is_pointwise_even_of_nan_and_infinity(op, device):
    x = torch.tensor([[0.0], [-2.0], [torch.inf], [torch.nan]])
    fd = check(lambda o, x: getattr(o, op)(x, 1) + 1, x, device=device)
    assert op not in fd.concretize([x]).ops


def test_each_rule_names_its_attributes_as_the_nodes_do():
    """Saved fusions use the rule's names."""
    for row in OPS.values():
        assert tuple(inspect.signature(row.infer).parameters)[2:] == row.attributes._fields


def test_the_verifier_trusts_no_equality_that_only_this_call_has():
    with fuser.FusionDefinition() as fd:
        x, y = (fd.define_tensor([-1], dtype=torch.float32) for _ in range(2))
        fd.add_output(fd.ops.exp(x))
        fd.add_output(fd.ops.neg(y))
    graph = verify(fd.concretize([torch.ones(5), torch.ones(5)]).graph)
    *others, neg = graph.nodes
    crossed = replace(graph, nodes=(*others, neg._replace(args=others[-1].args)))
    with pytest.raises(CompileError, match="does not broadcast"):
        verify(crossed)
