"""Optimizers, `_foreach_*` ops, and plans with very many tensors."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

import fuser
from codegen.pipeline import build_plan
from codegen.plan.ir import Allocate, Sharing
from fuser.aten.foreach import foreach_decompositions
from fuser.torch_private.schemas import name_of, schema_of

FRONT_ENDS = {"jit": fuser.jit, "backend": lambda f: torch.compile(f, backend="fuser")}


@pytest.fixture(params=FRONT_ENDS)
def compiled(request, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    counters.clear()
    fuser.reset()
    return FRONT_ENDS[request.param]


def clones(tensors):
    return [x.clone() for x in tensors]


def plan_of(function, *lists):
    definition = fuser.jit(function).definition(*lists)
    return build_plan(definition.concretize(list(lists)), torch.device("cpu")).plan


def calls_in(plan):
    return sum(launch.sharing is Sharing.ALONE for launch in plan.launches)


def trained(make, wrap, steps=4):
    torch.manual_seed(0)
    parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in [(3, 4), (5,)]]
    optimizer = make(parameters)

    def step():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=optimizer.defaults["foreach"])
        optimizer.step()

    step = wrap(step)
    for _ in range(steps):
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        step()
    return parameters, list(optimizer.state.values())


@pytest.mark.parametrize(
    "make",
    [
        lambda ps: torch.optim.AdamW(ps, lr=0.01, foreach=True),
        lambda ps: torch.optim.SGD(ps, lr=torch.tensor(0.1), momentum=0.9, foreach=False),
    ],
    ids=["adamw", "sgd"],
)
def test_a_clipped_step_follows_eager_and_leaves_nothing_to_aten(make, compiled):
    assert_close(trained(make, compiled), trained(make, lambda step: step))
    assert fuser.stats().concretizations and not fuser.stats().fallback_ops


def test_jit_sees_a_gradient_come_and_go():
    weight = torch.nn.Parameter(torch.zeros(3))
    step = fuser.jit(torch.optim.SGD([weight], lr=1.0).step)
    for grad in (torch.ones(3), None, torch.full((3,), 2.0)):
        weight.grad = grad
        step()
    assert weight.tolist() == [-3, -3, -3]


def _arguments(op):
    tensors = lambda: [torch.rand(3) / 2 + 0.2, torch.rand(2, 2).double() / 2 + 0.2]  # noqa: E731
    made = {
        "List[Tensor]": tensors,
        "List[number]": lambda: [2, 0.5],
        "number": lambda: 3,
        "Tensor": lambda: torch.tensor([2.0, 3.0] if "addc" in name_of(op) else 0.5),
    }
    kinds = (str(a.type) for a in op._schema.arguments if not a.kwarg_only)
    return [made[kind]() for kind in kinds if kind in made]


def test_each_decomposition_gives_what_its_op_does():
    ops = [op for op in foreach_decompositions() if name_of(op) != "_foreach_mm"]
    assert len(ops) > 60
    for op in ops:
        args = _arguments(op)
        assert_close(foreach_decompositions()[op](*args), op(*args), msg=f"{op}: {{}}".format)
        assert not schema_of(op).written


def test_foreach_ops_fuse_whatever_the_types(compiled):
    def function(xs, ys, scales):
        torch._foreach_addcmul_(xs[:2], ys[:2], ys[:2], scales)
        torch._foreach_maximum_(xs, ys)
        return torch._foreach_norm(xs[:2], 1), torch._foreach_add(xs, ys, alpha=2), xs

    xs = [torch.randn(4), torch.randn(2, 3).bfloat16(), torch.arange(5)]
    ys, scales = [x.flip(0) for x in xs], [0.5, 2.0]
    assert_close(compiled(function)(clones(xs), ys, scales), function(clones(xs), ys, scales))
    assert not fuser.stats().fallback_ops


def test_an_item_sees_the_writes_of_the_items_before_it(compiled):
    def function(a, b):
        torch._foreach_add_([a, a, b], [b, b, a])
        return a, b

    given = torch.randn(2, 4)
    assert_close(compiled(function)(*clones(given)), function(*clones(given)))


def test_lists_of_unequal_length_are_refused():
    with pytest.raises(RuntimeError, match="`other` has 1 items, but the first list has 2"):
        fuser.jit(torch._foreach_add)([torch.ones(2)] * 2, [torch.ones(2)])


def test_an_update_scaled_by_a_tensor_fuses(compiled):
    def function(x, g, rate):
        return x.add_(g, alpha=rate).addcmul_(g, g, value=rate).addcdiv_(g, g + 2, value=rate)

    x, g, rate = torch.randn(5), torch.rand(5), torch.tensor(0.25)
    assert_close(compiled(function)(x.clone(), g, rate), function(x.clone(), g, rate))
    assert not fuser.stats().fallback_ops


def decay(weights, grads, steps):
    for weight, grad, step in zip(weights, grads, steps):
        step += 1
        weight.mul_(0.9).sub_(grad / (1 - 0.9**step).sqrt())


def many(sizes):
    return [torch.randn(size) for size in sizes]


def test_updates_run_in_place_and_share_a_call_for_each_kernel():
    sizes = range(2, 14)
    plan = plan_of(decay, many(sizes), many(sizes), [torch.zeros(()) for _ in sizes])
    assert (len(plan.launches), calls_in(plan)) == (24, 2)
    assert not any(isinstance(step, Allocate) for step in plan.steps)


def test_shared_launches_cover_small_and_large_tensors(device):
    sizes = [3, 900, 70_000, 17, *[4000] * 20] if device.type == "cuda" else [3, 900, *[17] * 8]
    weights, grads = ([x.to(device) for x in many(sizes)] for _ in "wg")
    ours, steps = clones(weights), torch.arange(len(sizes), device=device).float()
    fuser.jit(decay)(ours, grads, clones(steps))
    decay(weights, grads, clones(steps))
    assert_close(ours, weights)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_threads_run_each_shared_launch_once(threads):
    def function(xs):
        torch._foreach_add_(xs, 1)
        return torch.stack([x.sum() for x in xs])

    xs = [torch.zeros(size) for size in [2, 300_000, *[9000] * 20, 5, 200_000, 7]]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        sums = fuser.jit(function)(xs)
    finally:
        torch.set_num_threads(before)
    assert sums.tolist() == [len(x) for x in xs] and all((x == 1).all() for x in xs)


def test_launches_that_depend_on_each_other_keep_their_order():
    def chain(x):
        for row in range(1, 12):
            x[row] = x[row - 1].flip(0) * 2
        return x

    x = torch.randn(12, 20_000)
    assert_close(fuser.jit(chain)(x.clone()), chain(x.clone()))


def test_many_norms_share_one_buffer():
    def norm(xs):
        return torch.stack(torch._foreach_norm(xs)).norm()

    xs = many(range(2, 22))
    plan = plan_of(norm, xs)
    assert sum(isinstance(step, Allocate) for step in plan.steps) <= 3 and calls_in(plan) <= 3
    assert_close(fuser.jit(norm)(xs), norm(xs))


@pytest.mark.parametrize(
    "changed",
    [
        lambda ys: torch.randn(3, 3).t(),
        lambda ys: torch.randn(1, 3),
        lambda ys: torch.randn(3, 3).double(),
        lambda ys: torch.randn(3, 3, dtype=torch.cfloat).conj().imag,
        lambda ys: ys[0],
    ],
    ids=["strides", "sizes", "dtype", "negated", "twice"],
)
def test_a_change_in_one_of_many_inputs_is_seen(changed):
    fast, xs, ys = fuser.jit(torch._foreach_mul), many([(3, 3)] * 25), many([(3, 3)] * 25)
    for last in (ys[-1], ys[-1], changed(ys), ys[-1]):
        given = [*ys[:5], last, *ys[6:]]
        assert_close(fast(xs, given), torch._foreach_mul(xs, given))


def test_inputs_that_come_to_overlap_are_seen_after_many_that_did_not(compiled):
    def function(xs, ys):
        for x, y in zip(xs, ys):
            x.add_(y)

    fast = compiled(function)
    for shift in (0, 0, 1, 0):
        memory = torch.arange(40.0).view(20, 2)
        ours, ys = memory.clone(), many([2] * 20)
        for target, call in ((ours, fast), (memory, function)):
            xs = [torch.from_numpy(row) for row in target.numpy()]
            call(xs, [*ys[:-1], torch.from_numpy(target.numpy()[0]) if shift else ys[-1]])
        assert_close(ours, memory)
