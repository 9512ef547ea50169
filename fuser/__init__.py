"""A fusion compiler for PyTorch programs with dynamic shapes, slices and paddings."""
