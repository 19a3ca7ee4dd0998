"""Fit 266,914 regressions at once: in each 7×7 patch of a photograph, blue from red and green.

Flat patches make this hard: about one in eleven has collinear or constant columns.
"""

import argparse
import time

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_image

import torchlinreg as tlr

SIDE = 7
WRONG = 1 / 255  # a patch is wrong if a pixel is off by a whole 8-bit level

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture", nargs="?", default="photo_fits.png", help="where to save the maps of the fits")
parser.add_argument("--device", default="cpu", type=torch.device, help="for example cuda")
parser.add_argument("--crop", type=int, metavar="PIXELS", help="take only a square from the top right corner")
options = parser.parse_args()

image = torch.tensor(load_sample_image("china.jpg")) / 255
image = image[: options.crop, -options.crop :] if options.crop else image
patches = image.unfold(0, SIDE, 1).unfold(1, SIDE, 1).flatten(-2).mT  # (421, 634, 49, 3)
X, y = patches[..., :2].contiguous(), patches[..., 2].contiguous()
A, b = torch.cat([X, torch.ones_like(y)[..., None]], -1), y[..., None]  # torch needs a column of ones
truth = A.double() @ torch.linalg.lstsq(A.double(), b.double(), rcond=1e-7, driver="gelsd").solution
X, y, A, b, truth = (tensor.to(options.device) for tensor in (X, y, A, b, truth))


def now():
    if options.device.type == "cuda":
        torch.cuda.synchronize(options.device)
    return time.perf_counter()


def report(name, solve, predict):
    try:
        solve()  # the first call of torchlinreg compiles or loads its kernels
    except torch.linalg.LinAlgError:
        print(f"{name:34}{'raises':>11}")
        return
    start = now()
    result = solve()
    elapsed = now() - start
    wrong = ~((predict(result) - truth).abs().amax((-2, -1)) < WRONG)
    print(f"{name:34}{elapsed * 1e3:8.1f} ms{wrong.sum().item():>14,}")


print(f"{y[..., 0].numel():,} regressions of {SIDE * SIDE}×2{'time':>18}{'wrong patches':>14}")
report("torchlinreg.fit", lambda: tlr.fit(X, y), lambda model: model.predict(X)[..., None])
for driver in (None, "gels", "gelsd") if X.is_cpu else (None,):  # on CUDA there is only gels
    name = f"torch.linalg.lstsq, {driver or 'default'}"
    report(name, lambda driver=driver: torch.linalg.lstsq(A, b, driver=driver).solution, A.matmul)
report("torch.linalg.solve(AᵀA, Aᵀy)", lambda: torch.linalg.solve(A.mT @ A, A.mT @ b), A.matmul)

model = tlr.fit(X, y)
print("patches of rank 0, 1 and 2:", model.rank.flatten().bincount(minlength=3).tolist())
if not X.is_cpu:
    on_cpu = tlr.fit(X.cpu(), y.cpu())
    gap = (model.predict(X).cpu() - on_cpu.predict(X.cpu())).abs().max()
    print(f"against the CPU: {(model.rank.cpu() != on_cpu.rank).sum()} other ranks, predictions within {gap:.0e}")

figure, axes = plt.subplots(2, 2, figsize=(12, 7.4), layout="constrained")
panels = {
    "photograph": (image, {}),
    "rank of each patch": (model.rank, dict(cmap=plt.get_cmap("viridis", 3), vmin=-0.5, vmax=2.5)),
    "slope of blue on green": (model.coef[..., 1], dict(cmap="RdBu_r", vmin=-3, vmax=3)),
    "root mean squared error": (model.mse(X, y).sqrt(), dict(cmap="magma", vmax=0.03)),
}
for panel, (title, (picture, style)) in zip(axes.flat, panels.items(), strict=True):
    shown = panel.imshow(picture.cpu().numpy(), **style)
    panel.set_title(title)
    panel.set_axis_off()
    if style:
        figure.colorbar(shown, shrink=0.8, ticks=[0, 1, 2] if "rank" in title else None)
figure.savefig(options.picture, dpi=100)
print("saved", options.picture)
