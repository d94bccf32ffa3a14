"""Train LoRA adapters on a network whose weights are frozen in FP8."""

import torch
from torch import nn

from terrazzo.integrations.torch import QuantizedLinear


class LoRA(nn.Module):
    def __init__(self, base, rank=8):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


torch.manual_seed(0)
original = nn.Sequential(nn.Linear(256, 512, bias=False), nn.SiLU(), nn.Linear(512, 256, bias=False))
first, second = (QuantizedLinear.from_float(original[n], "fp8-block128") for n in (0, 2))
# The adapter is on the first layer, so its gradient has to pass through the second's FP8 weights.
model = nn.Sequential(LoRA(first), nn.SiLU(), second)

# The task: to follow the original network, after a change of rank 4 to its first layer.
original.requires_grad_(False)
original[0].weight += torch.randn(512, 4) @ torch.randn(4, 256) / 50

optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
for _ in range(100):
    x = torch.randn(64, 256)
    loss = nn.functional.mse_loss(model(x), original(x))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

trained = sum(each.numel() for each in model.parameters())
print(f"{trained} parameters trained, beside {first.weight.nbytes + second.weight.nbytes} frozen bytes")
print(f"Loss: {losses[0]:.5f} at first, {losses[-1]:.5f} after {len(losses)} steps")
assert losses[-1] < losses[0] / 20
