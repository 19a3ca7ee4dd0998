"""Sort a table's rows by group, and copy the groups into padded batches."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ...problem import Problem
from ...problem.groups import Batch, Sorted, plan_batches
from ...runtime.pages import on_huge_pages
from ...runtime.transforms import to_numpy


def gather(
    table: Problem, codes: Tensor, groups: int, chosen: np.ndarray | None = None, at_once: bool = False
) -> Iterator[tuple[Tensor, Problem]]:
    """`at_once` is for autograd, where the backward pass of each copy is as large as all the data."""
    rows = sort_rows(codes, groups)
    batches = plan_batches(table, to_numpy(rows.edges), chosen)
    for together in [batches] if at_once else [[batch] for batch in batches]:
        yield from _copy(table, rows, together)


def take(tensor: Tensor, axis: int, positions: Tensor) -> Tensor:
    out = on_huge_pages(tensor.new_empty(*tensor.shape[:axis], len(positions), *tensor.shape[axis + 1 :]))
    return torch.index_select(tensor, axis, positions, out=out)


def sort_rows(codes: Tensor, groups: int) -> Sorted:
    """The rows whose code is `groups` come last, and belong to none. A GPU sorts narrow keys in fewer passes."""
    dtype = next(t for t in (torch.int16, torch.int32, torch.int64) if groups < torch.iinfo(t).max)
    keys, order = codes.to(dtype).sort(stable=True)
    return Sorted(order, torch.searchsorted(keys, torch.arange(groups + 1, dtype=dtype, device=codes.device)))


def _copy(table: Problem, rows: Sorted, batches: list[Batch]) -> Iterator[tuple[Tensor, Problem]]:
    """The padding is whatever rows come next."""
    places = [rows.edges[members, None] + torch.arange(length, device=table.device) for members, length, _ in batches]
    index = rows.order[torch.cat([part.flatten() for part in places]).clamp(max=table.rows - 1)]
    lengths = [part.numel() for part in places]
    data = [t.index_select(0, index).split(lengths) for t in (table.X, table.y, table.weights) if t is not None]
    for batch, own, *parts in zip(batches, places, *data, strict=True):
        X, y, *weights = (part.unflatten(0, own.shape) for part in parts)
        real = (own < rows.edges[batch.members + 1, None])[..., None]
        yield (
            batch.members,
            batch.problem(table, X, y, weights[0].where(real, weights[0].new_zeros(())) if weights else real),
        )
