"""Programs whose tensors are not all on one GPU, through both front ends, against eager."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuser
from concretize.errors import FuserError, InputError
from fuser.service.service import SERVICE
from tests.fuser.backend.oracle import assert_matches, duplicate

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    counters.clear()
    fuser.reset()


@pytest.fixture
def plans(monkeypatch):
    """For each plan built so far, the types of the devices that its kernels run on."""
    found, link = [], SERVICE.link

    def noting(plan, *rest):
        linked = link(plan, *rest)
        found.append([launch.device.type for launch in plan.launches])
        return linked

    monkeypatch.setattr(SERVICE, "link", noting)
    return found


def through_backend(function, **options):
    return torch.compile(function, backend="fuser", fullgraph=True, dynamic=True, options=options)


@pytest.fixture(params=[fuser.jit, through_backend], ids=["jit", "backend"])
def fuse(request):
    return request.param


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def gpu(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


def rms_norm(x, eps):
    return x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt()


FLOATS = {
    "product": lambda x, a: x * a,
    "average": lambda x, beta: x * (1 - beta) + x.sin() / (2 * beta + 1),
    "norm": rms_norm,
}


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
def test_a_float_is_an_argument_of_the_gpus_kernels(fuse, plans, name, trains):
    fused, x = fuse(FLOATS[name]), gpu(5, 33, requires_grad=trains)
    for number in (0.3, 0.7, 0.9):
        assert_matches(fused, FLOATS[name], x, number)
    assert len(plans) == 1 + trains
    assert {device for plan in plans for device in plan} == {"cuda"}
    with never_waiting():
        fused(x, 0.6)


def test_a_float_that_is_saved_for_the_backward_pass_needs_no_cpu_kernel(plans):
    fused = through_backend(FLOATS["average"], recompute=False)
    for beta in (0.3, 0.7):
        assert_matches(fused, FLOATS["average"], gpu(5, 33, requires_grad=True), beta)
    assert [set(plan) for plan in plans] == [{"cuda"}, {"cuda"}]


SCALARS = {
    "product": lambda x, t: x * t,
    "on the left": lambda x, t: t - x,
    "arithmetic": lambda x, t: x / (1 - 0.5 ** (t * t + 1)).sqrt(),
    "comparison": lambda x, t: torch.where(x > t, x, t.float()),
    "masked_fill": lambda x, t: x.masked_fill(x > 0, t),
    "constant": lambda x, t: x * torch.tensor(0.25) + t,
}


@pytest.mark.parametrize("name", SCALARS)
def test_a_cpu_tensor_of_rank_0_is_an_argument_too(fuse, plans, name):
    fused, x = fuse(SCALARS[name]), gpu(5, 33)
    for value in (0.5, -1.25):
        assert_matches(fused, SCALARS[name], x, torch.tensor(value))
    assert plans == [["cuda"]]
    t = torch.tensor(2.0)
    with never_waiting():
        fused(x, t)


@pytest.mark.parametrize(
    "dtype, value",
    [(torch.bool, True), (torch.int64, 2**40), (torch.bfloat16, 0.3), (torch.float32, torch.inf)],
    ids=str,
)
def test_a_cpu_scalar_keeps_its_type_and_value(fuse, dtype, value):
    def product(x, t):
        return x * t

    x = torch.arange(1, 34, device="cuda")
    assert_matches(fuse(product), product, x, torch.tensor(value, dtype=dtype))


def read_then_write(x, t):
    y = x * t
    t += 1
    return y


def write_then_read(x, t):
    t += 1
    return x * t


def read_write_read(x, t):
    doubled = t * 2
    t.mul_(3)
    return x * doubled + t


@pytest.mark.parametrize("function", [read_then_write, write_then_read, read_write_read])
def test_a_cpu_scalar_is_read_as_it_was_at_that_line(fuse, function):
    fused, x = fuse(function), gpu(5, 33)
    for value in (2.0, 5.0):
        assert_matches(fused, function, x, torch.tensor(value))
    t = torch.tensor(2.0)
    with never_waiting():
        fused(x, t)


def assign_rows(x, c):
    x[torch.tensor([0, 2])] = 7.0
    x[1] = c
    return x + 1


def copy_back(x, c):
    c.copy_(x[0] * 2)
    return c + 1


MIXED = {
    "constant index": lambda x, c: x[:, torch.tensor([0, 2])] * 2,
    "listed index": lambda x, c: x[:, [0, 2]] * 2,
    "computed index": lambda x, c: x[:, c.argmax(0, keepdim=True)] + x[torch.arange(2)].sum(),
    "constant": lambda x, c: x + torch.tensor([1.0, 2.0, 3.0]).to(x.device),
    "constant in place": lambda x, c: x + torch.tensor([1.0, 2.0, 3.0], device=x.device),
    "random": lambda x, c: x + torch.randn(3).to(x.device),
    "factory": lambda x, c: x * (torch.arange(3) * 0.5).exp().cuda(),
    "argument": lambda x, c: x + c.sin().to(x.device, non_blocking=True),
    "converted": lambda x, c: x.double() + c.to(x.device, torch.float64),
    "type_as": lambda x, c: x + c.double().type_as(x),
    "element": lambda x, c: x * c[1] + c.sum(),
    "there and back": lambda x, c: ((x * 2).cpu().softmax(-1) + c).cuda() - x,
    "both outputs": lambda x, c: (x.t().cpu(), c * 2, x.sum().cpu(), c[0].cuda()),
    "like": lambda x, c: (torch.ones_like(x, device="cpu") + c, c.new_ones(3, device="cuda") + x),
    "empty": lambda x, c: torch.cat([x[0], c[:0].cuda()]),
    "assignment": assign_rows,
    "copy_": copy_back,
}


@pytest.mark.parametrize("name", MIXED)
def test_work_on_the_cpu_and_copies_between_devices_match_eager(fuse, plans, name):
    fused = fuse(MIXED[name])
    for _ in range(2):
        assert_matches(fused, MIXED[name], gpu(5, 3), torch.randn(3))
    assert len(plans) == 1


@pytest.mark.parametrize("name", ["argument", "element", "there and back", "both outputs"])
def test_gradients_go_back_to_each_inputs_device(fuse, name):
    x, c = gpu(5, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    assert_matches(fuse(MIXED[name]), MIXED[name], x, c)


def test_a_cpu_scalar_gets_its_gradient(fuse):
    x, t = gpu(5, 3, requires_grad=True), torch.tensor(0.5, requires_grad=True)
    assert_matches(fuse(SCALARS["arithmetic"]), SCALARS["arithmetic"], x, t)


def test_a_function_of_cpu_tensors_may_use_the_gpu(fuse):
    weight = gpu(3, 4)

    def project(c):
        return (c.exp().cuda() @ weight).relu()

    assert_matches(fuse(project), project, torch.randn(5, 3, requires_grad=True))


@pytest.mark.parametrize("name", ["constant index", "constant", "element"])
def test_jit_waits_for_no_constant_and_no_number(name):
    fused, x, c = fuser.jit(MIXED[name]), gpu(5, 3), torch.randn(3)
    fused(x, c)
    with never_waiting():
        result = fused(x, c)
    assert_close(result, MIXED[name](x, c))


REFUSED = {
    "sum": lambda x, c: x + c,
    "one element": lambda x, c: x * c[:1],
    "cat": lambda x, c: torch.cat([x[0], c]),
    "matmul": lambda x, c: x @ c,
    "index": lambda x, c: c[x[0].argmax(0, keepdim=True)],
    "gather": lambda x, c: x[0].gather(0, torch.tensor([1])),
    "in place": lambda x, c: c.sum().add_(x.sum()),
    "factory": lambda x, c: x + torch.ones(3),
}


@pytest.mark.parametrize("name", REFUSED)
def test_jit_refuses_the_mixtures_that_eager_refuses(name):
    x, c = gpu(5, 3), torch.randn(3)
    with pytest.raises(RuntimeError, match=r"device|cpu"):
        REFUSED[name](x, c)
    with pytest.raises(FuserError, match=r"(?s)same device.*test_devices\.py"):
        fuser.jit(REFUSED[name])(x, c)


def test_an_input_that_changes_device_never_reaches_the_old_kernels():
    function = SCALARS["product"]
    fused, x, t = fuser.jit(function), gpu(5, 3), torch.tensor(2.0)
    for arguments in [(x, t), (x, t.cuda()), (x.cpu(), t), (x, t)]:
        assert_matches(fused, function, *arguments)
    with pytest.raises(InputError, match="must be on device cpu"):
        fused.definition(x, t).execute([x, t.cuda()])


def test_a_call_that_answers_on_another_device_is_an_error():
    @torch.library.custom_op("test_devices::strays", mutates_args=())
    def strays(x: torch.Tensor) -> torch.Tensor:
        return x.cpu()

    strays.register_fake(lambda x: torch.empty_like(x))
    for fuse in (fuser.jit, through_backend):
        with pytest.raises(InputError, match="on cuda:0, but gave one on cpu"):
            fuse(lambda x: strays(x) + 1)(gpu(5, 3))


def test_a_fusion_on_two_devices_is_saved_explained_and_validated(tmp_path):
    function, inputs = MIXED["there and back"], [gpu(5, 3), torch.randn(3)]
    fuser.jit(function).definition(*inputs).save(tmp_path / "mixed.json")
    loaded = fuser.FusionDefinition.load(tmp_path / "mixed.json")
    assert [item.text for item in loaded.explain(inputs).aten] == ["transfer", "transfer"]
    assert_close(loaded.execute(inputs), [function(*inputs)])
    loaded.validate(inputs)


def test_warm_up_builds_the_kernels_of_every_device(fuse):
    def function(x, c, t):
        return x * t + c.sin().cuda()

    fused, c, t = fuse(function), torch.randn(3), torch.tensor(0.5)
    fuser.warm_up(fused, fuser.TensorSpec([fuser.Range(4, 9), 3], device="cuda"), c, t)
    before, x = fuser.stats(), gpu(7, 3)
    assert_close(fused(x, c, t), function(x, c, t))
    assert fuser.stats() == before


def test_a_second_gpu_runs_its_own_part(fuse, plans):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def function(x):
        y = x.sin().to("cuda:1")
        return y.cos() + torch.arange(3, device="cuda:1"), (y * y).to(x.device) + x

    assert_matches(fuse(function), function, gpu(5, 3, requires_grad=True))
    assert len(plans) == 2


def test_jit_follows_the_current_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    fused = fuser.jit(lambda x: x.to("cuda") * 2)
    x = gpu(3)
    for index in (0, 1, 0):
        with torch.cuda.device(index):
            assert fused(x).device.index == index


def test_jit_recomputes_a_checkpoint_with_the_gpus_random_numbers():
    def function(x):
        return checkpoint(lambda x: F.dropout(x.sin()).cos(), x, use_reentrant=False)

    assert_matches(fuser.jit(function), function, gpu(5, 33, requires_grad=True))


def test_jit_rewinds_the_gpus_generator():
    def function(x):
        state = torch.cuda.get_rng_state()
        first = torch.rand_like(x)
        torch.cuda.set_rng_state(state)
        return first, torch.rand_like(x) + x

    fused = fuser.jit(function)
    for _ in range(2):
        assert_matches(fused, function, gpu(5, 33))


ATTENTION = {
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
    "flash": (SDPBackend.FLASH_ATTENTION, torch.bfloat16),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, torch.bfloat16),
}


def two_layers(x, dropout, mask=None):
    """Only doublings stand between the kernels, so that nothing rounds unlike eager."""
    for _ in range(2):
        query, key, value = (x * 2).transpose(2, 3).unbind(0)
        y = F.scaled_dot_product_attention(query, key, value, mask, dropout)
        x = torch.stack([y.transpose(1, 2) * 0.5, x[1], x[2]])
    return x[0] * 2


def assert_same_attention(fused, function, *arguments):
    """The backward kernels add in no fixed order, so gradients are compared as wholes."""
    runs = []
    for candidate in (fused, function):
        x, *others = duplicate(arguments)
        torch.manual_seed(1)
        y = candidate(x, *others)
        runs.append((y, *torch.autograd.grad(y, x, torch.ones_like(y))))
    (ours, our_gradient), (eager, gradient) = runs
    assert_close(ours, eager)
    error = (our_gradient - gradient).float().norm() / gradient.float().norm()
    assert error <= 8 * torch.finfo(gradient.dtype).eps


@pytest.mark.parametrize("kernel", ATTENTION)
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_attentions_seeds_reach_its_backward_op_and_split_nothing(fuse, plans, kernel, dropout):
    backend, dtype = ATTENTION[kernel]
    function = (lambda x: two_layers(x, 0.25)) if dropout else (lambda x: two_layers(x, 0.0))
    fused = fuse(function)
    with sdpa_kernel(backend):
        for length in (64, 128):
            x = gpu(3, 2, length, 4, 32, dtype=dtype).mul(0.5).requires_grad_()
            assert_same_attention(fused, function, x)
    assert [set(plan) for plan in plans] == [{"cuda"}, {"cuda"}]
    assert not fuser.stats().fallback_ops


@pytest.mark.parametrize("length", [16, 19])
def test_a_mask_reaches_the_efficient_kernel_with_aligned_rows(fuse, length):
    def function(x, mask):
        return two_layers(x, 0.0, mask)

    x, mask = gpu(3, 2, length, 4, 32).mul(0.5).requires_grad_(), gpu(2, 1, 21, 21)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert_same_attention(fuse(function), function, x, mask[..., :length, :length])
