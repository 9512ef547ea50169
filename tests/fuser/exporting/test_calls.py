"""What a loaded program takes, gives and refuses."""

import collections
import dataclasses

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from fuser import FuserError, Range, TensorSpec

ROW = TensorSpec([Range(2, 9)])
Pair = collections.namedtuple("Pair", "low high")


def window(x, a, b=-1, *, scale=2.0, mode="soft"):
    y = x[:, a:b] * scale
    return y.softmax(-1) if mode == "soft" else y


def test_calls_in_range_build_nothing_and_others_compile(exported):
    loaded = exported(window, TensorSpec([2, Range(8, 64)]), Range(1, 3))
    with fuser.no_recompiles():
        for n, a in ((8, 1), (64, 3)):
            x = torch.randn(2, n)
            assert_close(loaded(x, a), window(x, a))
            assert_close(loaded(scale=0.5, a=a, x=x), window(x, a, scale=0.5))
        with pytest.raises(fuser.RecompileError):
            loaded(x, 0, 99)
    stats = fuser.stats()
    assert (stats.concretizations, stats.kernels_compiled) == (0, 0) and stats.disk_hits
    assert_close(loaded(x, -9, 99), window(x, -9, 99))
    assert (fuser.stats().concretizations, fuser.stats().kernels_compiled) == (1, 0)
    tall = torch.randn(300, 4)  # the stored plan, but a variant that was not exported
    assert_close(loaded(tall, 1), window(tall, 1))
    with fuser.no_recompiles():
        assert_close(loaded(tall, 1), window(tall, 1))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda f, x: f(x.double(), 1), "`x` is a float32 tensor of rank 2, but .* float64"),
        (lambda f, x: f(x[0], 1), "rank 2, but .* rank 1"),
        (lambda f, x: f(x, 1.0), "`a` is an int, but here it is 1.0"),
        (lambda f, x: f(x, 1, mode="raw"), "`mode` is 'soft', but here it is 'raw'"),
        (lambda f, x: f(x), r"takes \(x, a, b, scale, mode\)"),
        (lambda f, x: f(x.requires_grad_(), 1), "`x` requires a gradient"),
    ],
)
def test_a_wrong_call_names_the_argument_and_the_line(exported, call, words):
    loaded = exported(window, TensorSpec([2, 8]), 1)
    with pytest.raises(FuserError, match=words) as caught:
        call(loaded, torch.randn(2, 8))
    assert "test_calls.py" in str(caught.value)


def test_each_branch_in_range_is_kept_and_another_is_named(exported):
    def branchy(x, n):
        if n > 100:
            return x.sin()
        return x + n if x.shape[0] > 4 else x * n

    loaded = exported(branchy, ROW, Range(0, 9))
    with fuser.no_recompiles():
        for x in (torch.randn(3), torch.randn(7)):
            assert_close(loaded(x, 5), branchy(x, 5))
    with pytest.raises(FuserError, match=r"(?s)`n > 100` is False.*test_calls.py.*`n` is 101"):
        loaded(x, 101)


def test_weights_and_python_state_are_as_they_were(path):
    model = torch.nn.Sequential(torch.nn.LayerNorm(6), torch.nn.LeakyReLU(0.3))
    fuser.export(fuser.jit(model), path, TensorSpec([Range(2, 9), 6]))
    x = torch.randn(4, 6)
    expected = model(x).detach()
    model[0].bias.data += 1
    model[1].negative_slope = 0.9
    loaded = fuser.load(path)
    assert_close(loaded(x), expected)
    assert_close(loaded(input=x), expected)
    assert not loaded(x).requires_grad


def test_a_method_is_exported_with_its_instance(path):
    class Scaled:
        weight = torch.tensor([2.0])

        @fuser.jit
        def apply(self, x):
            return x * self.weight

    fuser.export(Scaled().apply, path, ROW)
    assert fuser.load(path)(torch.ones(3)).tolist() == [2, 2, 2]


def test_nested_arguments_and_results_keep_their_form(exported):
    @dataclasses.dataclass
    class Report:
        total: torch.Tensor
        kind: type = float

    table = torch.arange(3.0)

    def nested(batch, pair):
        x, y = batch["x"], batch["rest"][0]
        values = [x.max(0), x.shape, Pair(x + pair.low, y.shape[0] * pair.high), x, table, x.dtype]
        return {"values": values, 3: None}, Report(x.sum() + y.sum())

    loaded = exported(nested, {"x": ROW, "rest": [TensorSpec([3])]}, Pair(1, 2.5))
    batch, pair = {"x": torch.randn(5), "rest": [torch.randn(3)]}, Pair(4, 0.5)
    (found, report), (expected, theirs) = loaded(batch, pair), nested(batch, pair)
    assert found["values"].pop() is expected["values"].pop()
    assert_close(found, expected)
    top, shape, both, x, _ = found["values"]
    assert type(top) is torch.return_types.max and type(shape) is torch.Size
    assert both.high == 1.5 and x is batch["x"]
    assert_close(report, {"total": theirs.total})
    with pytest.raises(FuserError, match=r"`batch\['rest'\]` is a list with length 1"):
        loaded(batch | {"rest": []}, pair)


def test_written_weights_are_each_loads_own_and_stay_shared(exported, path):
    state = torch.zeros(6)[1:]
    head = state[:2]

    def accumulate(x):
        seen = head * 1
        state.add_(x.sum())
        return seen

    first, second = exported(accumulate, ROW), fuser.load(path)
    x = torch.ones(3)
    assert [first(x).tolist() for _ in range(3)] == [[0, 0], [3, 3], [6, 6]]
    assert second(x).tolist() == [0, 0] and not state.any()


def test_an_argument_is_written_unless_eager_would_show_the_write_elsewhere(exported):
    def update(x, y):
        x += 1
        return y * 2

    loaded = exported(update, ROW, ROW)
    x, y = torch.zeros(4), torch.ones(4)
    assert loaded(x, y).tolist() == [2] * 4 and x.tolist() == [1] * 4
    with pytest.raises(FuserError, match="no other tensor shares memory with `x`"):
        loaded(x, x[:])
    with pytest.raises(FuserError, match="repeats no element"):
        loaded(x[:1].expand(4), y)
    assert x.tolist() == [1] * 4


def test_a_test_of_identity_is_a_condition(exported):
    loaded = exported(lambda x, y: x * 2 if x is y else x - y, ROW, ROW)
    x = torch.ones(3)
    assert not loaded(x, x.clone()).any()
    with pytest.raises(FuserError, match="`x` and `y` are not the same tensor"):
        loaded(x, x)


def test_library_calls_and_questions_about_layout_are_stored(exported):
    weight = torch.randn(2, 3, 3, 3)

    def features(image):
        y = F.conv2d(image, weight).permute(0, 2, 3, 1)
        bonus = torch.tensor([1.0, 2.0]) * y.is_contiguous()
        return torch.kthvalue(y + bonus, 2, 1).values

    loaded = exported(features, TensorSpec([Range(2, 3), 3, 6, 6]))
    for batch in (2, 5):
        image = torch.randn(batch, 3, 6, 6)
        assert_close(loaded(image), features(image))


def test_sizes_from_data_are_compiled_after_loading(exported):
    x = torch.tensor([1.0, -2, 3])
    assert exported(lambda x: x[x > 0] * 2, ROW)(x).tolist() == [2, 6]


def test_a_definition_is_exported(path):
    with fuser.FusionDefinition() as fd:
        x, a = fd.define_tensor([-1]), fd.define_scalar(dtype=torch.int64)
        fd.add_output(x[a:] * 2)
    fuser.export(fd, path, ROW, 1)
    assert fuser.load(path)(torch.ones(3), 2)[0].tolist() == [2]


class Holder:
    def __init__(self):
        self.total, self.log, self.sizes = torch.zeros(()), [], {}


def _running_total(holder, x):
    holder.total = holder.total + x.sum()
    return holder.total


def _first_wins(holder, x):
    if not hasattr(holder, "first"):
        holder.first = x * 1
    return x - holder.first


def _counts_its_log(holder, x):
    holder.log.append(1)
    return x * len(holder.log)


def _fills_a_table(holder, x):
    return holder.sizes.setdefault("x", x * 1) + x


@pytest.mark.filterwarnings("ignore:a jit function")
@pytest.mark.parametrize("step", [_running_total, _first_wins, _counts_its_log, _fills_a_table])
def test_state_that_a_later_call_would_read_is_refused(exported, step):
    holder = Holder()
    with pytest.raises(FuserError, match="holder"):
        exported(lambda x: step(holder, x), ROW)


def test_state_that_nothing_reads_is_dropped(exported):
    holder = Holder()

    def step(x):
        holder.last = y = x * 2
        holder.log.append(y)
        return y

    assert exported(step, ROW)(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("function", "argument", "words"),
    [
        (lambda x: x.total, Holder(), "`x` is a Holder"),
        (lambda x: x * 2, TensorSpec([3], requires_grad=True), "`x` requires a gradient"),
        (lambda x: x.append(x[0] * 2), [ROW], "changes its argument `x`"),
        (lambda x: (x * 2, Holder), ROW, "it returns"),
        (lambda x: x * numpy.cbrt(x.shape[0]), ROW, "NumPy"),
    ],
)
def test_what_a_new_process_could_not_repeat_is_refused(exported, path, function, argument, words):
    with pytest.raises(FuserError, match=words):
        exported(function, argument)
    assert not list(path.parent.iterdir())


def test_a_python_attribute_of_an_example_tensor_is_refused_if_it_is_read(tmp_path):
    x, path = torch.ones(2), tmp_path / "scaled.fuser"
    x.scale = 3
    with pytest.raises(fuser.FuserError, match="`scale`"):
        fuser.export(fuser.jit(lambda x: x * getattr(x, "scale", 1)), path, x)
    fuser.export(fuser.jit(lambda x: x * 2), path, x)
    assert fuser.load(path)(x).tolist() == [2, 2]
