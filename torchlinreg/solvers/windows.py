"""A fit for every window of a batch of series.

The back end solves each window whose rank it can certify. Any other is solved from its QR factor, as on the last
rung of the ladder. With many features, `window_updates` comes first. Short windows with too many features for a kernel
are ordinary problems, in overlapping views.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..kernels.portable.windows import WindowTriangles
from ..problem import Omit, Problem, rank_rule, spans
from ..problem.solution import UNSETTLED, Solution
from ..problem.tolerances import DOUBLE_CUTOFF
from ..problem.triangle import Triangle
from ..problem.weights import rescaled, scale_of
from ..problem.windows import NOT_FINITE, WindowRule
from ..runtime.pages import on_huge_pages
from . import window_updates
from .closed_form import ladder, orthogonal, regrouping

# The most features for which the CPU and a GPU have a kernel.
MAX_CPU_FEATURES, MAX_GPU_FEATURES = 255, 8
# Past those, a window of up to this many rows for each feature is summed afresh sooner than merged.
SHORT_WINDOW_PER_FEATURE = 8
# A kernel takes all windows again if the updates leave more than this share, as a window from its factor costs more.
MAX_LEFT_BY_UPDATES = 1 / 16
# From this ratio of weights on, a window's answer of least norm needs the evened rows even where its rank does not.
BLURRING_RATIO = 2.0**26
# Once a total weight has decayed to less, some of the weights in it that matter are subnormal, and have lost digits.
FADED = 1e-280


def solve(problem: Problem, windows: WindowRule, check: Callable[[], None]) -> Solution:
    """The solution (B, N); NaN with rank 0 where a window is not finite or has under `min_rows` usable rows.

    `check` raises for a bad value that the caller forbids, and is only called if there may be one.

    As in `regrouping`, targets with their own rows or ridge become series, and series that share a design its targets.
    """
    if windows.decay:  # so that only weights that have faded are out of range
        problem = rescaled(problem, scale_of(problem))
    shared, time = regrouping.shared_axes(problem) if problem.count else [], len(problem.batch)
    many_targets = bool(shared) or problem.targets > 1
    gaps = bool(problem.omit) and many_targets and bool(problem.y.isnan().any())
    series = replace(problem, omit=Omit.IN_X) if problem.omit and many_targets and not gaps else problem
    if problem.targets > 1 and (problem.penalty.per_target or gaps):
        apart = _solve(series.target_by_target(), windows, check)
        return Solution(*(part.transpose(time, time + 1) for part in apart)).targets_rejoined()
    if shared and not gaps:
        joined = _solve(regrouping.join_targets(series, shared), windows, check)
        return Solution(*(regrouping.split_targets(part, problem, shared, time - len(shared) + 1) for part in joined))
    return _solve(series, windows, check)


def triangles(series: Problem, windows: WindowRule) -> Triangle:
    """The `Triangle` of every window, in the order of the flattened (series, N), with a square factor and no ridge.

    The windows do not decay. As for `Backend.triangle`, all targets use the same rows, and bad values give NaN.
    """
    count, features, targets = series.count * series.rows, series.features, series.targets
    shapes = (features, features + targets), *[(features + targets,)] * 2, (), (), (), (targets,), ()
    kinds = (torch.int64 if name == "rows" else torch.float64 for name in Triangle._fields)
    out = Triangle._make(
        on_huge_pages(torch.empty(count, *shape, dtype=kind, device=series.device))
        for shape, kind in zip(shapes, kinds, strict=True)
    )
    if count and not kernels.backend_for(series).fit_windows(series, windows, out):
        for places, found, _, _ in _pending(series, windows, (out.rows == UNSETTLED).view(series.count, series.rows)):
            for whole, values in zip(out, found, strict=True):
                whole[places] = values
    return out


def _solve(series: Problem, windows: WindowRule, check: Callable[[], None]) -> Solution:
    solution = Solution.empty(replace(series, batch=(*series.batch, series.rows)))
    if not solution.intercept.numel():
        check()
    elif _solve_by_updates(series, windows, check, solution.reshaped(series.count, series.rows)):
        pass
    elif _is_summed_afresh(series, windows):
        check()
        for place, part in series.chunks(series.rows * _numbers_per_row(series)):
            _solve_afresh(part, windows, Solution(*(t[place] for t in solution.reshaped(series.count, series.rows))))
    elif not kernels.backend_for(series).fit_windows(series, windows, solution):
        if (rank_rule.has_real_weights(series) or windows.decay) and not series.on_gpu:  # a GPU settles no low rank
            _doubt_low_ranks(series, windows, solution.reshaped(series.count, series.rows))
        lowest = int(solution.rank.amin())
        if lowest == NOT_FINITE:
            check()
            lowest = int(solution.rank.masked_fill_(solution.rank == NOT_FINITE, 0).amin())
        if lowest == UNSETTLED:
            _solve_unsettled(series, windows, solution.reshaped(series.count, series.rows))
    return solution


def _solve_by_updates(series: Problem, windows: WindowRule, check: Callable[[], None], solution: Solution) -> bool:
    """Returns whether that was the way to go."""
    if series.features < window_updates.MIN_FEATURES:
        return False
    check()
    window_updates.solve(series, windows, solution)
    if left := int((solution.rank == UNSETTLED).sum()):
        has_other_way = _has_kernel(series) or _is_summed_afresh(series, windows)
        if has_other_way and left > MAX_LEFT_BY_UPDATES * int(solution.rank.count_nonzero()):
            return False
        _solve_unsettled(series, windows, solution)
    return True


def _doubt_low_ranks(series: Problem, windows: WindowRule, solution: Solution) -> None:
    """Make the windows UNSETTLED whose rank or answer may change with the weights evened out."""
    for place, part in series.chunks(series.rows * _numbers_per_row(series)):
        rank, rows = solution.counts[place].unbind(-1)
        low = rank_rule.is_low(rank, rows, series) & (rows >= windows.min_rows)
        if low.any() and (low := low & _uneven(part, windows)[:, None, None]).any():
            evened = part.evened().some_targets(slice(1))
            other = Solution.empty(replace(evened, batch=(part.count, part.rows)))
            kernels.backend_for(evened).fit_windows(evened, windows._replace(decay=None), other)
            blurred = _uneven(part, windows, BLURRING_RATIO)[:, None, None] & (series.cutoff > DOUBLE_CUTOFF)
            rank.masked_fill_(low & (blurred | (other.rank > rank) | (other.rank < 0)), UNSETTLED)


def _uneven(series: Problem, windows: WindowRule, ratio: float = rank_rule.WEIGHT_RANGE) -> Tensor:
    return rank_rule.uneven(series, ratio) | bool(windows.decay)


def _solve_unsettled(series: Problem, windows: WindowRule, solution: Solution) -> None:
    """Solve the windows that are UNSETTLED, whatever their rank."""
    for places, rows, settings, evened in _pending(series, windows, (solution.rank == UNSETTLED).any(2)):
        if windows.decay:
            rows = _without_the_faded(rows, settings)
        found = orthogonal.solution_of(rows, settings, kernels.backend_for(series), evened=evened)
        found.rank.clamp_(min=0)
        solution.flat().put(places, found)


def _without_the_faded(rows: Triangle, settings: Problem) -> Triangle:
    """A window that is left with one row in range is the fit of that row, and one that is left with none is NaN."""
    kept = (rows.pair_weight if settings.intercept else rows.weight) >= FADED
    weight = rows.weight.where(rows.weight >= FADED, math.nan)
    return rows._replace(
        factor=rows.factor * kept[:, None, None], weight=weight, drift=rows.drift + weight[:, None] * 0
    )


def _pending(
    series: Problem, windows: WindowRule, pending: Tensor
) -> Iterator[tuple[Tensor, Triangle, Problem, orthogonal.Evened | None]]:
    """`WindowTriangles.in_runs` of the entries that this mask (series, N) names, and their evened triangles.

    Only the series and times that have any are read.
    """
    triangle, length = kernels.backend_for(series).triangle, series.rows
    owners, (first, last) = pending.any(1).nonzero()[:, 0], torch.stack(pending.any(0).nonzero().aminmax()).tolist()
    rows, uneven = slice(windows.start(first), last + 1), _uneven(series, windows)
    series, windows, pending = series.row_range(rows), windows.row_range(rows), pending[:, rows]
    for run in spans(len(owners), WindowTriangles.numbers_kept(series), series.work_space):
        some = series.select(owners[run])
        merged, evened = WindowTriangles(some, windows, triangle), _evened(some, windows, uneven[owners[run]])
        for entries, factors, settings in merged.in_runs(pending[owners[run]].flatten().nonzero()[:, 0]):
            places = owners[run][entries // series.rows] * length + rows.start + entries % series.rows
            yield places, factors, settings, evened and partial(evened, entries)


def _evened(series: Problem, windows: WindowRule, uneven: Tensor) -> Callable[[Tensor], Triangle] | None:
    """From a run of entries to their `orthogonal.Evened` triangles. `uneven` says which series need them."""
    triangle = kernels.backend_for(series).triangle
    merged = cache(lambda: WindowTriangles(series.evened(), windows._replace(decay=None), triangle))

    def of_entries(entries: Tensor) -> Triangle:
        ((_, rows, _),) = merged().in_runs(entries)
        return rows._replace(rows=rows.rows * uneven[entries // series.rows])

    return of_entries if windows.decay or (rank_rule.has_real_weights(series) and uneven.any()) else None


def _has_kernel(series: Problem) -> bool:
    return series.features <= (MAX_GPU_FEATURES if series.on_gpu else MAX_CPU_FEATURES)


def _is_summed_afresh(series: Problem, windows: WindowRule) -> bool:
    regular = windows.starts is None and windows.decay is None
    return regular and not _has_kernel(series) and windows.length <= SHORT_WINDOW_PER_FEATURE * series.features


def _numbers_per_row(series: Problem) -> int:
    return (series.features + 4) * (series.targets + 1)


def _solve_afresh(series: Problem, windows: WindowRule, out: Solution) -> None:
    """The first windows are too short for an answer, and are not fitted."""
    first = windows.min_rows - 1
    for part in out:
        part[:, :first] = math.nan if part.is_floating_point() else 0
    if first:
        weights = torch.cat([part.load()[1] for part in series.row_range(slice(first)).row_chunks()], 1)
        out.counts[:, :first, :, 1] = (weights != 0).cumsum(1)
    for run in spans(series.rows - first, series.count * _numbers_per_row(series), series.work_space):
        entries = slice(first + run.start, first + run.stop)
        found = ladder.solve(_overlapping(series, windows.length, entries), "auto", "propagate")
        short = found.counts[..., 1] < windows.min_rows
        for part in found.intercept, found.level[..., 1]:
            part.masked_fill_(short, math.nan)
        found.coef.masked_fill_(short[..., None], math.nan)
        found.rank.masked_fill_(short, 0)
        out.put((slice(None), entries), found)


def _overlapping(series: Problem, length: int, entries: slice) -> Problem:
    """The windows of these entries as a batch (series, entries) of views. Rows before the series are absent."""
    start = entries.start + 1 - length
    data, weights = series.row_range(slice(max(start, 0), entries.stop)).load()
    if start < 0:
        data, weights = (pad(t, (0, 0, -start, 0)) for t in (data, weights))
    X, y = data.unfold(1, length, 1).mT.tensor_split([series.features], -1)
    return replace(
        series, X=X, y=y, weights=weights.unfold(1, length, 1).mT if series.is_weighted or start < 0 else None,
        penalty=series.penalty.map(lambda t: series.take(t)[:, None]),
        batch=tuple(X.shape[:2]), rows=length, omit=Omit.NOWHERE, index=None,
    )  # fmt: skip
