"""One definition serves every shape and every pair of bounds."""

import torch

import fuser

with fuser.FusionDefinition() as fd:
    x = fd.define_tensor([-1, -1], name="x")
    start = fd.define_scalar(dtype=torch.int64, name="start")
    fd.add_output(fd.ops.softmax(x[:, start:] * 0.125, -1))

for length in range(2, 200):
    scores = torch.randn(8, length)
    (result,) = fd.execute([scores, -32])
    torch.testing.assert_close(result, (scores[:, -32:] * 0.125).softmax(-1))

print(fd.concretize([scores, -32]))
print(fuser.stats())
