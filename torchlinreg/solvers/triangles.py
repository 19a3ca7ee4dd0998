"""Batches of `Triangle`s: made from rows, joined, packed and picked from.

Streams, windows and folds cannot return to their rows, or only at a price, so this is what they keep.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import kernels
from ..kernels import Backend, routing
from ..problem import Omit, Problem
from ..problem.penalty import NO_PENALTY
from ..problem.triangle import Triangle, merge


def each(function: Callable[..., Tensor], *triangles: Triangle) -> Triangle:
    """Apply `function` field by field."""
    return Triangle(*(function(*fields) for fields in zip(*triangles, strict=True)))


def pick(rows: Triangle, index: slice | Tensor | tuple[slice | Tensor, ...]) -> Triangle:
    return Triangle(*(field[index] for field in rows))


def concatenate(parts: Sequence[Triangle], axis: int = 0) -> Triangle:
    return parts[0] if len(parts) == 1 else each(lambda *fields: torch.cat(fields, axis), *parts)


def empty(shape: tuple[int, ...], features: int, targets: int, device: torch.device) -> Triangle:
    """The triangles of no rows."""

    def zeros(*more: int) -> Tensor:
        return torch.zeros((*shape, *more), dtype=torch.float64, device=device)

    columns = features + targets
    return Triangle(zeros(features, columns), zeros(columns), zeros(columns), zeros(), zeros(), zeros().long())


def of_rows(problem: Problem, backend: Backend) -> Triangle:
    """The triangles of any number of problems, of any size."""
    if not (problem.rows and problem.count):
        return empty((problem.count,), problem.features, problem.targets, problem.device)
    numbers_each = max(problem.rows, problem.features) * (problem.features + problem.targets)
    return (
        concatenate([backend.triangle(part) for _, part in problem.chunks(numbers_each)])
        if problem.count > 1
        else backend.triangle(problem)
    )


def shortest(problem: Problem) -> Triangle:
    """`of_rows`, but the factor of a few long rows is as short as they are."""
    return of_rows(problem, kernels.load("portable") if routing.is_wide(problem) else kernels.backend_for(problem))


def pack(parts: Sequence[Triangle]) -> Tensor:
    """(b, parts, (D + 2) (D + K) + 3): the origin, the factor's D rows, the drift, the weight, rows and pair weight."""
    factor, origin, drift, *totals = (torch.stack(fields, 1) for fields in zip(*parts, strict=True))
    weight, pair_weight, rows = totals
    return torch.cat([origin, factor.flatten(2), drift, torch.stack([weight, rows, pair_weight], 2)], 2)


def unpack(packed: Tensor, features: int) -> Triangle:
    """From (b, (D + 2) (D + K) + 3)."""
    lines, (weight, rows, pair_weight) = packed[:, :-3].unflatten(1, (features + 2, -1)), packed[:, -3:].unbind(1)
    return Triangle(lines[:, 1:-1], lines[:, 0], lines[:, -1], weight, pair_weight, rows.long())


def of_states(states: Tensor, count: int, features: int) -> Triangle:
    """From (groups, (D + 3) (D + K) + 3, lanes): a spare line, the factor's upper part, and the other fields."""
    flat = states.mT.flatten(0, 1)[:count]
    lines, (weight, pair_weight, rows) = flat[:, :-3].unflatten(1, (features + 3, -1)), flat[:, -3:].unbind(1)
    return Triangle(lines[:, 1:-2].triu(), lines[:, -2], lines[:, -1], weight, pair_weight, rows.long())


def triangulate(stacked: Tensor, features: int) -> Tensor:
    """`summaries.triangulate` by the back end's QR, which beats LAPACK. It fills a short factor up with zeros."""
    (count, rows, columns), (X, y) = stacked.shape, stacked.tensor_split([features], 2)
    plain = Problem(
        X,
        y,
        None,
        NO_PENALTY,
        (count,),
        rows,
        features,
        columns - features,
        False,
        Omit.NOWHERE,
        0.0,
        X.dtype,
        X.device,
    )
    return of_rows(plain, kernels.backend_for(plain)).factor


def merged(parts: Sequence[Triangle], features: int) -> Triangle:
    count = len(parts[0].weight)
    if len(parts) == 1 or not count:
        return parts[0]
    is_short = sum(part.factor.shape[1] + 1 for part in parts) < features
    return merge(parts, count, features) if is_short else merge(parts, count, features, triangulate)


def join(first: Triangle, second: Triangle) -> Triangle:
    """Merge pairs of square triangles with any leading dimensions."""
    shape = first.weight.shape
    if not shape.numel():
        return first
    parts = [each(lambda field: field.flatten(0, len(shape) - 1), part) for part in (first, second)]
    return each(lambda field: field.unflatten(0, shape), merged(parts, first.factor.shape[-2]))


def target_by_target(rows: Triangle, features: int, positions: Tensor) -> Triangle:
    """The triangles of these positions in the flattened batch of `Problem.target_by_target`."""
    targets = rows.origin.shape[1] - features
    problems, column = positions // targets, features + positions % targets

    def narrowed(field: Tensor) -> Tensor:
        if field.ndim == 1:
            return field[problems]
        return torch.cat([field[problems, ..., :features], field[problems, ..., column][..., None]], -1)

    return each(narrowed, rows)
