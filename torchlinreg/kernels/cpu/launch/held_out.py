"""Launch the kernel for the squared errors of a ridge path."""

import torch
from torch import Tensor

from ....problem import Problem
from ....problem.ridge_path import LeaveOneOut, RidgePath
from ... import routing
from ..simd.job import round_up
from ..simd.vector import LANES
from .matmul import operand
from .schedule import new_doubles, run
from .sizes import place, vectors

# The relative error allowed in a filter: a fit's own in float64, and far below the rounding of y in float32.
FILTER_ACCURACY = {torch.float32: 1e-9, torch.float64: 1e-13}
# Looking for fewer filters takes an SVD. That pays once a problem's predictions take this many multiply-adds.
MIN_COMPRESSED = 2**24
# A task takes its rows to the basis anew, which is a small part of its work if it has so many targets a feature.
TARGETS_PER_FEATURE, MIN_BAND_TARGETS = 8, 256


def held_out_errors(problem: Problem, path: RidgePath, one_out: LeaveOneOut | None = None) -> Tensor:
    if problem.is_weighted and problem.rows > 1 and problem.rows * problem.count > problem.work_space:
        halves = slice(problem.rows // 2), slice(problem.rows // 2, None)  # `fetch` copies the weights
        return torch.add(*(held_out_errors(problem.row_range(half), path, one_out) for half in halves))
    from ..targets.held_out import STEP, TARGETS, TILE, HeldOutRecord

    (count, ridges, rank), rows, features, targets = path.filters.shape, problem.rows, problem.features, problem.targets
    arrays = path._asdict() | (one_out._asdict() if one_out else {}) | dict(ridge_filters=path.filters)
    compresses = targets > TARGETS and rows * rank * ridges * targets > MIN_COMPRESSED
    if compresses and (fewer := _fewer_filters(path.filters, FILTER_ACCURACY[problem.dtype])):
        arrays["mix"], arrays["filters"] = fewer
    filters, band = arrays["filters"].shape[1], min(targets, max(MIN_BAND_TARGETS, TARGETS_PER_FEATURE * features))
    tile_cost = TILE * ((features + ridges + 8) * (rank + 4) + band * (filters * rank + 4 * ridges + 8))
    most_runs = max(1, problem.work_space // (count * ridges * targets))
    run_rows = max(routing.TASK_COST // 8 // tile_cost * TILE * LANES, round_up(-(-rows // most_runs), TILE * LANES))
    runs, bands = -(-rows // run_rows), -(-targets // band)

    data, arrays["out"] = problem.fetch(), new_doubles(count, runs, ridges, targets)
    job = HeldOutRecord(
        *map(operand, data), rows, features, targets, rank, ridges, filters, runs, run_rows, bands, band
    )
    arrays = {name: array.contiguous() for name, array in arrays.items()}
    for name, array in arrays.items():
        setattr(job, name, array.data_ptr())
    lines = dict(at_tile=max(features, TARGETS), at_scores=rank, at_factors=ridges, at_mixed=ridges)
    sizes = {name: STEP * size for name, size in (lines | dict(at_fitted=TARGETS * filters)).items()}
    work = place(job, 2 * STEP, sizes | dict(at_coef=vectors(TARGETS * filters * rank)))
    cost = tile_cost * min(rows, run_rows) / (TILE * LANES)
    run("targets.held_out.sum_errors", job, count * runs * bands, cost, work * LANES)
    return arrays["out"].sum(1) if runs > 1 else arrays["out"][:, 0]


def _fewer_filters(filters: Tensor, accuracy: float) -> tuple[Tensor, Tensor] | None:
    """Factors (b, A, Q) and (b, Q, r) whose product has each filter to that relative accuracy, if they save work.

    Ridges far below the squared singular values filter almost alike, and so do those far above.
    """
    _, ridges, rank = filters.shape
    by_ridge = filters.amax(2, keepdim=True)
    by_column = (filters / by_ridge).amax(1, keepdim=True)
    scaled = filters / by_ridge / by_column
    if not (scaled > 0).all():
        return None
    left, values, right = torch.linalg.svd(scaled, full_matrices=False)
    left, rest = left * values[:, None], scaled.clone()
    for terms in range(1, ridges * rank // (ridges + rank) + 1):  # mixing costs A Q a row, and saves (A - Q) r
        rest.baddbmm_(left[..., terms - 1 : terms], right[:, terms - 1 : terms], alpha=-1)
        if (rest.abs() <= accuracy * scaled).all():
            return left[..., :terms] * by_ridge, right[:, :terms] * by_column
    return None
