"""Fit the windows of a series that may hold large integers, each about an origin that lies within it."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..inputs import origins
from ..inputs.screening import check_values
from ..problem import Integers, Problem
from ..problem.solution import Solution
from . import windows

# One origin serves a series whose integers lie this close to it: the rank rule still sees a difference of 1.
MAX_DISTANCE = 2.0**44


def solve(series: Problem, window: int, min_rows: int, nan_policy: str) -> Solution:
    """`windows.solve`."""
    moved, origin = origins.subtract(series)
    far = [data for data, start in zip((moved.X, moved.y), origin, strict=True) if start is not None]
    if window < series.rows and any((data.abs() > MAX_DISTANCE).any() for data in far):
        check_values(series, nan_policy)  # while a row still has the caller's number
        moved, origin = origins.subtract(_in_blocks(series, window), _middle_rows)
        solution = _by_time(origin).restore(windows.solve(moved, window, min_rows, "propagate"))
        time = len(series.batch)
        kept = (part.narrow(time + 1, window - 1, window).flatten(time, time + 1) for part in solution)
        return Solution(*(part.narrow(time, 0, series.rows).contiguous() for part in kept))
    return _by_time(origin).restore(windows.solve(moved, window, min_rows, nan_policy))


def _by_time(origin: origins.Origin) -> origins.Origin:
    return origins.Origin(*(None if part is None else part.unsqueeze(-3) for part in origin))


def _in_blocks(series: Problem, window: int) -> Problem:
    """Each run of `window` rows, with the `window - 1` before it, as a series of its own.

    All the windows that end in the run hold the middle row of that series.
    """

    def blocks(data: Tensor) -> Tensor:
        return pad(data, (0, 0, window - 1, -series.rows % window)).unfold(-2, 2 * window - 1, window).mT

    def of_integers(found: Integers | None, data: Tensor) -> Integers | None:
        return found and found._replace(remainders=blocks(found.remainders.reshape(data.shape)))

    in_x, in_y = origins.large_integers(series)
    weights = series.X.new_ones(*[1] * len(series.batch), series.rows, 1, dtype=torch.bool)
    X, y = blocks(series.X.double() if in_x else series.X), blocks(series.y.double() if in_y else series.y)
    return replace(
        series, X=X, y=y, weights=blocks(weights if series.weights is None else series.weights),
        penalty=series.penalty.map(lambda t: t.unsqueeze(-3)), batch=(*series.batch, X.shape[-3]), rows=X.shape[-2],
        integers=(of_integers(in_x, series.X), of_integers(in_y, series.y)),
    )  # fmt: skip


def _middle_rows(data: Tensor, usable: Tensor) -> tuple[Tensor, Tensor]:
    """The last usable row up to the middle one, or else the first after it."""
    places = torch.arange(1, data.shape[-2] + 1, device=data.device)
    priority = places.where(2 * places <= len(places) + 1, -places).where(usable, -2 * len(places))
    origin = data.take_along_dim(priority.argmax(-1)[..., None, None], -2)
    return origin, origin
