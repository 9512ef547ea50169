"""Writes docs/ops.md from the table of lowerings and the backend's decompositions."""

import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from fuser.aten import LOWERINGS
from fuser.aten.decompositions import decompositions
from fuser.aten.matrices import is_library_call
from fuser.backend.strided import STRIDED

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
TORCH = "torch " + ".".join(torch.__version__.split(".")[:2])

TEXT = """\
# ATen ops: what is fused

`python scripts/list_ops.py` writes this page from the op table, here for {torch}. Composite ops
such as `linear`, `cross_entropy` and `reshape` reach fuser as the ops below, and in-place ops as
their functional forms.

Kernels compute in bool, uint8, the signed integers, float16, bfloat16, float32 and float64. Any op
on another type, or on a sparse tensor, is left to ATen. But on complex64 and complex128, `add`,
`sub`, `mul`, `neg`, `conj_physical`, `abs`, `angle`, `complex` and `polar` fuse as pairs of reals.
With `fuse_random=True`, [the usual random ops](training.md#random-numbers-in-kernels) fuse too.

## Fused

Both `torch.compile` and `fuser.jit` lower these.

{lowered}

Indexing with a bool mask gives [a size from data](sizes-from-data.md). A mask of rank 0 is left to
ATen, and so is assigning a tensor through a mask, unless the fusion has read from data before.

Pooling, padding, `unfold` and interpolation are [index maps](windows.md), which lists the few
settings that stay with ATen.

Under `torch.compile` these fuse too, except that a view of an input, or one that the caller sees,
stays a view made by ATen:

{strided}

## Fused through PyTorch's decompositions

{decomposed}

## Library calls

These run ATen's kernels on views of their operands, and are not counted as fallbacks. Products
and attention do so only where they are [not generated](matmul.md#kernel-or-library).

{library}

## Left to ATen

Any other op runs through ATen and is counted in `fuser.stats().fallback_ops`. Of core ATen:

{left}
"""


def names(ops: Iterable[Any]) -> set[str]:
    return {op.overloadpacket.__name__ for op in ops if op.namespace == "aten"}


def paragraph(listed: Iterable[str]) -> str:
    ordered = sorted(listed, key=lambda name: (name.lstrip("_"), name))
    return textwrap.fill(", ".join(f"`{name}`" for name in ordered), 100)


def page() -> str:
    registered = (
        name.partition("::")[2]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    )
    ops = [
        getattr(getattr(torch.ops.aten, packet), overload or "default")
        for packet, _, overload in (name.partition(".") for name in registered)
    ]
    functional = [op for op in ops if not op._schema.is_mutable]
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    reachable = [op for op in functional if not op.has_kernel_for_dispatch_key(composite)]
    library = names(op for op in reachable if is_library_call(op))
    lowered, strided = names(LOWERINGS) - library, names(STRIDED)
    decomposed = names(op for op in reachable if op in decompositions()) - lowered
    core = names(op for op in reachable if torch.Tag.core in op.tags)
    left = {
        name
        for name in core - lowered - strided - decomposed - library
        if not name.startswith("sym_")
    }
    lists = {
        "lowered": lowered,
        "decomposed": decomposed,
        "library": library,
        "left": left,
        "strided": strided,
    }
    return TEXT.format(torch=TORCH, **{key: paragraph(listed) for key, listed in lists.items()})


if __name__ == "__main__":
    PAGE.write_text(page())
