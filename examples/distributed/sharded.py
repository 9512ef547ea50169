"""FSDP2 and tensor parallelism with DTensor, on two CPU ranks that this script starts.

Each rank checks its gradients against an eager model that is not sharded.
"""

import copy
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fuser

RANKS = 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def with_fsdp2(model, mesh):
    """The weights are gathered between the blocks, so each block is compiled on its own."""
    for block in model:
        block.compile(backend="fuser", dynamic=True)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def with_dtensor(model, mesh):
    """The collectives are part of the compiled graph."""
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return torch.compile(model, backend="fuser")


def run(rank, store):
    dist.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    for shard in (with_fsdp2, with_dtensor):
        torch.manual_seed(0)
        torch.compiler.reset()
        whole, batch = nn.Sequential(Block(), Block()), torch.randn(12, 16)
        model, kernels = shard(copy.deepcopy(whole), mesh), fuser.stats().kernels_compiled
        # With FSDP2 each rank takes a share of the batch. With DTensor each takes all of it.
        model(batch.chunk(RANKS)[rank] if shard is with_fsdp2 else batch).square().mean().backward()

        whole(batch).square().mean().backward()
        for ours, eager in zip(model.parameters(), whole.parameters(), strict=True):
            gradient = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
            torch.testing.assert_close(gradient, eager.grad)
        if rank == 0:
            print(f"{shard.__name__}: {fuser.stats().kernels_compiled - kernels} new kernels")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, ((Path(folder) / "store").as_uri(),), RANKS)
