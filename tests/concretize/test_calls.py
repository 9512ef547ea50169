"""Library calls as data. The printed expression and the interpreter must both match eager."""

import math
import pickle

import pytest
import torch
from torch.testing import assert_close

from concretize.graph.calls import Held, LibraryCall, Returns, Slot, TensorLiteral, python_in
from concretize.walk import determinism

X, INDEX = torch.arange(12.0).view(3, 4).t(), torch.tensor([2, 0], dtype=torch.int32)
COPY = Slot(0, ("copy",))
CASES = {
    "a list with a symbolic int": (
        LibraryCall("aten.constant_pad_nd.default", (Slot(0), (Slot(1), 1), -math.inf)),
        [X, 2],
        [torch.nn.functional.pad(X, [2, 1], value=-math.inf)],
    ),
    "several results": (
        LibraryCall("aten.sort.stable", (Slot(0),), (("stable", True),), Returns.SEVERAL),
        [-X],
        [*(-X).sort(stable=True)],
    ),
    "a list among the results": (
        LibraryCall("aten.histogramdd.default", (Slot(0), (2, 2, 2)), returns=Returns.NESTED),
        [X],
        [torch.histogramdd(X, [2, 2, 2])[0], *torch.histogramdd(X, [2, 2, 2])[1]],
    ),
    "a write, and a keyword of Python's": (
        LibraryCall("aten.random_.from", (COPY,), (("from", 5), ("to", Slot(1))), written=(COPY,)),
        [X, 6],
        [torch.full_like(X, 5)] * 2,
    ),
    "a constant": (
        LibraryCall("aten.clone.default", (TensorLiteral.of(X.bfloat16()),)),
        [],
        [X.bfloat16()],
    ),
    "an ordered index_put": (
        determinism.index_put((1,), False, True),
        [X, torch.ones(4, 2), INDEX],
        [X + torch.tensor([1, 0, 1])],
    ),
    "an ordered scatter": (
        determinism.scatter(0, False, "sum"),
        [X, torch.zeros(1, 2), INDEX[None]],
        [X.scatter(0, INDEX[None].long(), 0)],
    ),
}


def printed(call, operands):
    scope = {f"x{number}": x for number, x in enumerate(operands)}

    def bind(hint, value):
        scope[name := f"{hint}{len(scope)}"] = value
        return name

    return eval(call.python(list(scope), bind), scope)


@pytest.mark.parametrize("run", [printed, LibraryCall.run])
@pytest.mark.parametrize("case", CASES)
def test_a_call_gives_eagers_results_and_leaves_its_operands(case, run):
    call, operands, expected = CASES[case]
    assert_close(list(run(call, operands)), expected)
    assert_close(X, torch.arange(12.0).view(3, 4).t())
    twin = pickle.loads(pickle.dumps(call))
    assert twin == call and hash(twin) == hash(call) and python_in(call) is None


def test_an_index_that_must_not_wrap_raises():
    with pytest.raises(IndexError):
        determinism.index_put((1,), False, False).run([X, torch.ones(4, 2), -INDEX])


def test_numbers_that_python_takes_for_equal_make_different_calls():
    numbers = (1, 1.0, True, 0.0, -0.0, math.nan, float("nan"))
    assert len({LibraryCall("aten.mul.Scalar", (Slot(0), n)) for n in numbers}) == 6


def test_a_generator_is_no_data():
    call = LibraryCall("aten.rand.generator", ((2,),), (("generator", Held(torch.Generator())),))
    assert call.text([]) == "aten.rand.generator([2], generator=<Generator>)"
    assert python_in(call) == "it calls `aten.rand.generator` with a Generator"
