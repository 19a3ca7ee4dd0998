"""Launch and check the kernels for rolling windows: one launch, and two more for each further level of blocks."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...problem import Problem
from ...problem.penalty import NO_PENALTY
from ...problem.solution import Solution
from ...problem.tolerances import RANGE
from ...problem.triangle import Triangle
from ...problem.windows import Decay, Level, WindowRule, plan_levels
from ..portable import products
from ..portable import windows as portable
from . import guard, qr
from .comparisons import PROMISED
from .device.windows import merge_blocks, merge_rows
from .guard import Comparison, Unusable
from .operands import describe_data
from .sampling import ROUNDING, choose, is_informative

# A thread has 255 registers, and each float64 of its triangle takes two. With this many features a few spill.
MAX_FEATURES = 8
# Targets share a thread, up to this many, while the triangle has at most this many numbers.
MAX_TARGETS, MAX_NUMBERS = 4, 80
THREADS = 128
# A window adds up to twice this many rows to its core. Shorter blocks would have more triangles to store.
BLOCK_ROWS = 8


def fit_windows(series: Problem, windows: WindowRule, out: Solution | Triangle) -> bool:
    if 0 < series.features <= MAX_FEATURES and isinstance(out, Solution):
        (targets, runs), levels = _runs_of_targets(series), plan_levels(series.rows, windows, BLOCK_ROWS)
        kept = runs * _numbers(series.features, targets) * sum(level.items + level.windows for level in levels[1:])
        by_series = out.reshaped(series.count, series.rows)
        with suppress(Unusable):
            for place, part in series.chunks(kept):
                _Merges(part, windows).solve(levels, Solution(*(t[place] for t in by_series)))
            return False
    return portable.fit_windows(series, windows, out, qr.triangle)


def _numbers(features: int, targets: int) -> int:
    """Of one triangle."""
    return features * (features + 1) // 2 + features * targets + 2 * (features + targets) + 2


def _runs_of_targets(series: Problem) -> tuple[int, int]:
    """(the targets of a thread, the runs of that many that cover them all)"""
    most = max(k for k in range(1, MAX_TARGETS + 1) if k == 1 or _numbers(series.features, k) <= MAX_NUMBERS)
    runs = -(-series.targets // most)
    return -(-series.targets // runs), runs


class _Merges:
    """The launches for some series. Triangles are stored as (numbers, owners, windows); see `device.windows`."""

    def __init__(self, series: Problem, windows: WindowRule) -> None:
        self.series, self.windows, (self.targets, self.runs) = series, windows, _runs_of_targets(series)
        self.decay = windows.decay and (windows.decay.clock, windows.decay.clock.new_full((1,), windows.decay.halflife))
        self.constants = dict(D=series.features, K=self.targets, THREADS=THREADS, num_warps=THREADS // 32)

    def solve(self, levels: list[Level], out: Solution) -> None:
        compare = partial(_compare_fits, self.series, self.windows, out)
        self._of_rows(compare, levels[0], range(1, self.series.rows + 1), self._cores(None, levels), None, out)

    def _cores(self, items: Tensor | None, levels: list[Level]) -> Tensor | None:
        """Of the first of these levels, whose `items` are the rows if they are None."""
        level, *upper = levels
        if not upper:
            return None
        blocks = self._merged(items, *level.blocks_as_windows(), None)
        return self._merged(blocks, upper[0], range(upper[0].windows), self._cores(blocks, upper))

    def _merged(self, items: Tensor | None, level: Level, numbers: range, cores: Tensor | None) -> Tensor:
        """The triangles of the windows with these numbers."""
        shape = _numbers(self.series.features, self.targets), self.series.count * self.runs, len(numbers)
        merged = torch.empty(shape, dtype=torch.float64, device=self.series.device)
        compare = partial(self._compare_triangles, merged, level, numbers)
        if items is None:
            self._of_rows(compare, level, numbers, cores, merged, None)
        else:
            programs, cores, sizes = self._describe(level, numbers, cores)
            guard.launch(
                compare, merge_blocks, programs, self.series.device, items, level.bounds, self.decay, cores, merged,
                *sizes, level.items, level.item_rows, **self.constants,
            )  # fmt: skip
        return merged

    def _of_rows(
        self, compare: guard.Compare, level: Level, numbers: range, cores: Tensor | None, merged: Tensor | None,
        out: Solution | None,
    ) -> None:  # fmt: skip
        series, (programs, cores, sizes) = self.series, self._describe(level, numbers, cores)
        data, width = describe_data(series)
        ridges = series.ridges().contiguous() if out and series.penalty.has_ridge else None
        guard.launch(
            compare, merge_rows, programs, series.device, *data, ridges, level.bounds, self.decay, cores, merged,
            out and tuple(out), *sizes, series.targets, self.windows.min_rows, series.cutoff,
            V=width, INTERCEPT=series.intercept, OMIT=int(series.omit), **self.constants,
        )  # fmt: skip

    def _describe(self, level: Level, numbers: range, cores: Tensor | None) -> tuple[int, Tensor, list[int]]:
        """The programs, the cores and the kernels' `SIZES`. Cores that are never read save a variant without any."""
        owners, cores_each = self.series.count * self.runs, 0 if cores is None else cores.shape[2]
        total = owners * len(numbers)
        sizes = [total, len(numbers), numbers.start, numbers.step, level.width, level.block, level.merges, cores_each]
        cores = torch.empty(1, dtype=torch.float64, device=self.series.device) if cores is None else cores
        return -(-total // THREADS), cores, [*sizes, owners, self.runs]

    def _compare_triangles(self, merged: Tensor, level: Level, numbers: range) -> Iterator[Comparison]:
        """Each has the same products as the rows that it stands for."""
        features, columns, decay = self.series.features, self.series.features + self.targets, self.windows.decay
        upper = torch.ones(features, columns, dtype=torch.bool, device=merged.device).triu()
        ends = level.ends(torch.arange(numbers.start, numbers.stop, numbers.step, device=merged.device))
        starts, stops = (end.clamp(0, level.items) * level.item_rows for end in ends)
        usable = is_informative(merged[0]) & (merged[-1] > 0)
        if decay:  # where time starts anew with the next group, a block is part of no window
            restarts = pad((decay.clock.diff(dim=0).sum(1) < 0).cumsum(0), (1, 0))
            usable &= restarts[starts.minimum(stops - 1)] == restarts[stops - 1]
        for position in choose(usable):
            owner, at = divmod(position, len(numbers))
            first = min(owner % self.runs * self.targets, self.series.targets - self.targets)
            series = self.series.some_targets(slice(first, first + self.targets))
            wanted = _Sums.of(series, owner // self.runs, slice(int(starts[at]), int(stops[at])), decay, False)
            packed, origin, drift, totals = merged[:, owner, at].tensor_split([-2 * columns - 2, -columns - 2, -2])
            factor = merged.new_zeros(upper.shape).masked_scatter_(upper, packed)
            allowed = ROUNDING * wanted.norms[:, None] * wanted.norms[:features]
            yield Comparison("factors", factor.T @ factor[:, :features], wanted.products, allowed)
            mean = (origin - wanted.shift) + drift
            yield Comparison("means or weights", mean, wanted.mean, ROUNDING * wanted.norms / wanted.weight.sqrt())
            yield Comparison("means or weights", totals[0], wanted.weight, ROUNDING * wanted.weight)
            yield Comparison("means or weights", totals[1], wanted.rows, 0.0)


class _Sums(NamedTuple):
    """The moments of one window, from the portable back end."""

    products: Tensor  # (D + K, D), centred, with the ridge
    norms: Tensor  # (D + K,), of the columns as they were summed; not finite where nothing can be compared
    shift: Tensor  # (D + K,)
    mean: Tensor  # (D + K,), less the shift
    weight: Tensor
    rows: Tensor

    @staticmethod
    def of(series: Problem, which: int, rows: slice, decay: Decay | None, penalised: bool) -> "_Sums":
        window = series.select(range(which, which + 1)).row_range(rows)
        moments, features = products.moments(window), series.features
        if decay:
            (X, y, weights), places = window.fetch(), torch.arange(rows.start, rows.stop, device=series.device)
            faded = decay.roots(places, places[-1:]).square()[None, :, None] * (1 if weights is None else weights)
            alone = replace(window, X=X, y=y, weights=faded, penalty=NO_PENALTY, batch=(1,), index=None)
            moments = products.moments(alone)._replace(rows=moments.rows)
        weight, sums, raw = moments.products[0, 0, 0], moments.products[0, 1:, 0], moments.products[0, 1:, 1:].tril()
        raw[:features] += raw[:features].tril(-1).T
        raw.diagonal().add_(window.ridges() * penalised)
        squares, mean = torch.cat([raw.diagonal(), moments.squares[0]]), sums / weight * series.intercept
        norms = (squares + 1 / RANGE).sqrt().where((squares < RANGE) & (weight > 1 / RANGE), torch.inf)
        norms += norms[:features].sum() * 0  # a feature that is not finite or out of range spoils the others
        return _Sums(raw - sums[:, None] * mean[:features], norms, moments.shift[0], mean, weight, moments.rows[0])


def _compare_fits(series: Problem, windows: WindowRule, out: Solution) -> Iterator[Comparison]:
    """A fit by QR meets its normal equations to rounding, whatever their condition, and passes through the means."""
    features, share, rest = series.features, PROMISED[series.dtype], "intercepts, centres or counts"
    for position in choose(out.rank.amax(2) > 0):
        which, entry = divmod(position, series.rows)
        wanted = _Sums.of(series, which, slice(windows.start(entry), entry + 1), windows.decay, penalised=True)
        coef, intercept, centre, level, counts = (t[which, entry].double() for t in out)
        (gram, right), (x_norms, y_norms) = (
            wanted.products.tensor_split([features]),
            wanted.norms.tensor_split([features]),
        )
        x_mean, y_mean = (wanted.shift + wanted.mean).tensor_split([features])
        magnitudes = coef.abs().nan_to_num(0.0, torch.inf) + torch.finfo(series.dtype).tiny / share
        size = (magnitudes @ x_norms + y_norms).where(counts[:, 0] > 0, torch.inf)
        allowed = share * (size / wanted.weight.sqrt() + y_mean.abs() + magnitudes @ x_mean.abs())
        allowed += torch.finfo(series.dtype).tiny
        yield Comparison("coefficients", coef @ gram, right, share * size[:, None] * x_norms)
        yield Comparison(rest, intercept + coef @ x_mean, y_mean, allowed)
        yield Comparison(rest, level.sum(1) + coef @ (x_mean - centre[0]), y_mean, allowed)
        yield Comparison(rest, counts[:, 0].where(counts[:, 0] > 0, features), torch.full_like(size, features), 0.0)
        yield Comparison(rest, counts[:, 1], wanted.rows, 0.0)
