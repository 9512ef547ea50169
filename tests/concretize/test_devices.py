"""A value's device is part of its type. None of this needs a second device."""

import pickle
from dataclasses import replace

import pytest
import torch

import fuser
from codegen.pipeline import build_plan
from codegen.plan.verify import verify as verify_plan
from concretize.errors import CompileError, DefinitionError
from concretize.graph.ir import CPU, OPAQUE, Node
from concretize.normalize.verify import verify

OWN = torch.device("meta")
META = [torch.empty(4, 3, device="meta"), torch.empty((), device="meta")]


def scaled(formula):
    """`x` on the fusion's own device, times a formula of a scalar on the CPU."""
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        with fd.ops.recorder.on(CPU):
            factor = formula(fd.ops, fd.define_tensor([]))
        fd.add_output(x * fd.ops.recorder.tensor("transfer", [factor], False))
    return fd


@pytest.mark.parametrize("device, message", [(CPU, "on one device"), (OPAQUE, "library call")])
def test_an_op_refuses_operands_on_different_devices(device, message):
    with pytest.raises(DefinitionError, match=message), fuser.FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        with fd.ops.recorder.on(device):
            y = fd.define_tensor([-1])
        fd.add_output(x + y)


def test_arithmetic_on_a_cpu_scalar_joins_the_kernel_that_reads_it():
    fd = scaled(lambda ops, t: ops.sqrt(1 - t * t))
    plan, lowered = build_plan(fd.concretize(META), OWN)
    assert len(lowered.steps) == 1 and [launch.device for launch in plan.launches] == [OWN]
    x, t = torch.randn(4, 3), torch.tensor(0.6)
    torch.testing.assert_close(fd.execute([x, t]), [x * 0.8])


def test_an_integer_division_of_a_cpu_scalar_stays_on_the_cpu():
    fd = scaled(lambda ops, t: 7 // ops.cast(t, torch.int64))
    plan, _ = build_plan(fd.concretize(META), OWN)
    assert [launch.device for launch in plan.launches] == [CPU, OWN]


def test_the_verifiers_refuse_a_read_of_another_devices_memory():
    plan, lowered = build_plan(scaled(lambda ops, t: t).concretize(META), OWN)
    nodes = tuple(n._replace(device=CPU) if n.op == "input" else n for n in lowered.graph.nodes)
    faulty = replace(lowered.graph, nodes=nodes)
    with pytest.raises(CompileError, match="memory of another device"):
        verify(faulty)
    moved = tuple(b if b.input is None else b._replace(device=CPU) for b in plan.buffers)
    with pytest.raises(CompileError, match="memory of another device"):
        verify_plan(plan._replace(buffers=moved))


def test_a_node_that_was_pickled_without_a_device_is_on_the_fusions_own():
    node = scaled(lambda ops, t: t)._graph.nodes[0]

    class Released:
        def __reduce__(self):
            return Node, node[:-1]

    assert pickle.loads(pickle.dumps(Released())) == node
