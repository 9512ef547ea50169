"""A fusion compiler for PyTorch programs with dynamic shapes, slices and paddings."""

from concretize.collector import collector_paused

with collector_paused():  # one pass over torch's objects takes half as long as these imports
    from concretize.errors import FuserError
    from fuser.definition.fusion import DataType, FusionDefinition
    from fuser.diagnostics.audience import watch
    from fuser.diagnostics.misses import RecompileError, no_recompiles
    from fuser.exporting.api import export, load
    from fuser.service.service import reset, stats
    from fuser.tracing import inlining as _inlining  # noqa: F401  (it completes `fd.ops`)
    from fuser.tracing.function import jit
    from fuser.warmup.ranges import Range, TensorSpec
    from fuser.warmup.warm_up import warm_up

__all__ = [
    "DataType",
    "FuserError",
    "FusionDefinition",
    "Range",
    "RecompileError",
    "TensorSpec",
    "export",
    "jit",
    "load",
    "no_recompiles",
    "reset",
    "stats",
    "warm_up",
    "watch",
]
