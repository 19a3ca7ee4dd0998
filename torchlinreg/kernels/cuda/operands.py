"""Tensors of any strides as the kernels take them, without a copy. `loads` describes the form."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...problem import Problem, unravel
from ...problem.statistics import Moments

Operand = tuple[Any, ...]
Totals = tuple[Tensor, Tensor]  # the blocks of sums and the shifts, as `as_moments` takes them

LOAD_BYTES = 16  # the widest load of a thread, and the alignment for which Triton specialises


def describe_data(problem: Problem) -> tuple[tuple[Operand, Operand, Operand | None], int]:
    """The operands X, y and weights, and V: how many numbers of a row of X one load may take."""
    X, batch_step, row_step, column_step, *places = describe(problem, problem.X)
    width = 1
    if column_step == 1 and X.data_ptr() % LOAD_BYTES == 0:
        width = math.gcd(problem.features, batch_step, row_step, 4, LOAD_BYTES // X.element_size())
    x = X, batch_step // width, row_step // width, column_step, *places
    w = None if problem.weights is None else describe(problem, problem.weights)
    return (x, describe(problem, problem.y), w), width


def describe(problem: Problem, tensor: Tensor) -> Operand:
    """A (B, m, n) tensor, for the problems meant."""
    tensor = tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor
    *steps, row_step, column_step = _steps(tensor)
    index, batch = problem.index, problem.batch
    step = next((step for step, size in zip(steps[::-1], batch[::-1], strict=True) if size > 1), 0)
    even = all(size == 1 or steps[axis] == step * math.prod(batch[axis + 1 :]) for axis, size in enumerate(batch))
    if even and (index is None or not step):
        return tensor, step, row_step, column_step
    if even and isinstance(index, range):
        steps, start = [step, row_step, column_step], tensor.storage_offset() + index.start * step
        return tensor.as_strided((len(index), *tensor.shape[-2:]), steps, start), *steps
    if not isinstance(index, Tensor):
        index = range(problem.count) if index is None else index
        index = torch.arange(index.start, index.stop, device=tensor.device)
    if not even:
        step = math.gcd(*steps)
        index = torch.stack([at * (size // step) for at, size in zip(unravel(index, batch), steps, strict=True)]).sum(0)
    return tensor, step, row_step, column_step, index.contiguous()


class Fits(NamedTuple):
    """Fits with each part in a tensor of its own: a prediction is `base + (offset + (x - centre) @ slopes)`."""

    slopes: Tensor  # (b, K, D)
    centre: Tensor  # (b, 1 or K, D)
    base: Tensor  # (b, K, 1)
    offset: Tensor  # (b, K, 1)

    @staticmethod
    def of_predictor(coef: Tensor, centre: Tensor, level: Tensor) -> "Fits":
        return Fits(coef, centre, level[..., :1], level[..., 1:])

    @staticmethod
    def of_tables(origin: Tensor, fit: Tensor) -> "Fits":
        """From the origin (b, D + K), and the offsets and slopes (b, K, 1 + D)."""
        centre, base = origin[:, None].tensor_split([fit.shape[2] - 1], 2)
        return Fits(fit[..., 1:], centre, base.mT, fit[..., :1])

    def as_tables(self) -> tuple[Tensor, Tensor]:
        return torch.cat([self.centre[:, 0], self.base[..., 0]], 1), torch.cat([self.offset, self.slopes], 2)


def describe_flat(tensor: Tensor) -> Operand:
    """A (b, m, n) tensor with an entry for each problem meant."""
    return tensor, *_steps(tensor)


def _steps(tensor: Tensor) -> list[int]:
    return [step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)]


def describe_each(values: Tensor) -> Operand:
    """A vector with a number for each problem meant."""
    return values, values.stride(0), 0, 0


def as_moments(blocks: Tensor, shift: Tensor, noise: float) -> Moments:
    """From the kernels' sums (b, 1 + D + K, 2 + D), whose last column has the rows and the targets' squares."""
    return Moments(blocks[..., :-1], blocks[:, blocks.shape[2] - 1 :, -1], shift, blocks[:, 0, -1].long(), noise)
