"""Training through torch.compile, with a new batch size on each step."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 1))
compiled = torch.compile(model, backend="fuser", dynamic=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

for step in range(100):
    x = torch.randn(20 + step, 16)
    loss = (compiled(x) - x[:, :1]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 33 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
