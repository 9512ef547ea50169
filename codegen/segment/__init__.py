"""Segmentation: which values are stored, and which stores share a kernel."""
