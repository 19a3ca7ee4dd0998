"""How much do some features know about the handwritten digits? A linear probe measures it.

Each set of features gets a multinomial fit for every ridge, in one call. Some images choose the ridge, and others
give the error that is reported.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import torchlinreg as tlr

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float().view(-1, 1, 8, 8) / 16
training, validation, test = torch.randperm(len(labels)).split([1000, 300, 497])
ridges = torch.tensor([0.01, 0.1, 1.0, 10.0])

encoders = {
    "row sums": nn.AdaptiveAvgPool2d((8, 1)),
    "pixels": nn.Identity(),
    "random convolutions": nn.Sequential(nn.Conv2d(1, 24, 3), nn.ReLU(), nn.MaxPool2d(2)),
}
for name, encoder in encoders.items():
    with torch.no_grad():
        features = encoder(images).flatten(1)
    probes = tlr.fit_multinomial(features[None, training], labels[None, training], ridge=ridges)
    best = probes.cross_entropy(features[None, validation], labels[None, validation]).argmin()
    error = probes[best].error(features[test], labels[test])
    print(f"{name:20} {features.shape[1]:3} features, ridge {ridges[best]:5.2f}: test error {error:.3f}")
