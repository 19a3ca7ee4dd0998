"""Groups of rows of any size become a few ordinary batches, in which similar sizes are padded alike."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .. import kernels
from ..inputs.faults import raise_first_fault
from ..kernels.portable import groups as portable
from ..problem import Problem, spans
from ..problem.membership import Padded, Sorted
from ..problem.solution import Solution
from ..runtime.transforms import to_numpy

# Padding may add this share to a batch's rows.
MAX_PADDING = 0.25
# Besides, it may cost as much as one more batch would, in the units of `routing`.
BATCH_COST = 250_000

Result = TypeVar("Result")


class Batch(NamedTuple):
    members: Tensor
    length: int
    masked: bool  # whether any member is shorter


def map_groups(
    table: Problem, codes: Tensor, groups: int, nan_policy: str, recorded: bool,
    function: Callable[[Problem, Tensor], Result],
) -> tuple[list[Result], Tensor | None]:  # fmt: skip
    """`function(batch, its groups)` for each batch, and each group's place among all their problems, if not its own.

    `table` has no batch dimensions, but its ridge may have one for the groups. Where the call is
    `recorded`, even the labels may be wrapped by a transform, and no kernel can read them.
    """
    backend = kernels.load("portable") if recorded else kernels.backend_for(table)
    rows = backend.sort_rows(codes, groups)
    edges = to_numpy(rows.edges)
    batches, places = _plan(edges[1:] - edges[:-1], table)
    padded = _pad_together(table, rows, batches) if recorded else (backend.pad_groups(table, rows, *b) for b in batches)
    results = []
    for (members, length, _), (X, y, weights) in zip(batches, padded, strict=True):
        penalty = table.penalty.map(partial(_of_groups, members=members))
        batch = replace(table, X=X, y=y, weights=weights, penalty=penalty, batch=(members.shape[0],), rows=length)
        try:
            results.append(function(batch, members))
        except ValueError as error:  # it names a place in the batch, which means nothing to the caller
            raise _fault_in(table, nan_policy) or error from None
    return results, places


def _of_groups(values: Tensor, members: Tensor) -> Tensor:
    return values[members] if len(values) > 1 else values


def _plan(sizes: np.ndarray, table: Problem) -> tuple[list[Batch], Tensor | None]:
    width = table.features + table.targets + 2
    free = BATCH_COST // (width * (table.features // 16 + 3))
    is_sorted = int(sizes.max(initial=0)) * len(sizes) <= (1 + MAX_PADDING) * table.rows + free
    members = np.arange(len(sizes)) if is_sorted else sizes.argsort(kind="stable")
    sizes, batches = sizes if is_sorted else sizes[members], []
    for first, stop in [(0, len(sizes))] if is_sorted else _classes(sizes, free):
        for run in list(spans(stop - first, int(sizes[first:stop].max(initial=0)) * width, table.work_space)) or [
            slice(0)
        ]:
            own, some = sizes[first:stop][run], members[first:stop][run]
            length = int(own.max(initial=0))
            batches.append(
                Batch(torch.from_numpy(some).to(table.device), length, bool(own.min(initial=length) < length))
            )
    if is_sorted:
        return batches, None
    places = np.empty_like(members)
    places[members] = np.arange(len(members))
    return batches, torch.from_numpy(places).to(table.device)


def _classes(sizes: np.ndarray, free: int) -> Iterator[tuple[int, int]]:
    """Runs of the ascending `sizes` that are padded alike."""
    stops = [*(np.flatnonzero(sizes[1:] != sizes[:-1]) + 1).tolist(), len(sizes)]
    first = start = rows = 0
    for stop, size in zip(stops, sizes[np.subtract(stops, 1)].tolist(), strict=True):
        if size * (start - first) > (1 + MAX_PADDING) * rows + free:
            yield first, start
            first, rows = start, 0
        rows, start = rows + size * (stop - start), stop
    yield first, start


def _pad_together(table: Problem, rows: Sorted, batches: list[Batch]) -> Iterator[Padded]:
    """Each gather's backward is as large as all the data, so there is only one."""
    places = [portable.padded_rows(rows, members, length) for members, length, _ in batches]
    every, lengths = torch.cat([index.flatten() for index, _ in places]), [index.numel() for index, _ in places]
    data = [t.index_select(0, every).split(lengths) for t in (table.X, table.y, table.weights) if t is not None]
    for (_, real), *parts in zip(places, *data, strict=True):
        yield portable.as_batch(real, *parts)


def _fault_in(problem: Problem, nan_policy: str) -> ValueError | None:
    try:
        raise_first_fault(problem, torch.ones(1, dtype=torch.bool), nan_policy, certain=False)
    except ValueError as error:
        return error
    return None


def solve_groups(
    table: Problem, codes: Tensor, groups: int, nan_policy: str, recorded: bool, solve: Callable[[Problem], Solution]
) -> Solution:
    """The fit of each group, in order. The arguments are those of `map_groups`."""
    parts, places = map_groups(table, codes, groups, nan_policy, recorded, lambda batch, _: solve(batch))
    if any(part.centre.shape[1] > 1 for part in parts):
        parts = [part._replace(centre=part.centre.expand_as(part.coef)) for part in parts]
    return Solution(*(in_order(fields, places) for fields in zip(*parts, strict=True)))


def in_order(parts: Sequence[Tensor], places: Tensor | None) -> Tensor:
    joined = torch.cat(list(parts)) if len(parts) > 1 else parts[0]
    return joined if places is None else joined.index_select(0, places)
