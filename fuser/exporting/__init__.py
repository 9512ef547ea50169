"""Exported programs. See docs/export.md.

api          `export` and `load`
freezing     from a `jit` function or a definition to a `Frozen`, which is plain data
program      what `load` gives
building     the plans and kernels that the ranges reach, for one target
files        a `Frozen` and its builds, to and from an archive
"""
