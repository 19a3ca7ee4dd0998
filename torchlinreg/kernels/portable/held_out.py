"""The squared errors of a ridge path, and its leverages."""

import torch
from torch import Tensor

from ...problem import Problem, spans
from ...problem.ridge_path import LeaveOneOut, RidgePath


def held_out_errors(problem: Problem, path: RidgePath, one_out: LeaveOneOut | None = None) -> Tensor:
    (count, ridges, rank), features = path.filters.shape, problem.features
    total = path.filters.new_zeros(count, ridges, problem.targets)
    for rows in spans(problem.rows, count * (features + ridges), problem.work_space):
        part = problem.row_range(rows)
        X, y, weights = part.fetch()
        scores = _centred(X, weights, path, slice(features)) @ path.basis.mT
        if one_out:
            complement = _complements(scores, weights, path, one_out)
            complement.masked_fill_(complement < one_out.min_complement[..., None], torch.nan)
        for run in spans(problem.targets, count * ridges * max(part.rows, rank), problem.work_space):
            coef = path.filters[:, :, None] * path.cross[:, None, run]
            residuals = (coef.flatten(1, 2) @ scores.mT).unflatten(1, coef.shape[1:3])
            residuals -= _centred(y[..., run], weights, path, slice(features + run.start, features + run.stop)).mT[
                :, None
            ]
            if one_out:
                residuals /= complement[:, :, None]
            total[..., run] += residuals.square_().sum(3)
    return total


def leverage_complements(problem: Problem, path: RidgePath, one_out: LeaveOneOut) -> Tensor:
    """1 - leverage (b, A, N), for rows that fit into the work space."""
    X, _, weights = problem.fetch()
    return _complements(_centred(X, weights, path, slice(problem.features)) @ path.basis.mT, weights, path, one_out)


def _centred(data: Tensor, weights: Tensor | None, path: RidgePath, columns: slice) -> Tensor:
    """These columns of [X y] about the path's mean, times the root of the weights. Absent rows are 0."""
    data = data if data.is_floating_point() else data.double()
    centred = (data - path.shift[:, None, columns]).sub_(path.drift[:, None, columns])
    return centred if weights is None else centred.masked_fill_(weights == 0, 0.0).mul_(weights.sqrt())


def _complements(scores: Tensor, weights: Tensor | None, path: RidgePath, one_out: LeaveOneOut) -> Tensor:
    of_intercept = one_out.of_intercept[..., None] if weights is None else one_out.of_intercept[..., None] * weights.mT
    return torch.baddbmm(1 - of_intercept, path.filters, scores.square().mT, alpha=-1)
