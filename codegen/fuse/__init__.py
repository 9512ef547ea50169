"""From a concrete graph to launches of kernels.

Segmenting decides which values are stored (`storing`, `memory`) and which of them share a kernel
(`space`, `grouping`). Lowering turns each such segment into the kernel IR by composing index maps
(`lower` and the rest). They share a folder because a stage may join a segment only if lowering it
there finds no conflict.
"""
