"""Singular values and vectors, as operators that tracing and `vmap` cannot see into. They have no derivative."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..inputs.arguments import to_problem
from ..problem import Problem
from ..problem.tolerances import DOUBLE_CUTOFF, RANK_MARGIN
from ..runtime.transforms import can_read
from ..solvers import triangles
from ..solvers.whitening import by_cholesky


def singular_values(A: Tensor) -> Tensor:
    """(*, min(N, D)), descending, and NaN for a matrix that is not finite."""
    return _values_operator(A.detach().mT if A.shape[-2] < A.shape[-1] else A.detach())


def decomposed_where_cut(A: Tensor, rcond: float) -> tuple[Tensor, Tensor] | None:
    """The singular values (*, D) and right vectors (*, D, D) of a tall A, in float64.

    A matrix of which `rcond` surely cuts nothing gets ones and the identity. If that is known of all, it returns None.
    """
    if not can_read(A):
        return _vectors_operator(A.detach(), rcond)
    problem = _to_problem(A.detach())
    doubtful = _may_be_cut(problem, rcond)
    return _decompose(problem, doubtful) if len(doubtful) else None


def _to_problem(A: Tensor) -> Problem:
    """With the certificate of float32 results, which is all that a bound of the condition number needs."""
    problem, _ = to_problem(A, A[..., :1], intercept=False, rcond=DOUBLE_CUTOFF, many_targets=True)
    return replace(problem, dtype=torch.float32, compensated=False)


def _pieces(problem: Problem) -> Iterator[tuple[slice, Problem]]:
    return problem.chunks((problem.features + 1) * max(problem.rows, 8 * problem.features + 8))


def _may_be_cut(problem: Problem, rcond: float) -> Tensor:
    """Their positions. The norms of a Cholesky factor and of its inverse bound the condition number."""
    clear = torch.empty(problem.count, dtype=torch.bool, device=problem.device)
    for place, part in problem.chunks(4 * (problem.features + 2) ** 2):
        found, certified = by_cholesky(part)
        bound = torch.linalg.matrix_norm(found.factor) * torch.linalg.matrix_norm(found.inverse)
        clear[place] = certified & (bound < RANK_MARGIN / rcond)
    return (~clear).nonzero()[:, 0]


def _finite_triangles(problem: Problem) -> tuple[Tensor, Tensor]:
    """The QR factors, and which (b, 1) are finite. The others are zeroed, as LAPACK would fail for the whole batch."""
    factor = triangles.shortest(problem).factor[..., : problem.features]
    finite = factor.isfinite().all((1, 2))[:, None]
    return factor.where(finite[..., None], 0.0), finite


def _values(A: Tensor) -> Tensor:
    values = _empty_values(A)
    for place, part in _pieces(_to_problem(A)) if values.numel() else []:
        factor, finite = _finite_triangles(part)
        values.view(-1, A.shape[-1])[place] = torch.linalg.svdvals(factor).where(finite, math.nan)
    return values


def _vectors(A: Tensor, rcond: float) -> tuple[Tensor, Tensor]:
    problem = _to_problem(A)
    return _decompose(problem, _may_be_cut(problem, rcond))


def _decompose(problem: Problem, chosen: Tensor) -> tuple[Tensor, Tensor]:
    size = problem.features
    values = torch.ones(problem.count, size, dtype=torch.float64, device=problem.device)
    vectors = torch.diag_embed(values)
    for place, part in _pieces(problem.select(chosen)):
        factor, finite = _finite_triangles(part)
        _, found, transposed = torch.linalg.svd(factor, full_matrices=False)
        values[chosen[place]], vectors[chosen[place]] = found.where(finite, math.nan), transposed.mT
    return values.view(*problem.batch, size), vectors.view(*problem.batch, size, size)


def _empty_values(A: Tensor) -> Tensor:
    return A.new_empty(*A.shape[:-2], A.shape[-1])


def _empty_vectors(A: Tensor, rcond: float) -> tuple[Tensor, Tensor]:
    shape = *A.shape[:-2], A.shape[-1]
    return A.new_empty(shape, dtype=torch.float64), A.new_empty(*shape, A.shape[-1], dtype=torch.float64)


def _define(name: str, schema: str, compute: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """Under `vmap` the mapped axis becomes one more batch dimension."""
    torch.library.define(f"torchlinreg::{name}", schema)
    torch.library.impl(f"torchlinreg::{name}", "CompositeExplicitAutograd", compute)
    torch.library.register_fake(f"torchlinreg::{name}", shapes)
    operator = getattr(torch.ops.torchlinreg, name).default
    torch.library.register_vmap(operator, lambda _, axes, A, *rest: (operator(A.movedim(axes[0], 0), *rest), 0))
    return operator


_values_operator = _define("singular_values", "(Tensor A) -> Tensor", _values, _empty_values)
_vectors_operator = _define("singular_vectors", "(Tensor A, float rcond) -> (Tensor, Tensor)", _vectors, _empty_vectors)
