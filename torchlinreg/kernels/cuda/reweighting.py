"""Launch and check the kernel for the working targets and weights of a Newton step."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from operator import itemgetter

from torch import Tensor

from ...problem.loss import Loss, Poisson
from ..portable import reweighting as portable
from . import guard
from .device.reweighting import LOSSES, reweight_rows
from .guard import Comparison, Unusable
from .sampling import choose, to_rounding

# A program takes this many numbers, as tiles of the shortest of these lengths that holds a problem, or of the longest.
PROGRAM_NUMBERS, TILE_ROWS = 512, (32, 128, 512)


def reweight(
    loss: Loss, scores: Tensor, previous: Tensor | None, y: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    (count, rows, _), inputs = scores.shape, (scores, previous, y, weights)
    length = next((length for length in TILE_ROWS if rows <= length), TILE_ROWS[-1])
    group, tiles = PROGRAM_NUMBERS // length, -(-rows // length)
    out = scores.new_empty(scores.shape), scores.new_empty(scores.shape), scores.new_empty(count, tiles)
    with suppress(Unusable):
        guard.launch(
            partial(_compare, loss, inputs, out, length),
            reweight_rows, -(-count // group) * tiles, scores.device,
            *(None if t is None else t.contiguous() for t in (*inputs, loss.parameter)), *out,
            count, rows, tiles, *loss.parameter_steps, int(loss.reach),
            LOSS=LOSSES.index(type(loss)), G=group, T=length,
        )  # fmt: skip
        return out[0], out[1], out[2].amax(1) if tiles > 1 else out[2][:, 0]
    return portable.reweight(loss, *inputs)


def _compare(
    loss: Loss, inputs: tuple[Tensor, Tensor | None, Tensor, Tensor | None], out: tuple[Tensor, ...], length: int
) -> Iterator[Comparison]:
    (scores, previous, y, weights), (targets, working_weights, changes) = inputs, out
    loss = loss.map(lambda t: t.expand_as(scores))
    for position in choose(changes != 0):
        problem, tile = divmod(position, changes.shape[1])
        at = slice(problem, problem + 1), slice(tile * length, (tile + 1) * length)
        before, given = (None if t is None else t[at] for t in (previous, weights))
        wanted = portable.reweight(loss.map(itemgetter(at)), scores[at], before, y[at], given)
        # A Poisson step is a difference of numbers near 1.
        yield to_rounding(
            "targets", targets[at], wanted[0], wanted[0].abs() + scores[at].abs() + isinstance(loss, Poisson)
        )
        yield to_rounding("weights", working_weights[at], wanted[1], wanted[1])
        yield to_rounding("changes", changes[problem, tile, None], wanted[2], wanted[2])
