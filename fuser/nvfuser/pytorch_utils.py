"""The part of nvFuser's module of this name that scripts import."""

import torch

from fuser.nvfuser.values import NUMBER_TYPES


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> torch.dtype:
    """The members of `DataType` are torch's own dtypes, so only Python's types change."""
    return dtype if isinstance(dtype, torch.dtype) else NUMBER_TYPES[dtype]
