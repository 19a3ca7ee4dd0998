"""Pictures of one model, on matplotlib. Each function draws on `ax`, or on a new figure, and returns the axes."""

from typing import Any

import numpy as np
from torch import Tensor

from . import regression
from .classification import LinearClassifier
from .inference import Summary
from .inputs.alignment import align
from .inputs.arguments import to_design
from .inputs.containers import ArrayLike, to_tensor
from .model import DescentModel, LinearModel
from .rolling import RollingModel
from .runtime.extras import require
from .runtime.host import needs_float64
from .runtime.transforms import to_numpy
from .selection import LassoCVModel, RidgeCVModel

__all__ = ["descent", "fit", "intervals", "lasso_cv", "lasso_path", "ridge_cv", "rolling"]

# More points than this are drawn small and faint, and without a line for each residual.
MANY_POINTS = 1000
# A legend of more lines than this would hide them.
MANY_LINES = 12
_REFERENCE = dict(color="0.35", linestyle="--", linewidth=1)


@needs_float64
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


@needs_float64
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


def ridge_cv(model: RidgeCVModel, ridges: ArrayLike = None, *, target: int | None = None, ax: Any = None) -> Any:
    """The cross-validated MSE of each ridge, and the one chosen.

    `ridges` are the candidates, which only a model that was stored without them needs.
    """
    _check(model, isinstance(model, RidgeCVModel), "a model from ridge_cv")
    values = _numbers(model.ridges if ridges is None else to_tensor("ridges", ridges))
    if values.shape != model.cv_mse.shape[:1]:
        raise ValueError(f"ridges has shape {values.shape}; pass the {len(model.cv_mse)} that the model chose from")
    if np.isnan(values).any():
        raise ValueError("this model was stored without its candidates; pass them as ridges")
    return _validation_curve(model, "ridge", values, target, ax)


def lasso_cv(model: LassoCVModel, *, target: int | None = None, ax: Any = None) -> Any:
    """The cross-validated MSE of each lasso, and the one chosen."""
    _check(model, isinstance(model, LassoCVModel), "a model from lasso_cv")
    return _validation_curve(model, "lasso", _numbers(_of_target(model, model.lassos, target)), target, ax)


def lasso_path(model: LinearModel, lassos: ArrayLike, *, target: int | None = None, ax: Any = None) -> Any:
    """Each coefficient against the lasso. `model` is the batch from `fit(X[None], y[None], lasso=lassos)`."""
    values = _numbers(to_tensor("lassos", lassos))
    if values.ndim != 1:
        raise ValueError(f"lassos has shape {values.shape}; pass one value for each fit of the path")
    _check(model, isinstance(model, LinearModel), "the fits of a path", dims=1)
    if model.batch_shape != values.shape:
        raise ValueError(f"lassos has {len(values)} values; pass one for each of the {model.batch_shape[0]} fits")
    order = values.argsort()

    ax = _penalty_axis(_axes(ax), "lasso", values)
    ax.plot(values[order], _numbers(_of_target(model, model.coef, target))[order], label=_feature_names(model))
    return _coefficient_axis(ax)


def rolling(
    result: RollingModel | Summary, *, times: ArrayLike = None, level: float = 0.95, target: int | None = None,
    ax: Any = None,
) -> Any:  # fmt: skip
    """The coefficients of one series of windows. A summary from `summarize_rolling` adds their confidence bands.

    The horizontal axis has `times` (N,) if they are given, or else the index of `X`, or else counts the entries.
    """
    model: Any = result.model if isinstance(result, Summary) else result
    _check(model, isinstance(model, RollingModel), "the result of fit_rolling or summarize_rolling", dims=1)
    timeline, labels = model._timeline, model._axes.batch and model._axes.batch[-1].labels
    if timeline is not None and len(timeline.codes.unique()) > 1:
        raise ValueError("these windows are of several groups; pick one, as in result.loc[label]")
    order = np.arange(model.batch_shape[0]) if timeline is None else to_numpy(timeline.sorted.rows)
    if times is None and hasattr(labels, "take") and labels.take(order).is_monotonic_increasing:
        times = labels if labels.nlevels == 1 and labels.dtype.kind in "iufM" else None
    if times is not None and np.shape(times) != order.shape:
        raise ValueError(f"times has shape {tuple(np.shape(times))}; pass one for each of the {len(order)} entries")
    places = to_numpy(times) if isinstance(times, Tensor) else times
    x = np.arange(len(order)) if places is None else np.asarray(places)[order]

    ax = _axes(ax)
    lines = ax.plot(x, _numbers(_of_target(model, model.coef, target))[order], label=_feature_names(model))
    if isinstance(result, Summary):
        lower, upper = (_numbers(_of_target(model, end, target))[order] for end in result.conf_int(level).unbind(-1))
        for j, line in enumerate(lines, -len(lines)):  # the intercept comes before them
            ax.fill_between(x, lower[:, j], upper[:, j], color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set_xlabel("entry" if times is None else getattr(times, "name", None) or "time")
    return _coefficient_axis(ax)


def intervals(summary: Summary, *, level: float = 0.95, target: int | None = None, ax: Any = None) -> Any:
    """Each coefficient of one fit with its confidence interval. The intercept, which has other units, is left out."""
    if not isinstance(summary, Summary):
        raise TypeError(f"summary is a {type(summary).__name__}; pass the result of summarize")
    if (model := summary.model).batch_shape:
        raise ValueError(f"summary is a batch of shape {tuple(model.batch_shape)}; pick one, as in summary[0]")
    names = _feature_names(model)
    columns = summary.params, *summary.conf_int(level).unbind(-1)
    estimates, lower, upper = (_numbers(_of_target(model, c, target))[len(c) - len(names) :] for c in columns)

    ax, rows = _axes(ax), np.arange(len(names))
    ax.hlines(rows, lower, upper)
    ax.plot(estimates, rows, "o")
    ax.axvline(0, **_REFERENCE)
    ax.set(yticks=rows, yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    ax.set_xlabel(f"coefficient, with its {100 * level:g}% interval")
    return ax


def _validation_curve(model: Any, penalty: str, values: np.ndarray, target: int | None, ax: Any) -> Any:
    errors, order = _numbers(_of_target(model, model.cv_mse, target)), values.argsort()
    chosen = _of_target(model, getattr(model, penalty), target).item()

    ax = _penalty_axis(_axes(ax), penalty, values)
    ax.plot(values[order], errors[order], marker=".", label="held-out rows")
    ax.axvline(chosen, label=f"chosen: {chosen:.3g}", **_REFERENCE)
    ax.set_ylabel("cross-validated mean squared error")
    ax.legend()
    return ax


def _penalty_axis(ax: Any, name: str, values: np.ndarray) -> Any:
    if values.min() > 0:
        ax.set_xscale("log")
    elif values.max() > 0:  # a logarithmic axis has no place for 0
        ax.set_xscale("symlog", linthresh=values[values > 0].min())
    ax.set_xlabel(name)
    return ax


def _coefficient_axis(ax: Any) -> Any:
    if 0 < len(ax.lines) <= MANY_LINES:
        ax.legend(fontsize="small", ncols=1 + (len(ax.lines) - 1) // 4)
    ax.axhline(0, **_REFERENCE)
    ax.set_ylabel("coefficient")
    return ax


def _feature_names(model: LinearModel) -> list[str]:
    return list(map(str, model.feature_names or (f"x{j}" for j in range(model._centre.shape[-1]))))


def _check(model: Any, suits: bool, wanted: str, dims: int = 0) -> None:
    """`dims` is how many batch dimensions the plot draws."""
    if not suits:
        raise TypeError(f"model is a {type(model).__name__}; pass {wanted}")
    if len(model.batch_shape) > dims:
        raise ValueError(f"model is a batch of shape {tuple(model.batch_shape)}; pick one, as in model[0]")
    if len(model.batch_shape) < dims:
        raise ValueError(f"model is a single fit; pass {wanted}")


def _of_target(model: LinearModel, values: Tensor, target: int | None) -> Tensor:
    count = model._level.shape[-2]
    if target not in (range(count) if count > 1 else (0, None)):
        raise ValueError(f"target is {target!r}, but the model has {count}; pass a number from 0 to {count - 1}")
    return values[..., target or 0] if model._many_targets else values


def _axes(ax: Any) -> Any:
    return (
        require("matplotlib.pyplot", "plot", "torchlinreg.plot").subplots(layout="constrained")[1] if ax is None else ax
    )


def _numbers(tensor: Tensor) -> np.ndarray:
    return to_numpy(tensor.cpu().double())
