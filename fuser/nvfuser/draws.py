"""nvFuser's random ops. Kernels draw the numbers, as under `fuse_random=True`."""

from collections.abc import Sequence

import torch

from concretize.graph.ir import CPU, FLOATS
from fuser.aten import library
from fuser.aten.draws import noise
from fuser.builder.values import Tensor
from fuser.definition.ops import inline
from fuser.nvfuser.base import BaseOps, op
from fuser.nvfuser.promotion import widened
from fuser.nvfuser.values import Extent, Operand, TensorView

_SPREAD = 0x2545F4914F6CDD1D
"""Odd and large, so that small seeds and offsets never give one key."""


class RandomOps(BaseOps):
    def _key(self, seed: Operand | None, offset: Operand | None) -> Tensor:
        """Without a seed it comes from the CPU's generator, and travels as a kernel's argument."""
        if (seed is None) != (offset is None):
            raise self.refuse("`rng_seed` and `rng_offset` must be given together")
        if seed is not None and offset is not None:
            return self.as_tensor(seed, torch.int64) + self.as_tensor(offset, torch.int64) * _SPREAD
        bounds = [-(2**63), 2**63 - 1, []]
        draw = library.invocation(torch.ops.aten.randint.low, bounds, {"device": CPU}, pure=False)
        expected = library.ExpectedTensor(torch.int64, [], (), CPU)
        drawn = library.add_result(
            self.recorder, library.add_call(self.recorder, draw), 0, expected
        )
        with self.recorder.on(None):
            return self.recorder.tensor("transfer", [drawn], False)

    def _noise(self, name: str, shape: Sequence[Extent], key: Tensor, dtype: torch.dtype) -> Tensor:
        if self.checked_type(dtype) not in FLOATS:
            raise self.refuse(f"{name}: `dtype` must be a floating-point type, but is {dtype}")
        sizes = self.extents(shape, "shape")
        drawn: Tensor = inline(self.core, name, noise, key, sizes, dtype, name == "normal")
        return drawn

    @op
    def uniform(
        self,
        minval: Operand,
        maxval: Operand,
        shape: Sequence[Extent],
        *,
        rng_seed: Operand | None = None,
        rng_offset: Operand | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> TensorView:
        unit = self._noise("uniform", shape, self._key(rng_seed, rng_offset), dtype)
        low, high = (self.as_tensor(x, widened(dtype)) for x in (minval, maxval))
        value, low, high = (self.retyped(x, dtype) for x in (unit * (high - low) + low, low, high))
        return self.as_value(self.core.where(value == high, low, value))

    @op
    def normal(
        self,
        mean: Operand,
        std: Operand,
        shape: Sequence[Extent],
        *,
        rng_seed: Operand | None = None,
        rng_offset: Operand | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> TensorView:
        unit = self._noise("normal", shape, self._key(rng_seed, rng_offset), dtype)
        centre, scale = (self.as_tensor(x, widened(dtype)) for x in (mean, std))
        return self.as_value(self.retyped(unit * scale + centre, dtype))
