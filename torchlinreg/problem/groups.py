"""Groups of rows of any size become a few ordinary batches, in which similar sizes are padded alike."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import Problem, spans

# Padding may add this share to a batch's rows.
MAX_PADDING = 0.25
# Besides, it may cost as much as one more batch would, in the units of `routing`. A GPU's launches cost it more.
BATCH_COST, GPU_BATCH_COST = 250_000, 16_000_000


class Sorted(NamedTuple):
    order: Tensor  # (N,), the rows group after group, and in order within each
    edges: Tensor  # (G + 1,), where each group starts in `order`


class Batch(NamedTuple):
    members: Tensor  # its groups, ascending
    length: int  # the rows of the largest
    padded: bool  # whether any has fewer

    def problem(self, table: Problem, X: Tensor, y: Tensor, weights: Tensor | None) -> Problem:
        """From the members' rows, in which padding has weight 0. The table's ridge may have an axis for the groups."""
        penalty = table.penalty.map(lambda values: values[self.members] if len(values) > 1 else values)
        return replace(table, X=X, y=y, weights=weights, penalty=penalty, batch=(X.shape[0],), rows=self.length)


def plan_batches(table: Problem, edges: np.ndarray, chosen: np.ndarray | None) -> list[Batch]:
    """For the `chosen` groups, or all. Each batch fits into the work space, or is a single group."""
    sizes, width = edges[1:] - edges[:-1], table.features + table.targets + 2
    members = np.arange(len(sizes)) if chosen is None else chosen
    free_rows = (GPU_BATCH_COST if table.on_gpu else BATCH_COST) // (width * (table.features // 16 + 3))
    runs = []
    for alike in _classes(members, sizes if chosen is None else sizes[chosen], free_rows):
        runs += [alike[run] for run in spans(len(alike), int(sizes[alike].max(initial=0)) * width, table.work_space)]
    runs, batches = runs or [members], []
    uploaded = torch.from_numpy(np.concatenate(runs)).to(table.device).split([len(run) for run in runs])
    for run, own in zip(runs, uploaded, strict=True):
        length = int(sizes[run].max(initial=0))
        batches.append(Batch(own, length, bool(sizes[run].min(initial=length) < length)))
    return batches


def _classes(members: np.ndarray, sizes: np.ndarray, free_rows: int) -> Iterator[np.ndarray]:
    """The members that are padded alike."""
    if int(sizes.max(initial=0)) * len(sizes) <= (1 + MAX_PADDING) * int(sizes.sum()) + free_rows:
        yield members
        return
    first, count, rows = 0, 0, 0  # of the class so far
    for size, more in zip(*(part.tolist() for part in np.unique(sizes, return_counts=True)), strict=True):
        if size * count > (1 + MAX_PADDING) * rows + free_rows:
            yield members[(sizes >= first) & (sizes < size)]
            first, count, rows = size, 0, 0
        count, rows = count + more, rows + size * more
    yield members[sizes >= first]
