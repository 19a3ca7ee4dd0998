"""Sort a table's rows by group, and copy groups into padded batches."""

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.membership import Padded, Sorted


def sort_rows(codes: Tensor, groups: int) -> Sorted:
    return Sorted(
        codes.argsort(stable=True), torch.nn.functional.pad(codes.bincount(minlength=groups).cumsum(0), (1, 0))
    )


def pad_groups(table: Problem, rows: Sorted, members: Tensor, length: int, masked: bool) -> Padded:
    index, real = padded_rows(rows, members, length)
    return as_batch(
        real, *(t.index_select(0, index.flatten()) for t in (table.X, table.y, table.weights) if t is not None)
    )


def padded_rows(rows: Sorted, members: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The rows (b, length) of these groups, padded with whatever rows come next, and which are real."""
    places = rows.edges[members, None] + torch.arange(length, device=members.device)
    return rows.order[places.clamp(max=len(rows.order) - 1)], places < rows.edges[members + 1, None]


def as_batch(real: Tensor, X: Tensor, y: Tensor, weights: Tensor | None = None) -> Padded:
    """From the rows that `padded_rows` names, one after another."""
    mask = real[..., None]
    mask = mask if weights is None else weights.unflatten(0, real.shape).where(mask, weights.new_zeros(()))
    return X.unflatten(0, real.shape), y.unflatten(0, real.shape), mask
