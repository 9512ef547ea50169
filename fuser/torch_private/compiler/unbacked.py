"""Runs an op on fake tensors, some of whose sizes have no value."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv


@contextmanager
def unknown_sizes() -> Iterator[Callable[[Hashable], torch.SymInt]]:
    """Tensors that are made inside are fake. It gives a function from any name to a size."""
    environment, sizes = ShapeEnv(), dict[Hashable, torch.SymInt]()

    def size(name: Hashable) -> torch.SymInt:
        if name not in sizes:
            with environment.ignore_fresh_unbacked_symbols():
                sizes[name] = environment.create_unbacked_symint()
            torch._check(sizes[name] >= 0)
        return sizes[name]

    # It would log each error with its traceback, and the caller words them itself.
    with patch.object(logging.getLogger(FakeTensorMode.__module__), "disabled", True):
        with FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True):
            yield size
