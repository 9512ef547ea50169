import pytest
import torch

from benchmarks.large_graphs import chain_of_scalars
from codegen.host import arithmetic
from codegen.host.host import write_host
from codegen.pipeline import build_plan
from codegen.plan.dump import dump
from codegen.plan.ir import Allocate, Free, Launch, Proviso, Reuse, Whole
from codegen.plan.tuning import tune
from codegen.plan.verify import verify
from concretize.errors import CompileError, InputError
from concretize.symbolic.expr import constant, evaluate
from fuser.definition.fusion import plans_of
from fuser.service.runtime import torch_runtime
from fuser.service.targets import target_for
from tests.eager import assert_like_eager, define

CPU = torch.device("cpu")


def program(ops, x, w, start):
    return ops.flip(ops.tanh(ops.matmul(ops.exp(x[start:]), w)), [0]) + ops.sum(x, 0)


def plan_of(program, *inputs):
    return build_plan(define(program, *inputs).concretize(inputs), CPU).plan


@pytest.fixture(scope="module")
def plan():
    def program(ops, x, w):
        return ops.tanh(ops.matmul(ops.exp(x), w))

    return plan_of(program, torch.randn(5, 4), torch.randn(4, 3))


def test_the_dump_has_a_line_for_each_test_and_step(plan):
    lines = dump(plan).splitlines()
    assert "  x0: float32[?, ?] on cpu" in lines and "  x0.size(1) == x1.size(0)" in lines
    assert [line.split("= ")[-1].split("(")[0].split()[:2] for line in lines[-7:]] == [
        ["allocate"],
        ["launch", "fused_exp"],
        ["mm"],
        ["free", "t1"],
        ["overwrite", "t3"],
        ["launch", "fused_tanh"],
        ["return", "t4"],
    ]


def test_calls_with_one_key_have_equal_plans():
    plans = [plan_of(program, torch.randn(n, 4), torch.randn(4, 4), a) for n, a in ((5, 1), (9, 3))]
    assert plans[0] == plans[1] and hash(plans[0]) == hash(plans[1])
    assert plans[0] != plan_of(program, torch.randn(5, 4), torch.randn(4, 4), 0)


def changed(kind, change):
    """Applies `change` to the last step of a kind, and drops the step if that gives None."""

    def apply(plan):
        steps = list(plan.steps)
        last = max(number for number, step in enumerate(steps) if isinstance(step, kind))
        steps[last] = change(steps[last], plan)
        return plan._replace(steps=tuple(step for step in steps if step is not None))

    return apply


def moved_read(launch, plan):
    first, *rest = launch.pointers
    return launch._replace(pointers=(first._replace(offset=constant(4)), *rest))


def unmarked(launch, plan):
    return launch._replace(kernel=plan.launches[0].kernel)


def resized(plan):
    *buffers, last = plan.buffers
    return plan._replace(buffers=(*buffers, last._replace(size=last.size * 2)))


FAULTS = {
    "uses a buffer that is not live": changed(Allocate, lambda step, plan: None),
    "makes a buffer twice": changed(Free, lambda step, plan: Allocate(*step.buffers)),
    "frees a buffer that it does not hold": changed(Free, lambda step, plan: Free((4,))),
    "wrong number of arguments": changed(Launch, lambda step, plan: step._replace(sizes=())),
    "may still have to read": changed(Launch, moved_read),
    "overwrites elements": changed(Launch, unmarked),
    "ends before the launch": changed(Launch, lambda step, plan: None),
    "something else may refer to": changed(Reuse, lambda s, plan: s._replace(proviso=Proviso.NONE)),
    "a buffer that is not live": changed(Reuse, lambda step, plan: step._replace(in_place=False)),
    "another size": resized,
    "returns a buffer that is not live": lambda plan: plan._replace(outputs=(Whole(3),)),
    "writes an input": changed(
        Launch, lambda step, plan: step._replace(pointers=plan.launches[0].pointers[:1] * 2)
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_verifier_refuses(plan, message):
    assert verify(plan) is plan
    with pytest.raises(CompileError, match=message):
        verify(FAULTS[message](plan))


def host_of(plan):
    return write_host(plan, tune(plan, target_for), torch_runtime())


def test_no_piece_of_long_arithmetic_grows_with_the_graph(monkeypatch):
    monkeypatch.setattr(arithmetic, "LONGEST", 0)
    monkeypatch.setattr(arithmetic, "PIECE", 200)
    graphs = map(chain_of_scalars, (100, 400))
    small, large = (host_of(plan_of(graph.program, *graph.inputs)).pieces for graph in graphs)
    assert len(large) >= 3 * len(small) > 0
    assert max(source.count("\n") for source in large.values()) <= 2 * 200


@pytest.mark.parametrize("piece", [1, 7, 4000])
def test_arithmetic_in_pieces_gives_the_same_results_and_refusals(monkeypatch, fresh, piece):
    monkeypatch.setattr(arithmetic, "LONGEST", piece)
    monkeypatch.setattr(arithmetic, "PIECE", piece)
    program, (x, *bounds), _ = chain_of_scalars(20)
    inputs = [x.t().contiguous().t(), *bounds]
    fd = define(program, *inputs)
    assert_like_eager(fd, program, *inputs)
    guard, refusals = plan_of(program, *inputs).guard, set()
    for number in range(1, len(inputs)):
        other = [*inputs[:number], 0, *inputs[number + 1 :]]
        holds = [bool(value) for value in evaluate(guard, other)]
        result = plans_of(fd).recent(other)
        assert type(result) is list if all(holds) else result == holds.index(False) + 1
        refusals |= set() if all(holds) else {result}
    assert len(refusals) == 8  # one for each bound of a slice


@pytest.mark.parametrize("wrong", [1, 150, 300])
def test_one_float_among_many_ints_is_named(wrong):
    def program(ops, x, *numbers):
        return x + sum(numbers)

    inputs = [torch.ones(2), *range(300)]
    fd = define(program, *inputs)
    assert_like_eager(fd, program, *inputs)
    inputs[wrong] = 1.0
    with pytest.raises(InputError, match=rf"input {wrong} .* must be an int"):
        fd.execute(inputs)
