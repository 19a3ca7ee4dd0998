"""Groups of rows of any size become a few ordinary batches, in which similar sizes are padded alike."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from .. import kernels
from ..faults import raise_first_fault
from ..problem import Problem, spans
from ..transforms import is_traced

# A group is padded by at most this factor, so sizes from 1 to a billion make under 100 batches.
MAX_PADDING = 1.25
# Padding up to this many rows costs less than one more batch.
MIN_ROWS = 8

Result = TypeVar("Result")


def sort_rows(codes: Tensor, groups: int, backend: kernels.Backend) -> tuple[Tensor, Tensor]:
    """The rows (N,), group after group and in order within each, and the size of each group."""
    # Under a transform even the labels are wrapped, and a kernel cannot read them.
    counting_sort = None if is_traced() else getattr(backend, "counting_sort", None)
    return (counting_sort and counting_sort(codes, groups)) or (
        codes.argsort(stable=True),
        codes.bincount(minlength=groups),
    )


def map_groups(
    problem: Problem, codes: Tensor, groups: int, nan_policy: str, recording: bool,
    function: Callable[[Problem, Tensor], Result],
) -> tuple[list[Result], Tensor]:  # fmt: skip
    """`function(batch, its groups)` for each batch, and each group's place among all the batches' problems.

    `problem` has no batch dimensions, but its ridge may have one for the groups.
    """
    order, sizes = sort_rows(codes, groups, kernels.backend_for(problem))
    by_size = sizes.argsort(stable=True)
    runs = list(_runs(sizes[by_size].cpu(), problem.features + problem.targets + 2))
    starts = sizes.cumsum(0) - sizes

    def rows_of(run: slice, length: int) -> Tensor:
        """Padding is whatever rows come next."""
        places = starts[by_size[run], None] + torch.arange(length, device=codes.device)
        return order.index_select(0, places.clamp_(max=len(order) - 1).flatten())

    data = [t for t in (problem.X, problem.y, problem.weights) if t is not None]
    gathered: Iterator[tuple[Tensor, ...]]
    if recording:  # each gather's backward is as large as all the data, so there is only one
        rows = [rows_of(*run) for run in runs]
        every, lengths = torch.cat(rows), [len(some) for some in rows]
        gathered = zip(*(t.index_select(0, every).split(lengths) for t in data), strict=True)
    else:
        gathered = (tuple(_gather(t, rows) for t in data) for rows in (rows_of(*run) for run in runs))

    results = []
    for (run, length), parts in zip(runs, gathered, strict=True):
        members = by_size[run]
        X, y, *given = (t.unflatten(0, (len(members), length)) for t in parts)
        weights = (torch.arange(length, device=codes.device) < sizes[members, None])[..., None]
        if given:
            weights = given[0].where(weights, given[0].new_zeros(()))
        ridge = problem.ridge
        if isinstance(ridge, Tensor) and len(ridge) > 1:
            ridge = ridge[members]
        batch = replace(problem, X=X, y=y, weights=weights, ridge=ridge, batch=(len(members),), rows=length)
        try:
            results.append(function(batch, members))
        except ValueError as error:  # it names a place in the batch, which means nothing to the caller
            raise _fault_in(problem, nan_policy) or error from None
    return results, by_size.argsort()


def _runs(sizes: Tensor, numbers_per_row: int) -> Iterator[tuple[slice, int]]:
    """Runs of the ascending `sizes` that make one batch each, with their padded length."""
    first = 0
    if not len(sizes):
        yield slice(0), 0
    while first < len(sizes):
        limit = max(MIN_ROWS, math.floor(int(sizes[first]) * MAX_PADDING))
        stop = int(torch.searchsorted(sizes, limit, right=True))
        for run in spans(stop - first, int(sizes[stop - 1]) * numbers_per_row):
            yield slice(first + run.start, first + run.stop), int(sizes[first + run.stop - 1])
        first = stop


def _gather(matrix: Tensor, rows: Tensor) -> Tensor:
    """`matrix[rows]`, by the quickest of torch's routes for its strides."""
    if not matrix.is_floating_point():  # `gather` lacks some integer dtypes
        return matrix.index_select(0, rows)
    if matrix.shape[1] == 1:
        return matrix[:, 0].gather(0, rows)[:, None]
    if matrix.stride(0) < matrix.stride(1):
        return matrix.mT.gather(1, rows.expand(matrix.shape[1], -1)).mT
    return matrix.index_select(0, rows)


def _fault_in(problem: Problem, nan_policy: str) -> ValueError | None:
    try:
        raise_first_fault(problem, torch.ones(1, dtype=torch.bool), nan_policy, certain=False)
    except ValueError as error:
        return error
    return None
