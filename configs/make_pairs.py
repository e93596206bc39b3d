"""Write pairs.pt beside this file: 3,000 pairs of x = theta + noise of sd 0.1."""

from pathlib import Path

import torch

torch.manual_seed(0)
theta = 4 * torch.rand(3000, 3) - 2
x = theta + 0.1 * torch.randn_like(theta)
torch.save({"theta": theta, "x": x}, Path(__file__).with_name("pairs.pt"))
