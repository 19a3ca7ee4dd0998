"""Batches of `Triangle`s: made from rows or from moments, joined and picked from.

Streams, windows and folds cannot return to their rows, or only at a price, so this is what they keep.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..kernels import Backend
from ..problem import Omit, Problem
from ..summaries import Triangle, merge
from ..tolerances import EPS64
from . import orthogonal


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
    return concatenate([orthogonal.reduce(part, backend) for _, part in problem.chunks(numbers_each)])


def factor_of_products(products: Tensor, features: int) -> Tensor:
    """(b, D, D + K) rows with these finite centred products (b, D + K, D), of which the lower part is read.

    Unlike Cholesky it takes any rank. It has half of float64's digits, which is all that float32 data has.
    """
    gram, right = products.tensor_split([features], 1)
    norms = gram.diagonal(0, 1, 2).clamp(min=0).sqrt()[:, None]
    inverse = norms.reciprocal().where(norms > 0, 0.0)
    values, vectors = torch.linalg.eigh(gram * inverse * inverse.mT)
    real = (values > 4 * EPS64 * values[:, -1:])[..., None]
    roots = values[..., None].sqrt().where(real, 0.0)
    targets = (vectors.mT @ (right * inverse).mT / roots).where(real, 0.0)
    return torch.cat([roots * vectors.mT * norms, targets], 2)


def join(first: Triangle, second: Triangle, like: Problem, backend: Backend) -> Triangle:
    """Merge pairs of triangles with any leading dimensions. For many small ones the back end's QR beats LAPACK."""

    def triangulate(stacked: Tensor, features: int) -> Tensor:
        X, y = stacked.tensor_split([features], 2)
        plain = replace(
            like, X=X, y=y, weights=None, ridge=0.0, batch=(len(X),), rows=X.shape[1],
            intercept=False, omit=Omit.NOWHERE, index=None,
        )  # fmt: skip
        return of_rows(plain, backend).factor

    shape = first.weight.shape
    if not shape.numel():
        return first
    parts = [each(lambda field: field.flatten(0, len(shape) - 1), part) for part in (first, second)]
    return each(lambda field: field.unflatten(0, shape), merge(parts, shape.numel(), like.features, triangulate))


def target_by_target(rows: Triangle, features: int, positions: Tensor) -> Triangle:
    """The triangles of these positions in the flattened batch of `Problem.target_by_target`."""
    targets = rows.origin.shape[1] - features
    problems, column = positions // targets, features + positions % targets

    def narrowed(field: Tensor) -> Tensor:
        if field.ndim == 1:
            return field[problems]
        return torch.cat([field[problems, ..., :features], field[problems, ..., column][..., None]], -1)

    return each(narrowed, rows)
