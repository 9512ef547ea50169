"""A fusion compiler for PyTorch programs with dynamic shapes, slices and paddings."""

from concretize.errors import FuserError
from fuser.definition.fusion import DataType, FusionDefinition
from fuser.service.service import reset, stats

__all__ = ["DataType", "FuserError", "FusionDefinition", "reset", "stats"]
