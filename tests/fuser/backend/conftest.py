import pytest
import torch
from torch._dynamo.utils import counters

import fuser


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Dynamo must not hide a failure by giving up and running eager."""
    torch.compiler.reset()
    counters.clear()
    fuser.reset()
    torch.manual_seed(0)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


@pytest.fixture
def programs(monkeypatch):
    """Every program that the backend links during the test."""
    from fuser.backend.program import SplitGraph

    linked, link = [], SplitGraph.link
    monkeypatch.setattr(SplitGraph, "link", lambda self: linked.append(self) or link(self))
    return linked
