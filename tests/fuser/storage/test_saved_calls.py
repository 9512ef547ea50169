"""Fusions that leave ops to PyTorch are saved as names and arguments, with no Python."""

import json
import math
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import fuser
from concretize.errors import FormatError
from concretize.graph.calls import LibraryCall, Slot, TensorLiteral
from concretize.graph.ir import OPAQUE
from fuser.aten import library
from fuser.builder.ops import Ops
from fuser.storage import fusions
from fuser.storage.calls import decode_call, encode_call

SAMPLE = Path(__file__).parent / "samples" / "calls.json"

CUSTOM_OP = """
import torch

@torch.library.custom_op("saved_calls::scaled", mutates_args=(), tags=[torch.Tag.pointwise])
def scaled(x: torch.Tensor, factor: float, how: str) -> torch.Tensor:
    return x * factor if how == "times" else x / factor

scaled.register_fake(lambda x, factor, how: torch.empty_like(x))
"""
MODEL = """
import torch.nn.functional as F

def model(x, weight, start):
    y = F.conv1d(x[..., start:], weight, padding=1)[:, None]
    y = F.scaled_dot_product_attention(y, y, y, is_causal=True, scale=0.5)
    return torch.ops.saved_calls.scaled(y, 3.0, "over") + 1
"""
LOAD = """
import sys, fuser
fd = fuser.FusionDefinition.load(sys.argv[1])
for length, start in ((9, 2), (20, -5)):
    inputs = torch.randn(2, 3, length), torch.randn(4, 3, 3), start
    torch.testing.assert_close(fd.execute(inputs), [model(*inputs)])
"""


def block(x, weight):
    """What the sample was saved from."""
    y = F.conv1d(x, weight, padding=1)[:, None]
    y = F.scaled_dot_product_attention(y, y, y, is_causal=True)
    return y.sort(-1, descending=True).values * torch.tensor([[1.0], [-2.0]])


def noisy(x):
    y = x * 2
    y[:, ::2].uniform_(-1, 1)
    return y + torch.rand(x.shape, dtype=torch.float64, device="cpu")


def through_a_file(fd, folder):
    fd.save(folder / "fusion.json")
    return fuser.FusionDefinition.load(folder / "fusion.json")


def edited(folder, change):
    document = json.loads(SAMPLE.read_text())
    change(next(node for node in document["nodes"] if node["op"] == "aten.sort.default"))
    (folder / "edited.json").write_text(json.dumps(document))
    return folder / "edited.json"


def test_attention_convolution_and_a_custom_op_run_in_a_new_process(tmp_path, library_matmul):
    scope, path = {}, tmp_path / "model.json"
    exec(CUSTOM_OP + MODEL, scope)
    fuser.jit(scope["model"]).definition(torch.randn(2, 3, 8), torch.randn(4, 3, 3), 1).save(path)
    assert path.read_text().count('"op": "aten.') == 2
    subprocess.run([sys.executable, "-c", CUSTOM_OP + MODEL + LOAD, path], check=True)


def test_the_sample_with_calls_loads():
    inputs = torch.randn(3, 5, 7), torch.randn(2, 5, 3)
    assert_close(fuser.FusionDefinition.load(SAMPLE).execute(inputs), [block(*inputs)])


@pytest.mark.parametrize("copy", [through_a_file, lambda fd, _: pickle.loads(pickle.dumps(fd))])
def test_random_ops_keep_their_order_and_their_strides(copy, tmp_path):
    x = torch.randn(4, 40)
    fd = copy(fuser.jit(noisy).definition(x), tmp_path)
    torch.manual_seed(0)
    expected = noisy(x)
    torch.manual_seed(0)
    assert_close(fd.execute([x, 40, 2])[0], expected)  # the strides of the view
    assert "expr.py" not in str({node.source for node in fd._graph.nodes})


def test_every_kind_of_argument_survives():
    constants = (torch.tensor([[1j], [2]]), torch.empty(0, 2).bfloat16(), torch.tensor([True]))
    arguments = (
        *(None, True, 1, 1.0, -0.0, math.nan, -math.inf, complex(math.inf, 2), "x" * 5000),
        *(torch.float16, torch.device("cuda", 1), torch.strided, torch.channels_last),
        Slot(1, ("contiguous", "copy_with_gaps"), (0,)),
        *map(TensorLiteral.of, constants),
    )
    call = LibraryCall("aten.cat.default", (arguments,), (("dim", ((), (Slot(0), 2))),), pure=False)
    stored = json.loads(json.dumps(encode_call(call), allow_nan=False))
    assert decode_call(call.name, stored, 2) == call


def with_args(*args, **fields):
    return lambda node: (node["attrs"].update(args=list(args)), node.update(fields))


X = {"operand": 0}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_args(X, op="mine.blur.default"), "`mine.blur.default`.*Import the module"),
        (with_args(X, op="aten.sort.overloads"), "has not registered"),
        (with_args("weights", op="aten.from_file.default"), "does not compute new tensors"),
        (with_args(X, op="aten.len.Tensor"), "does not compute new tensors"),
        (with_args(X, op="aten.t.default"), "does not compute new tensors"),
        (with_args(X, op="aten.zero_.default"), "must be given a copy"),
        (with_args(X, 1, 2, 3), "takes the arguments"),
        (lambda node: node["attrs"].update(kwargs={"a b": 1}), "takes the arguments"),
        (lambda node: node.pop("attrs"), "`attrs`"),
        (with_args({"operand": 1}), "is given 1 operands, but uses 2"),
        (with_args(X | {"preparations": ["sparse"]}), "'sparse' is not a way to prepare"),
        (with_args(X | {"strides": [0]}), "only `copy_with_gaps` takes strides"),
        (with_args([[[1]]]), "nested too deeply"),
        (with_args({}), "has one key"),
        (with_args({"device": "moon"}), "'moon' is not a device"),
        (with_args({"layout": "round"}), "'round' is not a layout"),
        (
            with_args({"tensor": {"dtype": "int8", "shape": [9], "device": "cpu", "base64": ""}}),
            "does not suit the shape",
        ),
    ],
)
def test_a_bad_call_is_named(change, message, tmp_path):
    with pytest.raises(FormatError, match=message):
        fuser.FusionDefinition.load(edited(tmp_path, change))


KEYS = st.sampled_from(
    ["operand", "preparations", "strides", "float", "complex", "tensor", "dtype"]
)
JUNK = st.recursive(
    st.sampled_from([None, True, -1, 0, 1.5, "copy", "inf", "int64"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(junk=JUNK)
def test_any_argument_loads_and_saves_again_or_is_refused(junk, tmp_path):
    try:
        fd = fuser.FusionDefinition.load(edited(tmp_path, with_args(X, junk)))
    except FormatError:
        return
    assert str(through_a_file(fd, tmp_path)) == str(fd)


def test_no_string_of_a_call_reaches_generated_code():
    call = LibraryCall("aten.gelu.default", (Slot(0),), (("approximate", "marker"),))
    assert "marker" not in call.python(["x"], lambda hint, value: hint)


def test_a_result_on_no_known_device_stays_so(tmp_path):
    """As the seeds of a GPU's attention are."""
    recorder = Ops().recorder
    x = recorder.tensor_input("x", torch.int64, [])
    call = library.add_call(recorder, library.invocation(torch.ops.aten.clone.default, [x], {}))
    seed = library.add_result(
        recorder, call, 0, library.ExpectedTensor(torch.int64, [], (), OPAQUE)
    )
    recorder.output(seed)
    fusions.save(recorder.finish(), "seed", tmp_path / "seed.json")
    graph, _ = fusions.load(tmp_path / "seed.json")
    assert graph.nodes[seed.position].device is OPAQUE
