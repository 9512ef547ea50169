"""Fake tensors, which have sizes and a device but no data."""

from torch._guards import detect_fake_mode as fake_mode_of
from torch._subclasses.fake_tensor import unset_fake_temporarily as outside_fake_mode

__all__ = ["fake_mode_of", "outside_fake_mode"]
