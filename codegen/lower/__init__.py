"""Lowering: from a segment of the graph to the kernel IR, by composing index maps."""
