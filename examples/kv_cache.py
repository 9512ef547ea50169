"""A key is normalized and written into a cache in one kernel, at any position."""

import torch

import fuser


@fuser.jit
def append(cache, key, position):
    key = key * torch.rsqrt(key.square().mean(-1, keepdim=True) + 1e-6)
    cache[:, position : position + key.shape[1]] = key


cache, expected = torch.zeros(8, 4096, 64), torch.zeros(8, 4096, 64)
with fuser.watch() as report:
    for position in range(100):
        key = torch.randn(8, 1, 64)
        append(cache, key, position)
        append.__wrapped__(expected, key, position)

torch.testing.assert_close(cache, expected)
print(report)
