"""Unmix overlaid handwriting by non-negative least squares.

Each picture is the sum of two handwritten digits. It is explained as a mixture of 300 other digits, and the
two classes that get the most weight are the guess. No template can be subtracted, and that alone makes the mixture
sparse. The data is from Alpaydin and Kaynak's "Optical Recognition of Handwritten Digits", as scikit-learn ships it.
"""

import torch
from sklearn.datasets import load_digits

import torchlinreg as tlr

images, digits = map(torch.as_tensor, load_digits(return_X_y=True))
templates, classes = images[:300].T, torch.nn.functional.one_hot(digits[:300]).double()  # (64, 300) and (300, 10)

pairs = torch.randint(300, len(images), (600, 2), generator=torch.Generator().manual_seed(0))
pairs = pairs[digits[pairs].diff()[:, 0] != 0]
overlays, truth = images[pairs].sum(1), digits[pairs].sort().values

for name, bounds in ("unbounded", None), ("non-negative", (0, None)):
    amounts = tlr.fit(templates[None], overlays, intercept=False, bounds=bounds).coef  # one fit for each picture
    guess = (amounts @ classes).topk(2).indices.sort().values
    right, used = (guess == truth).all(1).double().mean(), (amounts != 0).sum(1).double().mean()
    print(f"{name:12}: both digits right in {right:.0%} of {len(overlays)} pictures, with {used:.0f} templates each")
