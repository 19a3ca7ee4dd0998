"""The gradients of the rows, from an `Adjoint`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...problem import Problem, spans
from ...problem.statistics import Adjoint

# On the CPU a run of rows takes this share of the work space, so that its few arrays stay in the cache.
CACHED_SHARE = 8


def row_gradients(problem: Problem, adjoint: Adjoint, out: Sequence[Tensor | None]) -> None:
    (origin, fit, response), (dX, dy, dw), targets = adjoint, out, problem.targets
    x_origin, y_origin = origin[:, None].tensor_split([problem.features], 2)
    room = problem.work_space // (1 if problem.on_gpu else CACHED_SHARE)
    for rows in spans(problem.rows, problem.count * (problem.features + 2 * fit.shape[1]), room):
        part = problem.row_range(rows)
        X = part.take(part.X) - x_origin
        v = response[:, None, :, 0].baddbmm(X, response[..., 1:].mT)
        r = (part.take(part.y) - y_origin).sub_(fit[:, None, :targets, 0])
        r.baddbmm_(X, fit[:, :targets, 1:].mT, alpha=-1)
        r = r if fit.shape[1] == targets else pad(r, (0, fit.shape[1] - targets))
        # Only the CPU can ask whether all is finite without a wait.
        finite = None if not problem.on_gpu and (r.sum() + v.sum()).isfinite() else r.isfinite() & v.isfinite()
        if dw is not None:
            products = r * v if finite is None else (r * v).where(finite, 0.0)
            dw[:, rows] = torch.nan_to_num(products.sum(-1, keepdim=True).to(dw.dtype), 0.0, 0.0, 0.0)
        if part.weights is not None:
            weights = part.take(part.weights)
            r, v = r.mul_(weights), v.mul_(weights)
        if finite is not None:
            r, v = r.where(finite, 0.0), v.where(finite, 0.0)
        if dy is not None:
            dy[:, rows] = v[..., :targets]
        if dX is not None:
            dX[:, rows] = (r @ response[..., 1:]).baddbmm_(v, fit[..., 1:], alpha=-1)
