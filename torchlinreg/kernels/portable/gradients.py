"""The gradients of the rows, from an `Adjoint`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...problem import Problem, spans
from ...problem.statistics import Adjoint


def row_gradients(problem: Problem, adjoint: Adjoint, out: Sequence[Tensor | None]) -> None:
    (origin, fit, response), (dX, dy, dw), targets = adjoint, out, problem.targets
    x_origin, y_origin = origin[:, None].tensor_split([problem.features], 2)
    for rows in spans(problem.rows, problem.count * (problem.features + 2 * fit.shape[1]), problem.work_space):
        part = problem.row_range(rows)
        X, weights = part.take(part.X) - x_origin, 1.0 if part.weights is None else part.take(part.weights)
        v = response[:, None, :, 0].baddbmm(X, response[..., 1:].mT)
        r = (part.take(part.y) - y_origin - fit[:, None, :targets, 0]).baddbmm_(X, fit[:, :targets, 1:].mT, alpha=-1)
        r = pad(r, (0, fit.shape[1] - targets))
        finite = r.isfinite() & v.isfinite()
        r, v = r.where(finite, 0.0), v.where(finite, 0.0)
        if dw is not None:
            dw[:, rows] = torch.nan_to_num((r * v).sum(-1, keepdim=True).to(dw.dtype), 0.0, 0.0, 0.0)
        r, v = (weights * r).where(finite, 0.0), (weights * v).where(finite, 0.0)
        if dy is not None:
            dy[:, rows] = v[..., :targets]
        if dX is not None:
            dX[:, rows] = (r @ response[..., 1:]).baddbmm_(v, fit[..., 1:], alpha=-1)
