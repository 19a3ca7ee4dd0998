"""Fit 266,914 regressions at once: in each 7×7 patch of a photograph, blue from red and green.

Flat patches make this hard: about one in eleven has collinear or constant columns.
Usage: python examples/photograph.py [picture.png]
"""

import sys
import time

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_image

import torchlinreg as tlr

SIDE = 7
WRONG = 1 / 255  # a patch is wrong if a pixel is off by a whole 8-bit level

image = torch.tensor(load_sample_image("china.jpg")) / 255
patches = image.unfold(0, SIDE, 1).unfold(1, SIDE, 1).flatten(-2).mT  # (421, 634, 49, 3)
X, y = patches[..., :2].contiguous(), patches[..., 2].contiguous()
A, b = torch.cat([X, torch.ones_like(y)[..., None]], -1), y[..., None]  # torch needs a column of ones
truth = A.double() @ torch.linalg.lstsq(A.double(), b.double(), rcond=1e-7, driver="gelsd").solution


def report(name, solve, predict):
    try:
        solve()  # the first call of torchlinreg compiles or loads its kernels
    except torch.linalg.LinAlgError:
        print(f"{name:34}{'raises':>11}")
        return
    start = time.perf_counter()
    result = solve()
    elapsed = time.perf_counter() - start
    wrong = ~((predict(result) - truth).abs().amax((-2, -1)) < WRONG)
    print(f"{name:34}{elapsed * 1e3:8.0f} ms{wrong.sum():>14,}")


print(f"{y[..., 0].numel():,} regressions of {SIDE * SIDE}×2{'time':>18}{'wrong patches':>14}")
report("torchlinreg.fit", lambda: tlr.fit(X, y), lambda model: model.predict(X)[..., None])
for driver in None, "gels", "gelsd":
    name = f"torch.linalg.lstsq, {driver or 'default'}"
    report(name, lambda driver=driver: torch.linalg.lstsq(A, b, driver=driver).solution, A.matmul)
report("torch.linalg.solve(AᵀA, Aᵀy)", lambda: torch.linalg.solve(A.mT @ A, A.mT @ b), A.matmul)

model = tlr.fit(X, y)
print("patches of rank 0, 1 and 2:", model.rank.flatten().bincount().tolist())

figure, axes = plt.subplots(2, 2, figsize=(12, 7.4), layout="constrained")
panels = {
    "photograph": (image, {}),
    "rank of each patch": (model.rank, dict(cmap=plt.get_cmap("viridis", 3), vmin=-0.5, vmax=2.5)),
    "slope of blue on green": (model.coef[..., 1], dict(cmap="RdBu_r", vmin=-3, vmax=3)),
    "root mean squared error": (model.mse(X, y).sqrt(), dict(cmap="magma", vmax=0.03)),
}
for panel, (title, (picture, style)) in zip(axes.flat, panels.items(), strict=True):
    shown = panel.imshow(picture.numpy(), **style)
    panel.set_title(title)
    panel.set_axis_off()
    if style:
        figure.colorbar(shown, shrink=0.8, ticks=[0, 1, 2] if "rank" in title else None)
path = sys.argv[1] if len(sys.argv) > 1 else "photo_fits.png"
figure.savefig(path, dpi=100)
print("saved", path)
