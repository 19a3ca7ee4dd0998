"""Train a network on targets that are known only up to a scale and a shift, and have holes.

Depth maps are like that. Here the network gets a noisy crop of a photograph, and its target is the
crop's clean brightness under a random gain and offset. A fit aligns each output before the loss.
"""

import torch
from sklearn.datasets import load_sample_image
from torch import nn

import torchlinreg as tlr

torch.manual_seed(0)
SIDE = 16


def crops(name):
    image = torch.tensor(load_sample_image(name)).permute(2, 0, 1) / 255
    tiles = image.unfold(1, SIDE, SIDE).unfold(2, SIDE, SIDE).flatten(1, 2).transpose(0, 1)
    return tiles[tiles.mean(1).std((1, 2)) > 0.08]  # those with some detail


def batch(tiles, size):
    clean = tiles[torch.randint(len(tiles), (size,))]
    target = clean.mean(1).flatten(1) * (0.5 + 2 * torch.rand(size, 1)) + 10 * torch.randn(size, 1)
    valid = torch.rand_like(target) > 0.3
    return clean + 0.1 * torch.randn_like(clean), target.where(valid, torch.nan), valid


def loss(images, target, valid):
    """The share of each target's variance that the aligned output leaves unexplained."""
    output = network(images).flatten(1)[..., None]
    aligned = tlr.fit(output, target, weights=valid)
    return 1 - aligned.r2(output, target, weights=valid).mean()


network = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 1, 3, padding=1))
optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
training, held_out = crops("china.jpg"), batch(crops("flower.jpg"), 128)
for step in range(151):
    if step % 50 == 0:
        with torch.no_grad():
            print(f"step {step:3}: held-out error {loss(*held_out):.3f}")
    optimizer.zero_grad()
    loss(*batch(training, 16)).backward()
    optimizer.step()
