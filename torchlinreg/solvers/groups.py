"""A fit for each group of a table's rows.

Where the back end has a kernel for it, that takes the first rung of the ladder for all groups at once. The groups that
are left become padded batches, which climb it like any others.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from .. import kernels
from ..inputs.faults import raise_first_fault
from ..kernels.portable import groups as portable
from ..problem import Problem
from ..problem.solution import UNSETTLED, Solution
from ..runtime.transforms import to_numpy

Result = TypeVar("Result")


def solve_groups(
    table: Problem, codes: Tensor, groups: int, nan_policy: str, recorded: bool, solve: Callable[[Problem], Solution]
) -> Solution:
    """The fit of each group, in order. `codes` (N,) has each row's group, and `solve` climbs the ladder.

    `table` has no batch dimensions, but its ridge may have one for the groups. Where the call is
    `recorded`, even the labels may be wrapped by a transform, and no kernel can read them.
    """
    may_fuse = table.penalty.is_plain and not recorded
    solution = kernels.backend_for(table).fused_groups(table, codes, groups) if may_fuse else None
    if solution is None:
        parts, places = map_groups(table, codes, groups, nan_policy, recorded, lambda batch, _: solve(batch))
        if any(part.centre.shape[1] > 1 for part in parts):
            parts = [part._replace(centre=part.centre.expand_as(part.coef)) for part in parts]
        return Solution(*(in_order(fields, places) for fields in zip(*parts, strict=True)))
    pending = (solution.rank == UNSETTLED).any(1).nonzero()[:, 0]
    if not len(pending):
        return solution
    for members, batch in kernels.backend_for(table).gather(table, codes, groups, to_numpy(pending)):
        with _naming_rows_of(table, nan_policy):
            found = solve(batch)
        if found.centre.shape[1] > solution.centre.shape[1]:
            solution = solution._replace(centre=solution.centre.expand_as(solution.coef).contiguous())
        solution.put(members, found)
    return solution


def map_groups(
    table: Problem, codes: Tensor, groups: int, nan_policy: str, recorded: bool,
    function: Callable[[Problem, Tensor], Result], chosen: Tensor | None = None,
) -> tuple[list[Result], Tensor | None]:  # fmt: skip
    """`function(batch, its groups)` for each batch, and each group's place among all their problems, if not its own."""
    batches: Iterable[tuple[Tensor, Problem]]
    if recorded:
        batches = portable.gather(table, codes, groups, at_once=True)
    else:
        batches = kernels.backend_for(table).gather(table, codes, groups, None if chosen is None else to_numpy(chosen))
    with _naming_rows_of(table, nan_policy):
        members, results = zip(*((members, function(batch, members)) for members, batch in batches), strict=True)
    if len(members) == 1 or chosen is not None:
        return list(results), None
    order, own = torch.cat(members), torch.arange(groups, device=table.device)
    return list(results), None if not (table.on_gpu or recorded) and order.equal(own) else own.scatter(0, order, own)


def in_order(parts: Sequence[Tensor], places: Tensor | None) -> Tensor:
    joined = torch.cat(list(parts)) if len(parts) > 1 else parts[0]
    return joined if places is None else joined.index_select(0, places)


@contextmanager
def _naming_rows_of(table: Problem, nan_policy: str) -> Iterator[None]:
    """An error for a bad value names a place in a batch, which means nothing to the caller."""
    try:
        yield
    except ValueError:
        try:
            raise_first_fault(table, torch.ones(1, dtype=torch.bool), nan_policy, certain=False)
        except ValueError as error:
            raise error from None
        raise
