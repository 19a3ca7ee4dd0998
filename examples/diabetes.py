"""Fit the unscaled diabetes data by every solver. None of them needs the columns standardised."""

from sklearn.datasets import load_diabetes

import torchlinreg as tlr

X, y = load_diabetes(return_X_y=True, scaled=False)
default = tlr.fit(X, y)
print(default)

for solver in "auto", "cholesky", "lstsq", "pinv", "gd":
    model = tlr.fit(X, y, solver=solver)
    gap = (model.coef - default.coef).abs().max()
    steps = f", {len(model.losses) - 1} steps" if solver == "gd" else ""
    print(f"{solver:9} MSE {model.mse(X, y):.6f}, R² {model.r2(X, y):.6f}, coef within {gap:.0e} of auto{steps}")
