"""Batches of `Triangle`s: made from rows by a back end, merged and picked from."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from .. import kernels
from ..kernels import Backend, routing
from ..problem import Omit, Problem
from ..problem.penalty import NO_PENALTY
from ..problem.triangle import Triangle, merge, reduced, stacked
from ..runtime.devices import is_gpu

# LAPACK takes a CPU's batch one by one. So many triangles of up to so many columns are quicker all at once.
MIN_SUBSTITUTED, MAX_SUBSTITUTED = 1024, 8


def each(function: Callable[..., Tensor], *triangles: Triangle) -> Triangle:
    """Apply `function` field by field."""
    return Triangle(*(function(*fields) for fields in zip(*triangles, strict=True)))


def pick(rows: Triangle, index: slice | Tensor | tuple[slice | Tensor, ...]) -> Triangle:
    return Triangle(*(field[index] for field in rows))


def empty(shape: tuple[int, ...], features: int, targets: int, device: torch.device) -> Triangle:
    """The triangles of no rows."""

    def zeros(*more: int) -> Tensor:
        return torch.zeros((*shape, *more), dtype=torch.float64, device=device)

    columns = features + targets
    totals = zeros(), zeros(), zeros().long(), zeros(targets), zeros()
    return Triangle(zeros(features, columns), zeros(columns), zeros(columns), *totals)


def of_rows(problem: Problem, backend: Backend) -> Triangle:
    """The triangles of any number of problems, of any size."""
    if not (problem.rows and problem.count):
        return empty((problem.count,), problem.features, problem.targets, problem.device)
    numbers_each = max(problem.rows, problem.features) * (problem.features + problem.targets)
    if problem.count == 1:
        return backend.triangle(problem)
    parts = [backend.triangle(part) for _, part in problem.chunks(numbers_each)]
    return parts[0] if len(parts) == 1 else each(lambda *fields: torch.cat(fields), *parts)


def shortest(problem: Problem) -> Triangle:
    """`of_rows`, but a wide problem's factor has only as many rows as the problem has."""
    return of_rows(problem, kernels.load("portable") if routing.is_wide(problem) else kernels.backend_for(problem))


def factorise(data: Tensor, features: int) -> tuple[Tensor, Tensor]:
    """`problem.triangle.factorise` by the back end's QR, which beats LAPACK. It fills a short factor up with zeros."""
    (count, rows, columns), (X, y) = data.shape, data.tensor_split([features], 2)
    plain = Problem(
        X, y, None, NO_PENALTY, (count,), rows, features, columns - features,
        intercept=False, omit=Omit.NOWHERE, cutoff=0.0, dtype=X.dtype, device=X.device,
    )  # fmt: skip
    found = of_rows(plain, kernels.backend_for(plain))
    return found.factor, found.residual


def triangulate(data: Tensor, features: int) -> Tensor:
    """`factorise` without the norms."""
    return factorise(data, features)[0]


def inverse(R: Tensor) -> Tensor:
    """Of upper triangles (b, D, D). A singular one gives numbers that are not finite."""
    count, size, _ = R.shape
    if not _are_many_and_small(R, count, size):
        return torch.linalg.solve_triangular(R, torch.eye(size, dtype=R.dtype, device=R.device), upper=True)
    R, found = R.permute(1, 2, 0).contiguous(), R.new_zeros(size, size, count)
    for i in reversed(range(size)):
        found[i, i] = 1
        for j in range(i + 1, size):
            found[i, j:].addcmul_(R[i, j], found[j, j:], value=-1)
        found[i, i:] /= R[i, i]
    return found.permute(2, 0, 1)


def sum_along(values: Tensor, dim: int) -> Tensor:
    """`values.sum(dim)`. On the CPU torch takes ten times as long for many short sums as for adding their terms."""
    size = values.shape[dim]
    if size < 2 or not _are_many_and_small(values, values.numel() // size, size):
        return values.sum(dim)
    first, second, *others = values.unbind(dim)
    return reduce(Tensor.add_, others, first + second)


def dots(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT`, likewise. Unlike that, it copies no matrix that the batch shares."""
    size = left.shape[-1]
    if not (size and _are_many_and_small(left, left.shape[:-2].numel(), max(*left.shape[-2:], right.shape[-2]))):
        return torch.einsum("...ij,...kj->...ik", left, right)
    total = left[..., 0, None] * right[..., None, :, 0]
    for j in range(1, size):
        total.addcmul_(left[..., j, None], right[..., None, :, j])
    return total


def _are_many_and_small(like: Tensor, count: int, size: int) -> bool:
    return not is_gpu(like.device) and size <= MAX_SUBSTITUTED and count >= MIN_SUBSTITUTED


def about_zero(rows: Triangle, features: int) -> Triangle:
    """For a fit without an intercept: the triangles of the same rows, no longer centred. Their mean becomes a row."""
    mean = ((rows.origin + rows.drift) * rows.weight.sqrt()[:, None]).where(rows.weight[:, None] != 0, 0.0)
    zeros, factor = torch.zeros_like(rows.origin), torch.cat([mean[:, None], rows.factor], 1)
    rows = rows._replace(factor=factor, origin=zeros, drift=zeros)
    return rows if factor.shape[1] < features else reduced(rows, features, factorise)


def scaled(rows: Triangle, root: Tensor) -> Triangle:
    """The same rows, with their weights multiplied by the square of `root` (b,)."""
    return rows._replace(
        factor=rows.factor * root[:, None, None],
        weight=rows.weight * root * root,
        pair_weight=rows.pair_weight * root * root,
        residual=rows.residual * root[:, None],
        log_weight=rows.log_weight + torch.xlogy(2 * rows.rows, root),
    )


def merged(parts: Sequence[Triangle], features: int) -> Triangle:
    """`problem.triangle.merge` by the back end's QR, for parts that each have one triangle a problem."""
    count = len(parts[0].weight)
    if len(parts) == 1 or not count:
        return parts[0]
    is_short = sum(part.factor.shape[1] + 1 for part in parts) < features
    return merge(parts, count, features) if is_short else reduced(stacked(parts, count), features, factorise)


def target_by_target(rows: Triangle, features: int, positions: Tensor) -> Triangle:
    """The triangles of these positions in the flattened batch of `Problem.target_by_target`."""
    targets = rows.residual.shape[1]
    problems, target = positions // targets, positions % targets

    def narrowed(field: Tensor) -> Tensor:
        return torch.cat([field[problems, ..., :features], field[problems, ..., features + target][..., None]], -1)

    totals = (field[problems] for field in (rows.weight, rows.pair_weight, rows.rows))
    residual, log_weight = rows.residual[problems, target][:, None], rows.log_weight[problems]
    return Triangle._make((*map(narrowed, (rows.factor, rows.origin, rows.drift)), *totals, residual, log_weight))
