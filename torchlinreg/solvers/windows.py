"""A fit for every window of a batch of series.

The back end solves each window whose rank it can certify. Any other is solved from its QR factor, as on the last
rung of the ladder. Short windows with too many features for a kernel are ordinary problems, in overlapping views.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..inputs.arguments import check_ridge
from ..inputs.screening import check_values
from ..kernels.portable.windows import WindowTriangles
from ..problem import Omit, Problem, rank_rule, spans
from ..problem.solution import UNSETTLED, Solution
from ..problem.tolerances import DOUBLE_CUTOFF
from ..problem.triangle import Triangle
from ..problem.windows import NOT_FINITE, WindowRule
from .closed_form import ladder, orthogonal, regrouping

# The most features for which the CPU and a GPU have a kernel.
MAX_CPU_FEATURES, MAX_GPU_FEATURES = 255, 8
# Past those, a window of up to this many rows for each feature is summed afresh sooner than merged.
SHORT_WINDOW_PER_FEATURE = 8
# From this ratio of weights on, a window's answer of least norm needs the evened rows even where its rank does not.
BLURRING_RATIO = 2.0**26


def solve(problem: Problem, window: int, min_rows: int, nan_policy: str) -> Solution:
    """The solution (B, N); NaN with rank 0 where a window is not finite or has under `min_rows` usable rows.

    As in `regrouping`, targets with their own rows or ridge become series, and series that share a design its targets.
    """
    windows = WindowRule(min(window, problem.rows), max(1, min(min_rows, problem.rows + 1)))
    shared, time = regrouping.shared_axes(problem) if problem.count else [], len(problem.batch)
    many_targets = bool(shared) or problem.targets > 1
    gaps = bool(problem.omit) and many_targets and bool(problem.y.isnan().any())
    series = replace(problem, omit=Omit.IN_X) if problem.omit and many_targets and not gaps else problem
    if problem.targets > 1 and (problem.penalty.per_target or gaps):
        apart = _solve(series.target_by_target(), windows, problem, nan_policy)
        return Solution(*(part.transpose(time, time + 1) for part in apart)).targets_rejoined()
    if shared and not gaps:
        joined = _solve(regrouping.join_targets(series, shared), windows, problem, nan_policy)
        return Solution(*(regrouping.split_targets(part, problem, shared, time - len(shared) + 1) for part in joined))
    return _solve(series, windows, problem, nan_policy)


def _solve(series: Problem, windows: WindowRule, given: Problem, nan_policy: str) -> Solution:
    """`series` is an arrangement of `given`, which is searched for a bad value only if a window shows one."""
    solution = Solution.empty(replace(series, batch=(*series.batch, series.rows)))
    if not solution.intercept.numel():
        _check(given, nan_policy)
    elif _is_summed_afresh(series, windows):
        _check(given, nan_policy)
        for place, part in series.chunks(series.rows * _numbers_per_row(series)):
            _solve_afresh(part, windows, Solution(*(t[place] for t in solution.reshaped(series.count, series.rows))))
    elif not kernels.backend_for(series).fit_windows(series, windows, solution):
        if rank_rule.has_real_weights(series) and not series.on_gpu:  # a GPU settles no low rank
            _doubt_low_ranks(series, windows, solution.reshaped(series.count, series.rows))
        lowest = int(solution.rank.amin())
        if lowest == NOT_FINITE:
            _check(given, nan_policy)
            lowest = int(solution.rank.masked_fill_(solution.rank == NOT_FINITE, 0).amin())
        if lowest == UNSETTLED:
            _solve_unsettled(series, windows, solution.reshaped(series.count, series.rows))
    return solution


def _check(given: Problem, nan_policy: str) -> None:
    check_values(given, nan_policy)
    if given.on_gpu and isinstance(given.penalty.ridge, Tensor):
        check_ridge(given.penalty.ridge)


def _doubt_low_ranks(series: Problem, windows: WindowRule, solution: Solution) -> None:
    """Make the windows UNSETTLED whose rank or answer may change with the weights evened out."""
    for place, part in series.chunks(series.rows * _numbers_per_row(series)):
        rank, rows = solution.counts[place].unbind(-1)
        low = rank_rule.is_low(rank, rows, series) & (rows >= windows.min_rows)
        if low.any() and (low := low & rank_rule.uneven(part)[:, None, None]).any():
            evened = part.evened().some_targets(slice(1))
            other = Solution.empty(replace(evened, batch=(part.count, part.rows)))
            kernels.backend_for(evened).fit_windows(evened, windows, other)
            blurred = rank_rule.uneven(part, BLURRING_RATIO)[:, None, None] & (series.cutoff > DOUBLE_CUTOFF)
            rank.masked_fill_(low & (blurred | (other.rank > rank) | (other.rank < 0)), UNSETTLED)


def _solve_unsettled(series: Problem, windows: WindowRule, solution: Solution) -> None:
    """Solve the windows that are UNSETTLED, whatever their rank. Only the series and times that have any are read."""
    backend, pending = kernels.backend_for(series), (solution.rank == UNSETTLED).any(2)
    owners, (first, last) = pending.any(1).nonzero()[:, 0], torch.stack(pending.any(0).nonzero().aminmax()).tolist()
    rows = slice(max(0, first + 1 - windows.length), last + 1)
    uneven, series, pending = rank_rule.uneven(series), series.row_range(rows), pending[:, rows]
    for run in spans(len(owners), WindowTriangles.numbers_kept(series), series.work_space):
        some = series.select(owners[run])
        merged, evened = WindowTriangles(some, windows, backend.triangle), _evened(some, windows, uneven[owners[run]])
        for entries, factors, settings in merged.in_runs(pending[owners[run]].flatten().nonzero()[:, 0]):
            found = orthogonal.solution_of(factors, settings, backend, evened=evened and partial(evened, entries))
            found.rank.clamp_(min=0)
            places = owners[run][entries // series.rows] * solution.rank.shape[1] + rows.start + entries % series.rows
            solution.flat().put(places, found)


def _evened(series: Problem, windows: WindowRule, uneven: Tensor) -> Callable[[Tensor], Triangle] | None:
    """From a run of entries to their `orthogonal.Evened` triangles. `uneven` says which series need them."""
    merged = cache(lambda: WindowTriangles(series.evened(), windows, kernels.backend_for(series).triangle))

    def of_entries(entries: Tensor) -> Triangle:
        ((_, rows, _),) = merged().in_runs(entries)
        return rows._replace(rows=rows.rows * uneven[entries // series.rows])

    return of_entries if rank_rule.has_real_weights(series) and uneven.any() else None


def _is_summed_afresh(series: Problem, windows: WindowRule) -> bool:
    has_kernel = series.features <= (MAX_GPU_FEATURES if series.on_gpu else MAX_CPU_FEATURES)
    return not has_kernel and windows.length <= SHORT_WINDOW_PER_FEATURE * series.features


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
