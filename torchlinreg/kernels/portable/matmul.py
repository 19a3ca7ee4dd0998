"""A float64 matrix times the columns of another, of any dtype."""

import torch
from torch import Tensor

from ...problem import spans, work_space_of


def matmul(left: Tensor, right: Tensor, shift: Tensor | None = None, present: Tensor | None = None) -> Tensor:
    if right.dtype is torch.float64 and shift is None and present is None:
        return left @ right
    out = left.new_empty(*left.shape[:2], right.shape[2])
    for run in spans(right.shape[2], len(left) * right.shape[1], work_space_of(left.device)):
        columns = right[..., run].to(left.device).double()
        columns = columns if shift is None else columns - shift[..., run]
        out[..., run] = left @ (columns if present is None else columns.where(present[..., None], 0.0))
    return out
