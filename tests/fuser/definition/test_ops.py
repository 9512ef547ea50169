"""Every op against eager, on every back end, from the table in `op_samples`."""

import inspect

import pytest
import torch

import fuser
from concretize.graph.ir import FLOATS, INTEGERS
from concretize.graph.ops import OPS
from tests.eager import EAGER, assert_like_eager, define, moved
from tests.fuser.definition.op_samples import ERRORS, SAMPLES

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


def _values(shape, dtype):
    """Small values with ties. No integer is 0, so that any may be a divisor."""
    if dtype is torch.bool:
        return torch.rand(shape) < 0.7
    if dtype.is_floating_point:
        return (torch.randint(-40, 40, shape) / 16 + 1 / 32).to(dtype)
    magnitudes = torch.randint(1, 7, shape)
    return (magnitudes * (torch.randint(2, shape) * 2 - 1 if dtype.is_signed else 1)).to(dtype)


def _transposed(shape, dtype):
    return (
        _values(shape[::-1], dtype).permute(*reversed(range(len(shape))))
        if shape
        else _values(shape, dtype)
    )


def _stepped(shape, dtype):
    return _values([2 * n + 1 for n in shape], dtype)[(slice(1, None, 2),) * len(shape)]


def _expanded(shape, dtype):
    return _values([min(n, 1) for n in shape[:1]] + list(shape[1:]), dtype).expand(shape)


LAYOUTS = (_transposed, _stepped, _expanded)


def _inputs(specs, dtype=torch.float32, layout=_values):
    return [layout(spec, dtype) if isinstance(spec, tuple) else spec for spec in specs]


def _compare(sample, device, dtype, layouts):
    """Whether eager takes this dtype. Where it does not, neither may the fusion."""
    inputs = _inputs(sample.inputs, dtype)
    try:
        sample.program(EAGER, *inputs)
    except NotImplementedError:
        return False  # a gap in eager's kernels, which a fusion may fill
    except (RuntimeError, TypeError):
        with pytest.raises(fuser.FuserError):
            define(sample.program, *inputs).concretize(inputs)
        return False
    fd = define(sample.program, *inputs)
    for layout in (_values, *layouts):
        inputs = _inputs(sample.inputs, dtype, layout)
        try:
            assert_like_eager(fd, sample.program, *inputs, device=device)
        except AssertionError as error:
            error.add_note(f"{dtype}, {layout.__name__}, of\n{fd}")
            raise
    return True


@pytest.mark.parametrize("op", SAMPLES)
def test_an_op_equals_eager_in_every_dtype(op, device):
    dtypes = (torch.bool, *INTEGERS, *FLOATS)
    assert any([_compare(SAMPLES[op][0], device, dtype, ()) for dtype in dtypes])  # noqa: C419


@pytest.mark.parametrize("op", SAMPLES)
def test_an_op_equals_eager_in_every_sample_and_layout(op, device):
    for sample in SAMPLES[op]:
        assert any(_compare(sample, device, d, LAYOUTS) for d in (torch.float32, torch.int32))


@pytest.mark.parametrize(
    "sample", [pytest.param(s, id=f"{op}-{n}") for op in ERRORS for n, s in enumerate(ERRORS[op])]
)
def test_an_error_has_eagers_type_and_names_the_line(sample, device):
    inputs = _inputs(sample.inputs)
    with pytest.raises(sample.error):
        sample.program(EAGER, *inputs)
    with pytest.raises(sample.error, match=sample.message) as caught:
        define(sample.program, *inputs).execute([moved(x, device) for x in inputs])
    assert isinstance(caught.value, fuser.FuserError)
    assert f"op_samples.py:{sample.program.__code__.co_firstlineno} " in str(caught.value)


def test_every_method_of_ops_has_samples():
    members = inspect.getmembers(fuser.FusionDefinition().ops, callable)
    assert {name for name, _ in members if not name.startswith("_")} <= SAMPLES.keys()


def test_the_samples_reach_every_row_of_the_op_table():
    reached = set()
    for op, samples in SAMPLES.items():
        for sample in samples:
            dtype = torch.int32 if op.startswith("bitwise") else torch.float32
            fd = define(sample.program, *_inputs(sample.inputs, dtype))
            reached |= {node.op for node in fd._graph.nodes}
    made_only_by_tracing = {"aliased", "call", "transfer", "result", "window"}
    made_only_by_tracing |= {"item", "unsized", "ragged_reduce", "ragged_number", "compact"}
    made_only_by_tracing |= {"cumprod", "cummax", "cummin", "logcumsumexp"}
    made_only_by_tracing |= {"scatter_reduce", "threefry", "blank"}
    assert OPS.keys() - reached == made_only_by_tracing
