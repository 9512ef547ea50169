import pytest
import torch

import fuser
from fuser.tracing.function import Traces
from tests.fuser.backend.oracle import assert_matches


@pytest.fixture(autouse=True)
def _fresh_start():
    fuser.reset()
    torch.manual_seed(0)


@pytest.fixture
def traces(monkeypatch):
    """Counts the traces made so far."""
    made = []
    retrace = Traces._retrace

    def counted(self, *args):
        made.append(None)
        return retrace(self, *args)

    monkeypatch.setattr(Traces, "_retrace", counted)
    return made.__len__


@pytest.fixture
def like_eager():
    """Checks values, strides, aliasing and mutation. `make` gives a list of argument tuples."""

    def check(function, make):
        jitted = fuser.jit(function)
        for arguments in make():
            assert_matches(jitted, function, *arguments)

    return check
