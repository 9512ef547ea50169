"""Every pointwise op and reduction, in every type, compiles for every target."""

from functools import partial

import pytest
import torch

import fuser
from concretize.graph.pointwise import OF_TORCH

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]
TARGETS = ["cuda:sm_80", "cuda:sm_90", "hip:gfx942"]
REDUCTIONS = ["sum", "prod", "amax", "amin", "any", "all", "argmax", "cumsum"]
SPELLINGS = {
    "where": lambda ops, x, y: ops.where(x != y, x, y),
    "trunc_div": lambda ops, x, y: ops.div(x, y, rounding_mode="trunc"),
    "gelu_tanh": lambda ops, x: ops.gelu(x, approximate="tanh"),
}


def everything(dtype):
    kind = "b" if dtype is torch.bool else "f" if dtype.is_floating_point else "i"
    with fuser.FusionDefinition() as fd:
        x, y = (fd.define_tensor([-1, -1], dtype=dtype) for _ in range(2))
        for row in OF_TORCH.values():
            # Other types reach a float function as float32, which has a fusion of its own.
            promoted = kind != "f" and row.promotion.name == "TO_FLOAT"
            # So do the half types, but for the rounding after each op.
            widened = dtype.itemsize == 2 and kind == "f" and row.cost > 3
            if kind in row.accepts and not promoted and not widened:
                spell = SPELLINGS.get(row.name)
                method = partial(spell, fd.ops) if spell else getattr(fd.ops, row.name)
                fd.add_output(method(*[x, y][: row.arity]))
        for other in DTYPES:
            fd.add_output(fd.ops.cast(x, other))
    return fd


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_pointwise_ops_and_casts_compile(dtype):
    x = torch.ones(2, 5, dtype=dtype)[:, :3]  # Short rows, whose kernels compile fastest.
    fd = everything(dtype)
    for target in TARGETS:
        kernels = fd.compile([x, x.clone()], target=target)
        assert kernels and all(kernel.binary.startswith(b"\x7fELF") for kernel in kernels)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reductions_and_scatters_compile(kernels_of, dtype):
    @fuser.jit
    def reduce(x, index):
        numbers = x.to(torch.uint8) if dtype is torch.bool else x
        results = [getattr(numbers if "arg" in name else x, name)(1) for name in REDUCTIONS]
        return *results, x.index_put((index,), x, accumulate=True)

    arguments = torch.ones(3, 5, dtype=dtype), torch.zeros(3, dtype=torch.int64)
    for target in TARGETS:
        assert all(kernel.binary for kernel in kernels_of(reduce, *arguments, target=target))
