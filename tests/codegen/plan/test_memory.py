"""What the memory pass saves, and what it must leave alone."""

import mmap
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fuser
from codegen.host.runtime import HUGE_BUFFER
from codegen.pipeline import build_plan
from codegen.plan.ir import Free, Reuse, buffers_of, made_by, used_by
from concretize.symbolic.expr import evaluate
from fuser.definition.fusion import plans_of
from fuser.service.plans import PlanCache
from fuser.torch_private import host
from tests.eager import EAGER, assert_like_eager, check, define

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("library_matmul")


@pytest.fixture
def allocations(monkeypatch, fresh):
    """The shape of each tensor that a plan has allocated. Libraries allocate their own."""
    shapes, allocator = [], host.allocator

    def counting(device):
        return lambda shape, *rest: shapes.append(shape) or allocator(device)(shape, *rest)

    monkeypatch.setattr(host, "allocator", counting)
    return shapes


def plan_of(program, *inputs):
    return build_plan(define(program, *inputs).concretize(inputs), CPU).plan


def reuses(plan):
    return ["in place" if s.in_place else "dead" for s in plan.steps if isinstance(s, Reuse)]


def layers(ops, x, w):
    for _ in range(6):
        x = ops.tanh(ops.matmul(x, w))
    return x


def flips(ops, x):
    """Each kernel reads the one before backwards, so none can run in place."""
    for _ in range(6):
        x = ops.cumsum(ops.flip(x, [1]), 1) / 20
        x = ops.cumsum(ops.flip(x, [0]), 0)
    return ops.cumsum(ops.flip(x, [1]), 1)


def across(ops, x):
    for step in range(5):
        x = ops.cumsum(x / 8, step % 2)
    return x


def after(epilogue):
    return lambda ops, x, w: epilogue(ops, ops.matmul(x, w))


def test_kernels_after_a_matmul_allocate_nothing(allocations, device):
    x, w = torch.randn(5, 8), torch.randn(8, 8) / 4
    fd = check(layers, x, w, device=device)
    assert_like_eager(fd, layers, torch.randn(33, 8), w, device=device)
    assert allocations == []
    assert fuser.stats().concretizations == 1


def test_two_buffers_serve_a_chain_that_cannot_run_in_place(allocations, device):
    x = torch.rand(9, 20)
    check(flips, x, device=device)
    assert reuses(plan_of(flips, x)) == ["dead"] * 11
    assert len(allocations) == 2


def test_one_buffer_serves_a_chain_that_can(allocations, device):
    x = torch.rand(9, 20)
    check(across, x, device=device)
    assert reuses(plan_of(across, x)) == ["in place"] * 4
    assert len(allocations) == 1


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [(9, 20), (300, 3), (2, 40_000), (1, 50)])
def test_kernels_of_several_passes_run_in_place(allocations, device, shape, axis):
    program = after(lambda ops, y: ops.softmax(y, axis) + y)
    x, w = torch.randn(shape[0], 4), torch.randn(4, shape[1])
    check(program, x, w, device=device)
    assert allocations == []


def test_layers_share_a_kernel_whether_or_not_they_run_in_place(fresh):
    def program(ops, x, w):
        x = ops.softmax(x, 1)
        return ops.softmax(ops.matmul(x, w), 1)

    x, w = torch.randn(5, 8), torch.randn(8, 8)
    check(program, x, w)
    assert reuses(plan_of(program, x, w)) == ["in place"]
    assert fuser.stats().kernels_compiled == 1


READ_ELSEWHERE = {
    "reversed": lambda ops, y: ops.flip(y, [1]) * 2,
    "transposed": lambda ops, y: y + ops.permute(y, [1, 0]),
    "shifted": lambda ops, y: ops.pad(y[:, 1:], [0, 1]) + y,
    "one row, broadcast": lambda ops, y: y - y[0],
    "narrowed": lambda ops, y: ops.cast(y, torch.float16),
    "gathered": lambda ops, y: ops.gather(y, 1, ops.cast(y > 0, torch.int64)),
}


@pytest.mark.parametrize("name", READ_ELSEWHERE)
def test_a_kernel_that_reads_other_points_gets_other_memory(name, device):
    x, w = torch.randn(40, 40), torch.eye(40)
    check(after(READ_ELSEWHERE[name]), x, w, device=device)
    assert "in place" not in reuses(plan_of(after(READ_ELSEWHERE[name]), x, w))


def test_a_value_that_an_earlier_pass_could_store_waits_for_the_last_read(device):
    def epilogue(ops, y):
        spread = ops.sum(ops.abs(y - ops.amax(y, 1, True)), 1, True)
        return ops.exp(y), ops.softmax(y, 1) + y / spread

    x, w = torch.randn(7, 100), torch.eye(100)
    check(after(epilogue), x, w, device=device)
    assert reuses(plan_of(after(epilogue), x, w)) == ["in place"]


RETURNED = {
    "itself": lambda ops, y: (y, ops.exp(y)),
    "a view of it": lambda ops, y: (y[1:], ops.exp(y)),
}


@pytest.mark.parametrize("name", RETURNED)
def test_what_is_returned_is_not_overwritten(name):
    x, w = torch.randn(4, 4), torch.randn(4, 4)
    check(after(RETURNED[name]), x, w)
    assert reuses(plan_of(after(RETURNED[name]), x, w)) == []


@pytest.mark.parametrize(
    ("left", "right", "flatten"),
    [((4, 6), (6, 6), True), ((1, 6), (3, 6, 5), False)],
)
def test_a_result_in_reused_memory_is_a_tensor_like_any_other(left, right, flatten):
    program = after(lambda ops, y: ops.exp(ops.reshape(y, [-1]) if flatten else y))
    x, w = torch.randn(left, requires_grad=True), torch.randn(right)  # matmul then gives a view
    assert reuses(plan_of(program, x, w)) == ["in place"]
    fd = check(program, x, w)
    (first,), (second,) = fd.execute([x, w]), fd.execute([x, w])
    assert first._base is None and first.untyped_storage().nbytes() == first.nbytes
    assert first.data_ptr() != second.data_ptr()


def test_memory_passes_between_types_only_where_no_tensor_is_needed(allocations):
    def program(ops, x):
        floats = ops.cumsum(ops.cast(ops.cumsum(x, 0), torch.float64), 1)
        return ops.cumsum(floats, 0)  # it would be returned in a tensor of ints

    x = torch.randint(9, (4, 6))
    check(program, x)
    assert reuses(plan_of(program, x)) == ["in place"] and len(allocations) == 2


def test_sizes_that_are_equal_only_in_this_call_are_not_equal():
    def program(ops, x, w, y):
        return y * ops.sum(ops.flip(ops.sum(ops.matmul(x, w), 1), [0]) * y[:, 0])

    x, w = torch.randn(4, 4), torch.randn(4, 4)
    fd = check(program, x, w, torch.randn(4, 4))
    assert_like_eager(fd, program, x, w, torch.randn(4, 900))
    assert reuses(plan_of(program, x, w, x)) == []


def test_a_failed_check_raises_and_leaves_the_inputs_alone():
    def program(ops, x, w, index):
        return ops.matmul(x, w) + ops.index_select(w, 0, index)

    x, w = torch.randn(3, 4), torch.randn(4, 4)
    fd, before = check(program, x, w, torch.tensor([0, 3, 1])), (x.clone(), w.clone())
    with pytest.raises(IndexError):
        fd.execute([x, w, torch.tensor([0, 4, 1])])
    assert_close((x, w), before, rtol=0, atol=0)


def test_what_a_library_call_may_have_kept_is_not_overwritten():
    kept = []

    @torch.library.custom_op("fuser_tests::keeps", mutates_args=())
    def keeps(x: torch.Tensor) -> torch.Tensor:
        result = x * 2
        kept.extend((tensor, tensor.clone()) for tensor in (x, result))
        return result

    keeps.register_fake(torch.empty_like)

    def function(x):
        y = x.sin()
        return (keeps(y) + y).softmax(0).flip(0).softmax(1).flip(1).softmax(0)

    x = torch.randn(6, 6)
    expected = function(x)
    kept.clear()
    assert_close(fuser.jit(function)(x), expected)
    assert len(kept) == 2
    for tensor, as_it_was in kept:
        assert_close(tensor, as_it_was, rtol=0, atol=0)


def _keep(self, function, types, args=(), kwargs=None):
    result = function(*args, **(kwargs or {}))
    if "mm" in function.__name__:
        self.kept += [(tensor, tensor.clone()) for tensor in (*args, result)]
    return result


@pytest.mark.parametrize(
    ("base", "method"),
    [(TorchDispatchMode, "__torch_dispatch__"), (TorchFunctionMode, "__torch_function__")],
)
def test_what_a_mode_keeps_of_a_matmul_is_not_overwritten(base, method):
    """As selective checkpointing keeps results."""

    def program(ops, x, w):
        return ops.flip(ops.matmul(layers(ops, x, w), w), [0]) * 2

    x, w = torch.randn(5, 8), torch.randn(8, 8) / 4
    fd = check(program, x, w)
    assert set(reuses(plan_of(program, x, w))) == {"dead", "in place"}
    mode = type("Keeping", (base,), {method: _keep, "kept": []})()
    with mode:
        outputs = fd.execute([x, w])
    assert_close(outputs, [program(EAGER, x, w)])
    assert len(mode.kept) == 7 * 3
    for tensor, as_it_was in mode.kept:
        assert_close(tensor, as_it_was, rtol=0, atol=0)


def peak(plan, inputs):
    """In bytes: if each buffer had memory of its own until its last use, and as planned."""
    sizes = {b: evaluate([plan.buffers[b].size], inputs)[0] for s in plan.steps for b in made_by(s)}
    last_use = {b: number for number, step in enumerate(plan.steps) for b in used_by(step)}
    last_use |= dict.fromkeys(buffers_of(plan.outputs), len(plan.steps))
    made, memory, peaks = [], {}, [0, 0]
    for number, step in enumerate(plan.steps):
        for buffer in made_by(step):
            made.append(buffer)
            memory[buffer] = memory[step.old] if isinstance(step, Reuse) else buffer
        for buffer in step.buffers if isinstance(step, Free) else ():
            del memory[buffer]
        live = [buffer for buffer in made if last_use[buffer] >= number], set(memory.values())
        peaks = [max(most, sum(map(sizes.get, now))) for most, now in zip(peaks, live)]
    return peaks


def test_no_buffer_is_held_for_a_later_use_while_a_larger_one_lives():
    def program(ops, x, up, down):
        narrow = ops.matmul(ops.flip(ops.softmax(x, 0), [0]), up[:, : x.size(1)])
        wide = ops.matmul(ops.flip(narrow, [1]) + 1, up)
        return ops.flip(ops.matmul(ops.flip(wide, [1]) * 2, down), [0]) - 1

    inputs = torch.randn(4, 8), torch.randn(8, 64), torch.randn(64, 8)
    without, planned = peak(plan_of(program, *inputs), inputs)
    assert planned == without == 2 * 4 * 64 * 4


def test_running_in_place_halves_the_peak():
    x = torch.randn(9, 20)
    assert peak(plan_of(across, x), [x]) == [2 * x.nbytes, x.nbytes]


def test_tensors_that_are_saved_for_the_backward_pass_keep_their_values():
    def function(x, w):
        for _ in range(3):
            x = F.gelu(x @ w).softmax(-1)
        return x.square().sum()

    x, w = torch.randn(5, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    expected, loss = torch.autograd.grad(function(x, w), (x, w)), fuser.jit(function)(x, w)
    for _ in range(2):
        assert_close(torch.autograd.grad(loss, (x, w), retain_graph=True), expected)


LARGE = HUGE_BUFFER // 4


def owning(program, *inputs):
    return PlanCache(plans_of(define(program, *inputs)).graph, "owning", owns_inputs=True)


def doubled(ops, x):
    return x * 2


def test_a_large_input_that_nothing_else_holds_becomes_the_output():
    plans = owning(doubled, torch.ones(2))
    for _ in range(2):
        inputs = [torch.ones(LARGE)]
        address, tensor = inputs[0].data_ptr(), weakref.ref(inputs[0])
        (result,) = plans.run(inputs)
        assert result.data_ptr() == address and tensor() is None
        assert result.eq(2).all() and result._base is None


def _from_numpy():
    array = np.ones(LARGE, np.float32)
    return torch.from_numpy(array), lambda: torch.from_numpy(array)


def _from_a_mapping():
    memory = mmap.mmap(-1, HUGE_BUFFER)
    x = torch.frombuffer(memory, dtype=torch.float32).fill_(1)
    return x, lambda: torch.frombuffer(memory, dtype=torch.float32)


def _held_as(hold, read=lambda held: held):
    def make():
        x = torch.ones(LARGE)
        held = hold(x)
        return x, lambda: read(held)

    return make


SHARED = {
    "the tensor": _held_as(lambda x: x),
    "a view": _held_as(lambda x: x[5:]),
    "a detached alias": _held_as(torch.Tensor.detach),
    "its storage": _held_as(torch.Tensor.untyped_storage, lambda s: torch.empty(0).set_(s)),
    "an array of it": _held_as(torch.Tensor.numpy, torch.from_numpy),
    "a capsule": _held_as(torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "an autograd node": _held_as(
        lambda x: x * torch.ones((), requires_grad=True), lambda y: y.grad_fn._saved_self
    ),
    "NumPy's memory": _from_numpy,
    "mapped memory": _from_a_mapping,
}


@pytest.mark.parametrize("name", SHARED)
def test_an_input_that_something_else_holds_is_left_alone(name):
    *inputs, read = SHARED[name]()
    (result,) = owning(doubled, torch.ones(2)).run(inputs)
    assert result.eq(2).all() and read().eq(1).all()


def test_an_input_that_is_given_twice_is_left_alone():
    def program(ops, x, y):
        z = x * 2
        return z, ops.flip(ops.cumsum(z, 0) * 0 + y, [0])

    inputs = [torch.ones(LARGE)] * 2
    z, flipped = owning(program, *inputs).run(inputs)
    assert z.eq(2).all() and flipped.eq(1).all()


def test_a_plan_that_does_not_own_its_inputs_never_takes_them():
    assert reuses(plan_of(doubled, torch.ones(LARGE))) == []


def test_the_backward_pass_overwrites_a_saved_tensor_unless_the_graph_is_kept(monkeypatch, fresh):
    answers, is_unshared = [], host.is_unshared
    monkeypatch.setattr(
        host, "is_unshared", lambda x: answers.append(is_unshared(x)) or answers[-1]
    )

    def function(x, w):
        return (x @ w).sin().sum()

    x, w = torch.randn(LARGE // 1024, 2), torch.randn(2, 1024, requires_grad=True)
    expected = torch.autograd.grad(function(x, w), w)
    loss = torch.compile(function, backend="fuser", fullgraph=True)(x, w)
    for retain_graph in (True, False):
        assert_close(
            torch.autograd.grad(loss, w, retain_graph=retain_graph), expected, rtol=1e-3, atol=1e-3
        )
    assert answers == [False, True]
