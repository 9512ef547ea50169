"""Two ranks on gloo over loopback. For DistributedDataParallel, each runs this file."""

import copy
import os
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fuser


class Model(nn.Module):
    """Under DistributedDataParallel, Dynamo skips a `forward` that is torch's own."""

    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(50, 512), nn.LayerNorm(512)
        self.up, self.down = nn.Linear(512, 600), nn.Linear(600, 500)

    def forward(self, tokens):
        return self.down(nn.functional.gelu(self.up(self.norm(self.words(tokens)))))


def train(rank, rendezvous):
    timeout = timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, world_size=2, rank=rank)
    torch.manual_seed(0)
    model = Model()
    eager = DistributedDataParallel(copy.deepcopy(model))
    # Small buckets make Dynamo cut the graph, so that communication overlaps the backward pass.
    parallel = DistributedDataParallel(model, bucket_cap_mb=1)
    compiled = torch.compile(parallel, backend="fuser")
    torch.manual_seed(rank)
    for step in range(2):
        tokens = torch.randint(50, (2, 5 + 4 * rank + step))
        for candidate in (eager, compiled):
            candidate.zero_grad()
            candidate(tokens).logsumexp(-1).mean().backward()
        assert_close([p.grad for p in compiled.parameters()], [p.grad for p in eager.parameters()])
    with torch.no_grad():
        assert_close(compiled(tokens), eager(tokens))
    assert fuser.stats().concretizations >= 4  # both passes of two pieces
    assert not fuser.stats().fallback_ops
    dist.destroy_process_group()


def on_loopback():
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}


def test_the_example_of_fsdp2_and_dtensor_gets_eagers_gradients_from_kernels():
    example = Path(fuser.__file__).parents[1] / "examples" / "distributed" / "sharded.py"
    command = [sys.executable, example]
    done = subprocess.run(command, env=on_loopback(), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(
        r"with_fsdp2: [1-9]\d* new .*\nwith_dtensor: [1-9]\d* new .*\n", done.stdout
    )
    assert "Traceback" not in done.stderr


def test_ranks_with_different_lengths_get_eagers_gradients(tmp_path):
    environment = on_loopback()
    command = [sys.executable, __file__, str(tmp_path / "rendezvous")]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    train(int(sys.argv[2]), sys.argv[1])
