"""Learn features for few-shot classification, through a ridge regression fitted to each episode.

An episode has one labelled image of each digit. The head is fitted to those ten, and is scored on
other images. The gradient reaches the features, and the ridge itself, through the fit.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import torchlinreg as tlr

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
by_digit = torch.stack([images[labels == digit][:170] for digit in range(10)], 1).float() / 16  # (170, 10, 64)
training, held_out = by_digit.split([120, 50])


def episodes(pool, count, queries=4):
    """(count, 1 + queries, 10, 64): the first image of each digit is the labelled one."""
    return pool[torch.randint(len(pool), (count, 1 + queries, 10)), torch.arange(10)]


def scores(episode):
    embedded = features(episode)
    head = tlr.fit(embedded[:, 0], torch.eye(10)[None], ridge=log_ridge.exp())
    return head.predict(embedded[:, 1:].flatten(1, 2)).flatten(0, 1)


features, log_ridge = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)), nn.Parameter(torch.tensor(0.0))
optimizer, test = torch.optim.Adam([*features.parameters(), log_ridge], lr=0.005), episodes(held_out, 100)
for step in range(201):
    if step % 50 == 0:
        with torch.no_grad():
            wrong = scores(test).argmax(1) != torch.arange(10).repeat(400)
        print(f"step {step:3}: held-out error {wrong.float().mean():.3f}")
    optimizer.zero_grad()
    nn.functional.cross_entropy(5 * scores(episodes(training, 8)), torch.arange(10).repeat(32)).backward()
    optimizer.step()
