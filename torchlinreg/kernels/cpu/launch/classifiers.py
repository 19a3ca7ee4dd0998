"""Launch the kernel of the pocket perceptron."""

import math

from torch import Tensor

from ... import routing
from ...portable.pocket import MIN_MARGIN, Examples
from ..simd.vector import LANES
from .schedule import new_doubles, run, task_size


def pocket_steps(examples: Examples, max_steps: int, rate: float) -> tuple[Tensor, Tensor]:
    from ..pocket import BLOCK_ROWS, PocketRecord

    count, size, rows = examples.vectors.shape
    blocks, state = _in_blocks(examples, BLOCK_ROWS), new_doubles(count, 2 * size + 1).zero_()
    state[:, 0], state[:, size], state[:, -1] = 1.0, 1.0, math.inf
    job = PocketRecord(count, 0, size, blocks.shape[1], 0, 0, blocks.data_ptr(), state.data_ptr(), rate, MIN_MARGIN)
    cost = (size + 12) * rows // LANES + 100
    steps = max(1, min(max_steps + 1, routing.SLICE_COST // (8 * cost)))  # of one launch, so that Ctrl-C gets through
    job.task_size = task_size(count, cost * steps)
    for first in range(0, max_steps + 1, steps):
        job.first_step, job.stop_step = first, min(first + steps, max_steps + 1)
        run("pocket.take_steps", job, -(-count // job.task_size), cost * steps * job.task_size, 3 * LANES)
        if job.stop_step <= max_steps and not state[:, -1].any():
            break
    return state[:, size:-1], state[:, -1]


def _in_blocks(examples: Examples, length: int) -> Tensor:
    """(b, blocks, size + 2, length): the vectors, weights and keys of each block of rows, padded with zeros."""
    count, size, rows = examples.vectors.shape
    whole, rest = divmod(rows, length)
    blocks = new_doubles(count, whole + bool(rest), size + 2, length)
    blocks[:, whole:] = 0.0
    weights = blocks.new_ones(()).expand(1, rows) if examples.weights is None else examples.weights
    parts = examples.vectors, weights[:, None], examples.keys[:, None]
    for place, values in zip(blocks.split([size, 1, 1], 2), parts, strict=True):
        place[:, :whole] = values[..., : whole * length].unflatten(2, (whole, length)).transpose(1, 2)
        place[:, whole:, :, :rest] = values[:, None, :, whole * length :]
    return blocks
