"""Pictures of one model, on matplotlib. Each function draws on `ax`, or on a new figure, and returns the axes."""

from typing import Any

import numpy as np
from torch import Tensor

from . import regression
from .classification import LinearClassifier
from .inputs.alignment import align
from .inputs.arguments import to_design
from .inputs.containers import ArrayLike, to_tensor
from .model import DescentModel, LinearModel
from .runtime.extras import require
from .runtime.transforms import to_numpy

__all__ = ["descent", "fit", "ridge_cv"]

# More points than this are drawn small and faint, and without a line for each residual.
MANY_POINTS = 1000
_REFERENCE = dict(color="0.35", linestyle="--", linewidth=1)


def fit(model: LinearModel, X: ArrayLike, y: ArrayLike, *, target: int | None = None, ax: Any = None) -> Any:
    """The data (N, D) and (N,), the fit, and each residual as a line between the two.

    One feature is drawn along the horizontal axis. With more, that axis has the predictions.
    Rows that hold NaN are left out. `target` picks one of K.
    """
    _check(model, isinstance(model, LinearModel) and not isinstance(model, LinearClassifier), "a regression")
    X, y = model._aligned(X=X, y=y)
    design = to_design(X, model.coef.device)
    if design.ndim != 2:
        raise ValueError(f"X has shape {tuple(design.shape)}; pass the rows of one problem, as in X[0]")
    if (residuals := model.residuals(X, y)).ndim != model.coef.ndim:
        raise ValueError(f"y has shape {tuple(residuals.shape)}; pass the rows of one problem, as in y[0]")
    observed, fitted = (_numbers(_of_target(model, t, target)) for t in (to_tensor("y", y), model.predict(X)))
    single = design.shape[1] == 1
    x = _numbers(design[:, 0]) if single else fitted
    shown = np.flatnonzero(np.isfinite(fitted) & np.isfinite(observed))
    x, observed, fitted = (values[shown[x[shown].argsort()]] for values in (x, observed, fitted))

    ax, few = _axes(ax), len(x) <= MANY_POINTS
    ax.scatter(x, observed, s=14 if few else 3, alpha=1 if few else 0.3, linewidths=0, zorder=2, label="data")
    ax.plot(x, fitted, color="C1", zorder=3, label="fit")
    if few:
        ax.vlines(x, fitted, observed, color="0.7", linewidth=0.6, zorder=1, label="residuals")
    names = model.target_names or align(X=X, y=y).axes.target.labels
    name = names[target or 0] if names else getattr(y, "name", None) or "y"
    ax.set(xlabel=(model.feature_names or "x")[0] if single else f"predicted {name}", ylabel=name)
    ax.legend()
    return ax


def descent(model: DescentModel, X: ArrayLike, y: ArrayLike, *, ax: Any = None, **options: Any) -> Any:
    """Gradient descent's MSE at each step, against that of the closed form.

    `X`, `y` and the `options` (`intercept`, `weights`, `ridge`, `nan_policy`) are those of the fit.
    """
    _check(model, isinstance(model, DescentModel), 'a model from solver="gd"')
    X, y, options["weights"] = model._aligned(X=X, y=y, weights=options.get("weights"))
    closed = regression.fit(X, y, **options)
    if closed.intercept.shape != model.intercept.shape:
        raise ValueError("X and y hold other problems or targets than the model; index them as you did the model")
    scoring = {name: options[name] for name in ("weights", "nan_policy") if name in options}
    losses, least = _numbers(model.losses), closed.mse(X, y, **scoring).nanmean().item()

    ax = _axes(ax)
    ax.plot(losses, marker="." if len(losses) <= 50 else "", label="gradient descent")
    ax.axhline(least, label="closed form", **_REFERENCE)
    wide = min(least, losses.min()) > 0 and losses.max() > 10 * least
    ax.set(xlabel="step", ylabel="mean squared error", yscale="log" if wide else "linear")
    ax.locator_params("x", integer=True)
    ax.legend()
    return ax


def ridge_cv(model: Any, ridges: ArrayLike, *, target: int | None = None, ax: Any = None) -> Any:
    """The cross-validated MSE of each of the `ridges` given to `torchlinreg.ridge_cv`, and the one chosen."""
    _check(model, isinstance(model, LinearModel) and hasattr(model, "cv_mse"), "a model from ridge_cv")
    values, errors = _numbers(to_tensor("ridges", ridges)), _numbers(_of_target(model, model.cv_mse, target))
    if values.shape != errors.shape:
        raise ValueError(f"ridges has shape {values.shape}; pass the {len(errors)} that the model chose from")
    chosen, order = _of_target(model, model.ridge, target).item(), values.argsort()

    ax = _axes(ax)
    if values.min() > 0:
        ax.set_xscale("log")
    elif values.max() > 0:  # a logarithmic axis has no place for 0
        ax.set_xscale("symlog", linthresh=values[values > 0].min())
    ax.plot(values[order], errors[order], marker=".", label="held-out rows")
    ax.axvline(chosen, label=f"chosen: {chosen:.3g}", **_REFERENCE)
    ax.set(xlabel="ridge", ylabel="cross-validated mean squared error")
    ax.legend()
    return ax


def _check(model: Any, suits: bool, wanted: str) -> None:
    if not suits:
        raise TypeError(f"model is a {type(model).__name__}; pass {wanted}")
    if model.batch_shape:
        raise ValueError(f"model is a batch of shape {tuple(model.batch_shape)}; pick one, as in model[0]")


def _of_target(model: LinearModel, values: Tensor, target: int | None) -> Tensor:
    count = model.intercept.numel()
    if target not in (range(count) if count > 1 else (0, None)):
        raise ValueError(f"target is {target!r}, but the model has {count}; pass a number from 0 to {count - 1}")
    return values[..., target or 0] if model.intercept.ndim else values


def _axes(ax: Any) -> Any:
    return (
        require("matplotlib.pyplot", "plot", "torchlinreg.plot").subplots(layout="constrained")[1] if ax is None else ax
    )


def _numbers(tensor: Tensor) -> np.ndarray:
    return to_numpy(tensor.double())
