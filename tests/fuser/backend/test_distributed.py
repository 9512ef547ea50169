"""DistributedDataParallel, with two ranks on gloo over loopback. Each rank runs this file."""

import copy
import os
import subprocess
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fuser


def train(rank, rendezvous):
    timeout = timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, world_size=2, rank=rank)
    torch.manual_seed(0)
    layers = [
        nn.Embedding(50, 16),
        nn.LayerNorm(16),
        nn.Linear(16, 24),
        nn.GELU(),
        nn.Linear(24, 50),
    ]
    model = nn.Sequential(*layers)
    eager = DistributedDataParallel(copy.deepcopy(model))
    # Small buckets make Dynamo cut the graph, so that communication overlaps the backward pass.
    parallel = DistributedDataParallel(model, bucket_cap_mb=0.004)
    compiled = torch.compile(parallel, backend="fuser")
    torch.manual_seed(rank)
    for step in range(3):
        tokens = torch.randint(50, (2, 5 + 4 * rank + step))
        for candidate in (eager, compiled):
            candidate.zero_grad()
            candidate(tokens).logsumexp(-1).mean().backward()
        assert_close([p.grad for p in compiled.parameters()], [p.grad for p in eager.parameters()])
    assert fuser.stats().concretizations
    assert not fuser.stats().fallback_ops
    dist.destroy_process_group()


def test_ranks_with_different_lengths_get_eagers_gradients(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, str(tmp_path / "rendezvous")]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    train(int(sys.argv[2]), sys.argv[1])
