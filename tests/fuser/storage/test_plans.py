import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fuser
from benchmarks.large_graphs import chain_of_scalars
from codegen.pipeline import build_plan
from codegen.plan.dump import dump
from codegen.plan.ir import Invoke
from concretize.errors import FormatError
from concretize.graph.calls import PythonCall
from fuser.storage.plans import decode_plan, encode_plan
from tests.eager import define

CPU = torch.device("cpu")


def attend(query, keys, values, weight, start, stop):
    keys, values = keys[:, :, start:stop], values[:, :, start:stop]
    mixed = F.scaled_dot_product_attention(query.tanh(), keys, values, scale=0.25)
    return F.gelu(mixed @ weight).softmax(-1)


def arguments(length, start, stop):
    cache = [torch.randn(2, 3, length, 8) for _ in range(2)]
    return [torch.randn(2, 3, 5, 8), *cache, torch.randn(8, 8), start, stop]


def plan_of(fd, inputs):
    return build_plan(fd.concretize(inputs), CPU).plan


@pytest.fixture(scope="module")
def attention():
    inputs = arguments(20, 2, 11)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSER_MATMUL", "library")
        return plan_of(fuser.jit(attend).definition(*inputs), inputs)


ELSEWHERE = """
import sys, torch
from codegen.pipeline import link
from fuser.service.runtime import torch_runtime
from fuser.service.targets import target_for
from fuser.storage.plans import decode_plan

class OnDemand(dict):
    def __init__(self, launch, target):
        self.launch, self.target = launch, target

    def load(self, variant, inputs):
        compiled = self.target.compile(self.launch.kernel, variant, self.launch.about)
        return self.setdefault(variant, self.target.load(self.launch.kernel, compiled))

def tables(tuned):
    return {(target, launch.kernel): OnDemand(launch, target) for launch, target, _ in tuned}

run = link(decode_plan(open(sys.argv[1]).read()), target_for, tables, torch_runtime(), "loaded")
torch.save([run(inputs) for inputs in torch.load(sys.argv[2])], sys.argv[2])
"""


def test_a_plan_that_calls_attention_runs_in_another_process(attention, tmp_path):
    (call,) = (step.call for step in attention.steps if isinstance(step, Invoke))
    assert "attention" in call.name
    saved, calls = tmp_path / "plan.json", tmp_path / "calls.pt"
    saved.write_text(encode_plan(attention))
    served, other_branch = arguments(31, 7, 29), arguments(31, 0, 29)
    torch.save([served, other_branch], calls)
    root = Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", ELSEWHERE, saved, calls], cwd=root, check=True)
    result, refusal = torch.load(calls)
    torch.testing.assert_close(result, [attend(*served)])
    assert type(refusal) is int and refusal > 0


def everything(ops, x, index, rows, scale):
    picked = ops.index_select(x, 0, index)[:rows] * scale
    return ops.clamp(picked, -math.inf, -0.0), x[1:], ops.cumsum(x, 1), rows + 1


def test_a_plan_comes_back_equal(attention):
    inputs = [torch.randn(6, 4).t(), torch.tensor([3, 0, 1]), 2, 0.5]
    graph = chain_of_scalars(1000)
    checked = plan_of(define(everything, *inputs), inputs)
    assert any(launch.failures for launch in checked.launches)
    for plan in (attention, checked, plan_of(define(graph.program, *graph.inputs), graph.inputs)):
        loaded = decode_plan(encode_plan(plan))
        assert loaded == plan and dump(loaded) == dump(plan)


def test_a_plan_that_calls_python_is_refused(attention):
    call = PythonCall("mine", print)
    steps = [s._replace(call=call) if isinstance(s, Invoke) else s for s in attention.steps]
    with pytest.raises(FormatError, match=r"cannot be saved.*`mine`"):
        encode_plan(attention._replace(steps=tuple(steps)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: document.update(version="0"), "another version"),
        (lambda document: document.update(format="fuser fusion"), "not a saved plan"),
        (lambda document: document["expressions"].clear(), "damaged"),
        (lambda document: document["plan"].pop(), "damaged"),
        (lambda document: document["plan"][5].pop(1), "not live"),
        (lambda document: document["plan"].__setitem__(0, "Path"), "damaged"),
    ],
)
def test_a_changed_plan_is_refused(attention, change, message):
    document = json.loads(encode_plan(attention))
    change(document)
    with pytest.raises(FormatError, match=message):
        decode_plan(json.dumps(document))


def test_a_cut_plan_is_refused(attention):
    with pytest.raises(FormatError, match="damaged"):
        decode_plan(encode_plan(attention)[:-9])
