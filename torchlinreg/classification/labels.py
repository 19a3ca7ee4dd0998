"""Check two-class labels, and find how the caller spells the negative one."""

from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from ..problem import Omit, Problem
from ..solvers import runs

_LABELS = 1, 0, -1


def negative_label(problem: Problem) -> int:
    """0 or -1, from the finite labels in the rows that are used. The problem has one target.

    The host waits for a GPU once.
    """
    if problem.y.dtype is torch.bool or not (problem.count and problem.rows):
        return 0
    parts = [run for _, some in runs.chunks(problem, 0) for run in runs.split(some)]
    ones, zeros, minus_ones = reduce(torch.add, (_count(_used_labels(part)) for part in parts)).tolist()
    if ones + zeros + minus_ones < problem.count * problem.rows:
        for y in map(_used_labels, parts):
            if len(others := y[(y != 1) & (y != 0) & (y != -1)]):
                raise ValueError(
                    f"y holds the label {others[0].item():g}; labels must be 0 and 1, -1 and +1, or bool, "
                    "so pass a comparison such as y == positive_label"
                )
    if zeros and minus_ones:
        raise ValueError("y holds both -1 and 0; labels must be 0 and 1, -1 and +1, or bool, as from y > 0")
    return -1 if minus_ones else 0


def _used_labels(part: Problem) -> Tensor:
    """(b, n, 1), with 1 in place of a label that is not finite or whose row is absent."""
    y = replace(part, X=part.X[..., :0], features=0, weights=None, omit=Omit.NOWHERE).fetch()[1]
    y, weights = y.nan_to_num(1.0, 1.0, 1.0) if y.is_floating_point() else y.double(), runs.row_weights(part)
    return y if weights is None else y.where(weights != 0, 1.0)


def _count(y: Tensor) -> Tensor:
    return torch.stack([(y == label).count_nonzero() for label in _LABELS])
