"""A fusion compiler for PyTorch programs with dynamic shapes, slices and paddings."""

from concretize.errors import FuserError
from fuser.definition.fusion import DataType, FusionDefinition
from fuser.service.service import reset, stats
from fuser.tracing.function import jit

__all__ = ["DataType", "FuserError", "FusionDefinition", "jit", "reset", "stats"]
