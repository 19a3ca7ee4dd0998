"""A contrast as the caller holds it becomes a factor for each parameter, and several become independent ones."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..inputs.alignment import match_values
from ..inputs.axes import Axes, Axis, Names, are_placeholders, keys
from ..inputs.columns import remainders
from ..inputs.containers import ArrayLike, to_tensor
from ..inputs.tables import axes_of, holds_containers
from ..problem.tolerances import EPS64

# Elimination has cancelled a factor if it is below so many eps of the terms that it was made of.
CANCELLED_EPS = 4


class Restrictions(NamedTuple):
    """M independent equations `rows @ params = values` on the host, of which only the first may hold the intercept."""

    rows: Tensor  # (M, P)
    values: Tensor  # (M,)
    low_digits: Tensor  # (M, P), like the next what float64 has rounded off large integers
    low_values: Tensor  # (M,)
    pivots: Tensor  # if the first holds the intercept: for each of the others, a column where of those only it has a 1


def to_contrast(name: str, contrast: ArrayLike, names: Names, intercept: bool) -> Tensor:
    """(P,) or (M, P), for the parameters of these names."""
    factors = _matched(name, contrast, names)
    if factors.ndim not in (1, 2) or factors.shape[-1] != len(names):
        raise ValueError(
            f"{name} has shape {tuple(factors.shape)}; pass ({len(names)},) or (M, {len(names)}), "
            f"with a factor for each parameter{', the intercept first' * intercept}"
        )
    return _checked(name, factors)


def in_two_parts(numbers: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest float64, and what that lacks of a large integer."""
    nearest = numbers.double()
    return nearest, remainders(numbers) if numbers.dtype in (torch.int64, torch.uint64) else torch.zeros_like(nearest)


def to_restrictions(contrasts: ArrayLike, value: ArrayLike, names: Names, intercept: bool) -> Restrictions:
    """By Gauss-Jordan elimination. Each factor is judged against its own terms, so no column's units matter."""
    rows = torch.atleast_2d(to_contrast("contrasts", contrasts, names, intercept)).cpu()
    values = _to_values(value, contrasts, len(rows))[:, None]
    high, low = (
        np.hstack([part.numpy() for part in pair]) for pair in zip(*map(in_two_parts, (rows, values)), strict=True)
    )
    eps = [torch.finfo(t.dtype).eps if t.is_floating_point() else 0.0 for t in (rows, values)]
    errors = np.abs(high) * ([eps[0]] * len(names) + eps[1:])

    first = [int(np.abs(high[:, 0]).argmax())] if intercept and high[:, 0].any() else []
    lines, errors = _without_intercept(high, low, errors, *first) if first else (high + low, errors)
    pivots = _eliminate(lines, errors)
    if np.delete(lines, list(pivots), 0).any():
        raise ValueError("value contradicts itself: the contrasts depend on each other, but their values do not")
    if not (first or pivots):
        raise ValueError("contrasts restrict nothing; pass at least one factor that is not 0")
    kept = torch.from_numpy(np.vstack([high[first], lines[list(pivots)]]))
    rest = torch.from_numpy(np.vstack([low[first], np.zeros_like(lines[list(pivots)])]))
    columns = torch.tensor(list(pivots.values()) if first else [], dtype=torch.int64, device="cpu")
    return Restrictions(kept[:, :-1], kept[:, -1], rest[:, :-1], rest[:, -1], columns)


def _without_intercept(
    high: np.ndarray, low: np.ndarray, errors: np.ndarray, row: int
) -> tuple[np.ndarray, np.ndarray]:
    """Subtract multiples of that row from all, with the bounds of the errors. Rows of large integers differ exactly."""
    shares = high[:, :1] / high[row, 0]
    rounded = np.where(np.isin(np.abs(shares), (0, 1)), 0.0, EPS64 * np.abs(high[row]))
    return (high - shares * high[row]) + (low - shares * low[row]), errors + np.abs(shares) * (errors[row] + rounded)


def _eliminate(lines: np.ndarray, errors: np.ndarray) -> dict[int, int]:
    """Reduce the equations in place, and return the column of each pivot by its row."""
    pivots: dict[int, int] = {}
    while True:
        errors += EPS64 * np.abs(lines)
        lines[np.abs(lines) <= CANCELLED_EPS * errors] = 0
        sizes = np.abs(lines[:, :-1])
        sizes[list(pivots)] = 0
        if not sizes.any():
            return pivots
        row, column = map(int, np.unravel_index(sizes.argmax(), sizes.shape))
        pivots[row], line, error = column, lines[row] / lines[row, column], errors[row] / sizes[row, column]
        errors[:] = np.maximum(errors, np.abs(lines[:, column, None]) * error + errors[:, column, None] * np.abs(line))
        lines -= lines[:, column, None] * line
        lines[row], errors[row] = line, error


def _to_values(value: ArrayLike, contrasts: ArrayLike, count: int) -> Tensor:
    """(M,). Where the contrasts are names, or a frame with an index, labelled values are matched with those."""
    axes, labels = axes_of("contrasts", contrasts) or (), None
    if len(axes) == 2 or _has_names(contrasts):
        labels = axes[0].labels if axes else tuple(contrasts)
    values = to_tensor("value", match_values("value", value, Axes(batch=(Axis(None, labels),)), (-1,)))
    if values.shape not in ((), (count,)):
        raise ValueError(f"value has shape {tuple(values.shape)}; pass a number, or one for each of {count} contrasts")
    return _checked("value", values).cpu().expand(count)


def _checked(name: str, numbers: Tensor) -> Tensor:
    if numbers.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad, but a test cannot be differentiated; pass {name}.detach()")
    if not numbers.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity; pass finite numbers")
    return numbers.detach()


def _has_names(contrast: Any) -> bool:
    """Whether it is a list or an array, such as a frame's columns, with names among its items."""
    is_flat = isinstance(contrast, list | tuple) or getattr(contrast, "ndim", None) == 1
    return is_flat and not isinstance(contrast, Tensor) and any(isinstance(item, str) for item in contrast)


def _matched(name: str, contrast: ArrayLike, names: Names) -> Tensor:
    if isinstance(contrast, str):
        contrast = {contrast: 1}
    if holds_containers(contrast) or _has_names(contrast):
        return to_tensor(name, [_matched(name, line, names).numpy(force=True) for line in contrast])
    if isinstance(contrast, dict):
        return _spread(name, list(contrast.values()), tuple(contrast), names)
    axes = axes_of(name, contrast) or ()
    labels = [axis.labels for axis in axes]
    if labels and labels[-1] is not None and not are_placeholders(keys(labels[-1]), keys(names)):
        return _spread(name, contrast, labels[-1], names)
    if len(labels) == 2 and labels[0] is not None and set(keys(labels[0])) == set(keys(names)):
        raise ValueError(f"{name} names the parameters along its rows, but each row is one test; transpose it")
    return to_tensor(name, contrast)


def _spread(name: str, values: ArrayLike, labels: Names, names: Names) -> Tensor:
    """The last axis of `values` has these labels. The other parameters get the factor 0."""
    given, known, values = keys(labels), keys(names), to_tensor(name, values)
    if unknown := [key for key in given if known.count(key) != 1 or given.count(key) != 1]:
        raise ValueError(f"{name} names {unknown}, but the parameters are {list(names)}; use each name once")
    if values.shape[-1] != len(given):
        raise ValueError(f"{name} has several factors for one name; pass a frame with a row for each test")
    factors = values.new_zeros(*values.shape[:-1], len(names))
    factors[..., [known.index(key) for key in given]] = values
    return factors
